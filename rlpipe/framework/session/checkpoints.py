"""A run's weights files, as a saver sees them."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.session.archive import Archive
from rlpipe.policy.base import Policy
from rlpipe.run.folder import Run
from rlpipe.run.superseded import set_aside
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.run.weights import describe, load_weights, save_weights
from rlpipe.utils.files import write_atomically
from rlpipe.utils.secrets import redacted

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """Saved weights, with the counters and any evaluation return that they had."""

    weights: dict[str, Tensor]
    env_step: int
    train_iter: int
    eval_return: float | None
    eval_info: dict[str, float]
    """The mean of each of `env.info_keys` in that evaluation."""
    same_task: bool
    """Whether the settings that decide what an evaluation measures are still the same."""


class Checkpoints:
    """The weights files of one policy, under a folder's `ckpt/`. On a process that writes no files it is empty."""

    def __init__(
        self, policy: Policy[Any], run: Run | None, archive: Archive | None, env: EnvDescription | None
    ) -> None:
        self._policy, self._archive, self._env = policy, archive, env
        self._folder = run.checkpoint_dir if run else None

    def names(self) -> list[str]:
        """The names of the files that are there, such as `best`."""
        return sorted(path.stem for path in self._folder.glob("*.safetensors")) if self._folder else []

    def save(self, name: str, source: Evaluation | OnlineRLContext) -> None:
        """Save an evaluation's weights with its return, or, given the context, the policy's present weights."""
        if self._folder is None:
            return
        header = describe(self._policy, self._env)
        header |= {"env_step": source.env_step, "train_iter": source.train_iter}
        if isinstance(source, Evaluation):
            header |= {"eval_return": source.mean_return, "task": self._archive and self._archive.task}
            header["eval_info"] = source.info
            save_weights(self._path(name), source.weights, header)
        else:
            save_weights(self._path(name), self._policy.weights(), header)

    def copy(self, name: str, new_name: str) -> None:
        """Write a file's content under another name too."""
        if self._folder:
            write_atomically(self._path(new_name), self._path(name).read_bytes())

    def load(self, name: str) -> Checkpoint | None:
        """Read a file. Return None if it is absent, or, with a warning, if it is damaged."""
        if name not in self.names():
            return None
        try:
            weights, header = load_weights(self._path(name))
        except DamagedFile as error:
            log.warning("%s; it will be replaced", error)
            return None
        now, before = (self._archive.task, self._archive.earlier_task) if self._archive else ({}, {})
        return Checkpoint(
            weights,
            header["env_step"],
            header["train_iter"],
            header.get("eval_return"),
            header.get("eval_info", {}),
            same_task=redacted(header.get("task") or before) == redacted(now),
        )

    def back_up(self, names: Iterable[str], why: str) -> None:
        """Copy files to a new folder under `superseded/`, and log that with the reason."""
        if self._folder:
            set_aside([self._path(name) for name in names], self._folder.parent, why)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the files that are there."""
        for name in set(names) & set(self.names()):
            self._path(name).unlink()

    def _path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{name}.safetensors"
