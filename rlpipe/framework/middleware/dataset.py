"""Load an offline dataset into a replay buffer."""

import logging
import zlib
from collections import Counter
from contextlib import closing, nullcontext
from typing import Any

import numpy as np

from rlpipe.compute.tensors import to_tensors
from rlpipe.data.batch import Batch, leaves
from rlpipe.data.buffer import ReplayBuffer
from rlpipe.data.datasets.naming import open_dataset
from rlpipe.envs.factory import make_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.recorded.origin import describe_dataset
from rlpipe.envs.recorded.transitions import transitions
from rlpipe.envs.settings import EnvSettings, evaluation_env
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config
from rlpipe.framework.middleware.placement import stores_on_device
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.declarations import HasEnvs
from rlpipe.policy.base import Policy, label, policy_of
from rlpipe.policy.checks import check_env, check_envs
from rlpipe.policy.settings import OffPolicySettings
from rlpipe.utils.distributed import pulse
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


class dataset_loader(Bundled):
    """Fills its `buffer` from `policy.dataset` when the run starts. Pass that buffer to the learner and any pusher.

    For an online algorithm, the buffer has room for `replay_buffer_size` more rows.
    """

    def __init__(self, cfg: Config, policy: Policy[Any]) -> None:
        super().__init__(cfg)
        self.policy = policy_of(policy)
        settings, name = self.policy.settings, label(type(self.policy))
        if not isinstance(settings, OffPolicySettings):
            raise UsageError(
                f"{name} learns only from its own actions, so it cannot use a dataset; "
                "train bc on the dataset, and start from that run with --init-from"
            )
        if settings.dataset is None:
            raise UsageError(f"{name} needs a dataset to learn from; give --dataset, or set policy.dataset")
        self._dataset = open_dataset(settings.dataset)
        if self.policy.is_offline:
            self._require_a_batch(self._dataset.rows)
        room = 0 if self.policy.is_offline else settings.other.replay_buffer.replay_buffer_size
        self.buffer = ReplayBuffer(self._dataset.rows + room)
        self.buffers, self.writes = [self.buffer], (self.buffer.storage,)
        self.description: EnvDescription | None = None
        """The spaces that the data was encoded for, once the run has started."""

    def on_start(self, task: Task) -> None:
        policy, settings = self.policy, self.policy.settings
        self.description = env = self._describe(task)
        on_device, checksums = stores_on_device(task, policy), Counter[str]()
        needs_final_obs = "policy.her" if settings.her else "policy.learn.ignore_done" * settings.learn.ignore_done
        for rows in filter(len, transitions(self._dataset, env, needs_final_obs)):
            pulse.beats += 1
            for path, column in leaves(rows):
                checksums[path] = zlib.crc32(np.ascontiguousarray(column).data, checksums[path])
            if self.cfg.env.info_keys:
                rows.info = {key: np.zeros(len(rows), np.float32) for key in self.cfg.env.info_keys}
            steps: Batch = rows[:, None]
            policy.observe(steps)
            policy.reward_scale.observe(steps)
            self.buffer.push(to_tensors(steps, policy.device) if on_device else steps)
        for target in policy.compute_backend.targets:  # they have normalisers of their own
            target.copy_source()
        if policy.is_offline:
            self._require_a_batch(len(self.buffer))
        self.buffer.storage.mark_as_dataset(self._dataset.name, checksums)
        log.info("Loaded %s transitions from %s", f"{len(self.buffer):,}", self._dataset.name)
        if self._dataset.unused:
            log.info("Its columns %s are not used", ", ".join(self._dataset.unused))

    def __call__(self, ctx: OnlineRLContext) -> None:
        """Do nothing: `on_start` has filled the buffer."""

    def _describe(self, task: Task) -> EnvDescription:
        settings = EnvSettings.parse(self.cfg.env, "env")
        managers = [each.envs for each in task.find(HasEnvs) if isinstance(each.envs, EnvManager)]
        section = evaluation_env(self.cfg.env)
        if not managers and section.env_id is None:
            check_env(self.policy, env := describe_dataset(self._dataset, settings))
            return env
        with nullcontext(managers[0]) if managers else closing(make_manager(section, 1, evaluation=True)) as envs:
            check_envs(self.cfg.env, self.policy, envs)
            env = envs.description
        if self._dataset.spaces:
            recorded = describe_dataset(self._dataset, settings)
            recorded.check_same_spaces(env, f"A policy for the dataset {self._dataset.name}", env.name)
        return env

    def _require_a_batch(self, rows: int) -> None:
        if rows < (size := self.policy.settings.learn.batch_size):
            raise UsageError(
                f"The dataset {self._dataset.name} has {rows} transitions, but policy.learn.batch_size is {size}; "
                "record more, or lower batch_size"
            )
