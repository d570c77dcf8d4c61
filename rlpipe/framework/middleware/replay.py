"""Middleware that push to a replay buffer and sample from it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch
from rlpipe.data.buffer import ReplayBuffer
from rlpipe.data.buffer.priority import PriorityReplay
from rlpipe.envs.factory import has_only_vector_form, make_env, with_callable
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config, Random
from rlpipe.framework.middleware.hindsight import HindsightReplay
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.declarations import CollectsAtRandom
from rlpipe.utils.distributed import in_group, on_any_rank
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

Buffers = ReplayBuffer | Mapping[str, ReplayBuffer]

_BYTES_AT_ONCE = 2**18
_PATIENCE = 1000  # fetches in a row that find too few rows and no growth, before a warning


def as_buffer(buffer: object) -> ReplayBuffer:
    if not isinstance(buffer, ReplayBuffer):
        raise UsageError(f"Expected a ReplayBuffer, but got {buffer!r}")
    return buffer


def _hindsight(cfg: Config, buffer: ReplayBuffer) -> HindsightReplay:
    if cfg.env.env_id is None or has_only_vector_form(with_callable(cfg.env)):
        raise UsageError(
            "policy.her needs a single env to compute rewards, and the config names none; in a pipeline of your own, "
            "call buffer.use(HindsightReplay(buffer, env, **cfg.policy.other.hindsight)) before making the learner"
        )
    with closing(make_env(cfg.env)) as env:
        return HindsightReplay(buffer, env, **cfg.policy.other.hindsight)


class data_pusher(Bundled):
    """Pushes `ctx.trajectories` to a replay buffer."""

    reads = ("trajectories",)

    def __init__(self, cfg: Config, buffer_: ReplayBuffer) -> None:
        super().__init__(cfg)
        self.buffers = [as_buffer(buffer_)]
        self.writes = (self.buffers[0].storage,)

    def __call__(self, ctx: OnlineRLContext) -> None:
        self.buffers[0].push(self.trajectories(ctx))


class offpolicy_data_fetcher(Random):
    """Samples `policy.learn.batch_size` transitions from replay into `ctx.train_data`, or None if there are too few.

    Given a dict of buffers, it samples each, and `ctx.train_data` has a field of each name.
    With `policy.priority`, it adds `PriorityReplay` to a buffer that has none. `policy.her` adds `HindsightReplay`.
    """

    writes = ("train_data",)
    purpose = "replay"

    def __init__(self, cfg: Config, buffer_: Buffers) -> None:
        super().__init__(cfg)
        self.views = tuple(buffer_) if isinstance(buffer_, Mapping) else ()
        given = buffer_.values() if isinstance(buffer_, Mapping) else [buffer_]
        self.buffers = [as_buffer(each) for each in given]
        """The policy that learns from these batches, whose settings may change during the run."""
        self._first_step: int = cfg.policy.get("random_collect_size", 0)
        self._held = self._misses = self._enough_for = 0
        for buffer in self.buffers:
            if cfg.policy.get("priority") and not buffer.uses(PriorityReplay):
                replay = cfg.policy.other.replay_buffer
                buffer.use(PriorityReplay(buffer, replay.alpha, replay.beta, replay.anneal_step))
            if cfg.policy.get("her") and not buffer.uses(HindsightReplay):
                buffer.use(_hindsight(cfg, buffer))
        if (reach := min(buffer.reach for buffer in self.buffers)) < self._size:
            raise UsageError(
                f"The replay buffer offers at most {reach} rows, but policy.learn.batch_size is {self._size}, "
                "so nothing would ever be learned; raise replay_buffer_size or lower batch_size"
            )

    @property
    def _size(self) -> int:
        return int(self.cfg.policy.learn.batch_size)

    @property
    def reads(self) -> tuple[object, ...]:  # type: ignore[override]
        """A buffer that was filled beforehand needs no writer."""
        return tuple(buffer.storage for buffer in self.buffers if len(buffer) < self._size)

    def on_start(self, task: Task) -> None:
        self._first_step = max((each.random_collect_size for each in task.find(CollectsAtRandom)), default=0)

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        for _ in self.fetch(ctx):
            yield

    def fetch(self, ctx: OnlineRLContext, count: int = 1) -> Iterator[Batch]:
        """Yield up to `count` batches, each as `ctx.train_data`. After each, call `buffer.learned` for priorities."""
        ctx.train_data = None
        if ctx.env_step < self._first_step:
            return
        size, nstep = self._size, self.cfg.policy.get("nstep", 1)
        gamma = self.cfg.policy.get("discount_factor", 1.0) if nstep > 1 else 1.0
        while count:
            together = min(count, self._batches_at_once)
            drawn: list[Any] = [[buffer.draw(size, self.rng) for _ in range(together)] for buffer in self.buffers]
            if size != self._enough_for and on_any_rank(any(rows[0] is None for rows in drawn)):
                ctx.train_data = None
                self._note_miss()
                return
            self._misses, count = 0, count - together
            if in_group() and all(
                type(each) is PriorityReplay for buffer in self.buffers for each in buffer.middleware
            ):
                self._enough_for = size  # such buffers never shrink, so the ranks need not agree again
            pairs = zip(self.buffers, drawn, strict=True)
            taken = [buffer.take(np.concatenate(rows), nstep=nstep, gamma=gamma) for buffer, rows in pairs]
            for start in range(0, together * size, size):
                batches = taken if together == 1 else [each[start : start + size] for each in taken]
                ctx.train_data = Batch(dict(zip(self.views, batches, strict=True))) if self.views else batches[0]
                yield ctx.train_data
                for buffer, batch in zip(self.buffers, batches, strict=True):
                    buffer.learned(batch)

    @property
    def _batches_at_once(self) -> int:
        """How many batches to read in one call, which is faster for small ones and gives the same samples."""
        buffer = self.buffers[0]
        if self.views or not buffer.is_uniform or not len(buffer) or (in_group() and self._enough_for != self._size):
            return 1
        return max(1, _BYTES_AT_ONCE // (self._size * buffer.storage.row_bytes))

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
            log.warning(
                "Nothing is being learned: the replay buffer offers fewer than %d rows and is not growing. "
                "Is a collector followed by data_pusher, and is max_use high enough?",
                self._size,
            )
