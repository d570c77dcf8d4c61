"""Load an offline dataset into a replay buffer."""

import logging
from typing import Any

import numpy as np

from rlpipe.compute.tensors import to_tensors
from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch
from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.envs.recorded.experience import RecordedExperience
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.base import Policy, algorithm_name, policy_of
from rlpipe.policy.checks import check_env
from rlpipe.policy.settings import OffPolicySettings
from rlpipe.utils.distributed import report_progress
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


class dataset_loader(Bundled):
    """Fills its `buffer` from `policy.dataset` when the run starts. Pass that buffer to the learner and any pusher.

    For an algorithm that also collects, the buffer has room for `replay_buffer_size` more rows.
    """

    def __init__(self, cfg: Config, policy: Policy[Any]) -> None:
        self.policy = policy_of(policy)
        self.uses = Uses(cfg=cfg, policy=self.policy, describe=lambda: self._recorded.describe())
        settings, name = self.policy.settings, algorithm_name(type(self.policy))
        if not isinstance(settings, OffPolicySettings):
            raise UsageError(
                f"{name} learns only from its own actions, so it cannot use a dataset; "
                "train bc on the dataset, and start from that run with --init-from"
            )
        if settings.dataset is None:
            raise UsageError(f"{name} needs a dataset to learn from; give --dataset, or set policy.dataset")
        kind = settings.model.get("action_space")
        self._recorded = RecordedExperience(
            settings.dataset,
            cfg.env,
            columns=settings.dataset_columns,
            layout=settings.dataset_layout,
            action_kinds=[kind] if kind else self.policy.action_kinds,
        )
        self._info_keys = cfg.env.info_keys
        self._require_a_batch(self._recorded.rows)
        room = settings.other.replay_buffer.replay_buffer_size if settings.collects else 0
        self.buffer = ReplayBuffer(self._recorded.rows + room)
        self.shared, self.writes = {"buffers": [self.buffer]}, (self.buffer.storage,)

    def on_start(self, task: Task) -> None:
        policy, settings, env = self.policy, self.policy.settings, task.setup.description
        assert env is not None
        check_env(policy, env)
        needs_final_obs = ""
        if settings.her or settings.learn.ignore_done:
            needs_final_obs = "policy.her" if settings.her else "policy.learn.ignore_done"
        for rows in self._recorded.transitions(env, needs_final_obs):
            report_progress()
            if self._info_keys:
                rows.info = {key: np.zeros(len(rows), np.float32) for key in self._info_keys}
            if settings.collects:  # whose rows have the fields of those to come
                rows = Batch(rows, **policy.collect_mode.first_memory(len(rows)))
            steps: Batch = rows[:, None]
            policy.observe(steps)
            policy.reward_scale.observe(steps)
            self.buffer.push(to_tensors(steps, policy.device) if settings.storage == "device" else steps)
        policy.sync_targets()  # they have normalisers of their own
        self._require_a_batch(len(self.buffer))
        self._recorded.leave_out_of_snapshots(self.buffer)
        log.info("Loaded %s transitions from %s", f"{len(self.buffer):,}", self._recorded.name)

    def __call__(self, ctx: OnlineRLContext) -> None:
        """Do nothing: `on_start` has filled the buffer."""

    def _require_a_batch(self, rows: int) -> None:
        settings = self.policy.settings
        if rows < settings.learn.batch_size and not settings.collects:
            raise UsageError(
                f"The dataset {self._recorded.name} has {rows} transitions, but policy.learn.batch_size is "
                f"{settings.learn.batch_size}; record more, or lower batch_size"
            )
