"""Middleware that push to a replay buffer and sample from it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch
from rlpipe.data.buffer.priority import PriorityReplay
from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Seeded
from rlpipe.framework.middleware.sampling import sampling_rules
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.batches import agreed
from rlpipe.utils.distributed import get_world_size
from rlpipe.utils.errors import RunError, UsageError

Buffers = ReplayBuffer | Mapping[str, ReplayBuffer]

_PATIENCE = 1000  # fetches in a row that find too few rows and no growth, before the run fails


def as_buffer(buffer: object) -> ReplayBuffer:
    if not isinstance(buffer, ReplayBuffer):
        raise UsageError(f"Expected a ReplayBuffer, but got {buffer!r}")
    return buffer


class data_pusher(Bundled):
    """Pushes `ctx.trajectories` to a replay buffer.

    `group_by_env` is DI-engine's argument. It has no effect, since each row is always linked to its env's next.
    """

    reads = ("trajectories",)

    def __init__(self, cfg: Config, buffer_: ReplayBuffer, group_by_env: bool | None = None) -> None:
        self.uses, self._buffer = Uses(cfg=cfg), as_buffer(buffer_)
        self.shared, self.writes = {"buffers": [buffer_]}, (buffer_.storage,)

    def __call__(self, ctx: OnlineRLContext) -> None:
        self._buffer.push(self.trajectories(ctx))


class offpolicy_data_fetcher(Seeded):
    """Samples `policy.learn.batch_size` transitions from replay into `ctx.train_data`, or None if there are too few.

    Given a dict of buffers, it samples each, and `ctx.train_data` has a field of each name.
    It follows `policy.priority`, `policy.her` and `policy.model.rnn`, even in a script that lacks their middleware.
    """

    writes = ("train_data",)
    purpose = "replay"

    def __init__(self, cfg: Config, buffer_: Buffers) -> None:
        self.uses, self._cfg = Uses(cfg=cfg), cfg
        self.views = tuple(buffer_) if isinstance(buffer_, Mapping) else ()
        given = buffer_.values() if isinstance(buffer_, Mapping) else [buffer_]
        self.buffers = [as_buffer(each) for each in given]
        self.shared = {"buffers": self.buffers}
        self._first_step: int = cfg.policy.get("random_collect_size", 0)
        self._held = self._misses = self._enough_for = 0
        if (reach := min(buffer.reach for buffer in self.buffers)) < self._size:
            raise UsageError(
                f"The replay buffer offers at most {reach} rows, but policy.learn.batch_size is {self._size}, "
                "so nothing would ever be learned; raise replay_buffer_size or lower batch_size"
            )

    @property
    def _size(self) -> int:
        return int(self._cfg.policy.learn.batch_size)

    @property
    def reads(self) -> tuple[object, ...]:  # type: ignore[override]
        """A buffer that was filled beforehand needs no writer."""
        return tuple(buffer.storage for buffer in self.buffers if len(buffer) < self._size)

    def on_start(self, task: Task) -> None:
        self._first_step = task.setup.random_steps
        needs_host = self._cfg.policy.storage != "device" or self._cfg.snapshot.enabled  # a resume reads it there
        policies = task.setup.policies
        policy = next((each for each in policies if each.settings is self._cfg.policy), next(iter(policies), None))
        for buffer in self.buffers:
            for rule in sampling_rules(self._cfg, policy, buffer):
                rule.on_start(task)
            if task.setup.description and needs_host:
                buffer.check_memory(task.setup.description.observations.zeros(1)[0])

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        for _ in self.fetch(ctx):
            yield

    def fetch(self, ctx: OnlineRLContext, count: int = 1, singly: bool = False) -> Iterator[int]:
        """Put up to `count` batches in `ctx.train_data`, `singly` or several end to end, and yield how many it holds.

        After each yield, call `buffer.learned` for priorities. In the end it holds the last batch.
        """
        ctx.train_data = None
        if ctx.env_step < self._first_step:
            return
        size, nstep = self._size, self._cfg.policy.get("nstep", 1)
        gamma = self._cfg.policy.get("discount_factor", 1.0) if nstep > 1 else 1.0
        while count:
            together = 1 if singly else min(count, self._batches_at_once)
            drawn: list[Any] = [[buffer.draw(size, self.rng) for _ in range(together)] for buffer in self.buffers]
            if size != self._enough_for and agreed(any(rows[0] is None for rows in drawn)):
                ctx.train_data = None
                self._note_miss()
                return
            self._misses, count = 0, count - together
            if get_world_size() > 1 and self._never_shrink():
                self._enough_for = size  # so the ranks need not agree again
            pairs = zip(self.buffers, drawn, strict=True)
            taken = [buffer.take(np.concatenate(rows), nstep=nstep, gamma=gamma) for buffer, rows in pairs]
            ctx.train_data = Batch(dict(zip(self.views, taken, strict=True))) if self.views else taken[0]
            yield together
            for buffer, batch in zip(self.buffers, taken, strict=True):
                buffer.learned(batch)
            if together > 1:
                ctx.train_data = taken[0][-size:]

    @property
    def _batches_at_once(self) -> int:
        """How many batches to read in one call, which is faster for small ones and gives the same samples."""
        if self.views or (get_world_size() > 1 and self._enough_for != self._size):
            return 1
        return self.buffers[0].batches_per_take(self._size)

    def _never_shrink(self) -> bool:
        return all(type(each) is PriorityReplay for buffer in self.buffers for each in buffer.middleware)

    def why_idle(self, ctx: OnlineRLContext) -> str:
        """Why no batch has been given yet."""
        if ctx.env_step < self._first_step:
            return f"learning starts after policy.random_collect_size, {self._first_step} steps"
        offered = min(buffer.count() for buffer in self.buffers)
        return f"replay offers {offered} transitions, and policy.learn.batch_size is {self._size}"

    def _note_miss(self) -> None:
        held = sum(map(len, self.buffers))
        self._misses, self._held = self._misses + 1 if held == self._held else 0, held
        if self._misses == _PATIENCE:
            raise RunError(
                f"Nothing is being learned: the replay buffer offers fewer than {self._size} rows and is not growing. "
                "Is a collector followed by data_pusher, and is max_use high enough?"
            )
