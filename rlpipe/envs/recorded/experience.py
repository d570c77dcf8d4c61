"""A dataset, read as the transitions that a collector would have given."""

import logging
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing

import numpy as np

from rlpipe.data.batch import Batch, leaves
from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.data.buffer.storage import DatasetChanged
from rlpipe.data.datasets.base import listed
from rlpipe.data.datasets.columns import Layout, Names
from rlpipe.data.datasets.naming import open_dataset
from rlpipe.envs.factory import make_manager
from rlpipe.envs.recorded.origin import describe_dataset
from rlpipe.envs.recorded.stacks import stacked_transitions
from rlpipe.envs.recorded.transitions import transitions
from rlpipe.envs.settings import EnvSettings, evaluation_env
from rlpipe.envs.spaces.description import EnvDescription

log = logging.getLogger(__name__)


class RecordedExperience:
    """An offline dataset by its name in `policy.dataset`. `settings` is the config's `env` section.

    `columns` and `layout` are `policy.dataset_columns` and `dataset_layout`. `action_kinds` are those that the policy
    takes, which decide whether whole floats are discrete actions if there is no env.
    """

    def __init__(
        self,
        name: str,
        settings: EnvSettings,
        *,
        columns: Names | None = None,
        layout: Layout = "auto",
        action_kinds: Collection[str] = ("discrete", "continuous"),
    ) -> None:
        self._dataset = open_dataset(name, columns or {}, layout)
        self._settings, self._action_kinds = settings, action_kinds
        self._checksums: Counter[str] = Counter()
        self.name = self._dataset.name
        """The dataset's name in messages."""
        self.rows = self._dataset.rows
        """The most transitions that it can give."""

    def describe(self) -> EnvDescription:
        """The spaces of the env that the settings name, or else those of the data."""
        section = evaluation_env(self._settings)
        if section.env_id is None:
            return describe_dataset(self._dataset, self._settings, self._action_kinds)
        with closing(make_manager(self._settings, 1, evaluation=True)) as envs:
            return envs.description

    def transitions(self, env: EnvDescription, needs_final_obs: str = "") -> Iterator[Batch]:
        """Yield the rows in chunks, encoded for `env`. `needs_final_obs` names a key that needs final observations."""
        if self._dataset.spaces:
            recorded = describe_dataset(self._dataset, self._settings, self._action_kinds)
            recorded.check_same_spaces(env, f"A policy for the dataset {self.name}", env.name)
        self._checksums.clear()
        chunks = filter(len, transitions(self._dataset, env, needs_final_obs))
        for rows in stacked_transitions(chunks, env.stack, self.name) if env.stack else chunks:
            for path, column in leaves(rows):
                self._checksums[path] = zlib.crc32(np.ascontiguousarray(column).data, self._checksums[path])
            yield rows
        if self._dataset.unused:
            log.info("The dataset's columns %s are not used", listed(self._dataset.unused))

    @property
    def checksums(self) -> dict[str, int]:
        """A checksum of each field of the transitions that were last read."""
        return dict(self._checksums)

    def check_unchanged(self, checksums: Mapping[str, int]) -> None:
        """Refuse to resume if the transitions have changed since a snapshot saved their `checksums`."""
        if checksums != self.checksums:
            raise DatasetChanged(
                f"The dataset {self.name} has changed since the run began. "
                "Restore it, or start a new run from this one's weights with --init-from"
            )

    def leave_out_of_snapshots(self, buffer: ReplayBuffer) -> None:
        """Declare that the buffer's rows so far are these transitions. Snapshots then keep only their checksums."""
        buffer.storage.mark_as_dataset(self.name, self._checksums)
