"""Into a replay buffer, and out of it."""

import logging
from collections.abc import Iterator, Mapping

from rlpipe.data.batch import Batch
from rlpipe.data.buffer import ReplayBuffer
from rlpipe.data.buffer.priority import PriorityReplay
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config, Random
from rlpipe.framework.runtime import Task
from rlpipe.utils.distributed import on_any_rank
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

Buffers = ReplayBuffer | Mapping[str, ReplayBuffer]

_PATIENCE = 1000  # fetches in a row that find too few rows and no growth, before a warning


def as_buffer(buffer: object) -> ReplayBuffer:
    if not isinstance(buffer, ReplayBuffer):
        raise UsageError(f"Expected a ReplayBuffer, but got {buffer!r}")
    return buffer


class data_pusher(Bundled):
    """Pushes `ctx.trajectories` to a buffer."""

    reads = ("trajectories",)

    def __init__(self, cfg: Config, buffer_: ReplayBuffer) -> None:
        super().__init__(cfg)
        self.buffers = [as_buffer(buffer_)]
        self.writes = (self.buffers[0].storage,)

    def __call__(self, ctx: OnlineRLContext) -> None:
        self.buffers[0].push(self.trajectories(ctx))


class offpolicy_data_fetcher(Random):
    """Samples `policy.learn.batch_size` rows into `ctx.train_data`, which stays None while there are too few.

    Given a dict of buffers, it samples each, and `ctx.train_data` has a field of each name.
    With `policy.priority`, it adds `PriorityReplay` to a buffer that has none.
    """

    writes = ("train_data",)
    purpose = "replay"

    def __init__(self, cfg: Config, buffer_: Buffers) -> None:
        super().__init__(cfg)
        self.views = tuple(buffer_) if isinstance(buffer_, Mapping) else ()
        given = buffer_.values() if isinstance(buffer_, Mapping) else [buffer_]
        self.buffers = [as_buffer(each) for each in given]
        self._size: int = cfg.policy.learn.batch_size
        self._nstep: int = cfg.policy.get("nstep", 1)
        self._gamma: float = cfg.policy.get("discount_factor", 1.0)
        self._first_step: int = cfg.policy.get("random_collect_size", 0)
        self._held = self._misses = 0
        self._batches: list[Batch] = []
        for buffer in self.buffers:
            if cfg.policy.get("priority") and not buffer.uses(PriorityReplay):
                replay = cfg.policy.other.replay_buffer
                buffer.use(PriorityReplay(buffer, replay.alpha, replay.beta, replay.anneal_step))
        if (reach := min(buffer.reach for buffer in self.buffers)) < self._size:
            raise UsageError(
                f"The replay buffer offers at most {reach} rows, but policy.learn.batch_size is {self._size}, "
                "so nothing would ever be learned; raise replay_buffer_size or lower batch_size"
            )

    @property
    def reads(self) -> tuple[object, ...]:  # type: ignore[override]
        """A buffer that was filled beforehand needs no writer."""
        return tuple(buffer.storage for buffer in self.buffers if len(buffer) < self._size)

    def on_start(self, task: Task) -> None:
        self._first_step = max(task.declared("random_collect_size"), default=0)

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        self.fetch(ctx)
        yield
        self.report()

    def report(self) -> None:
        """Tell each buffer what the trainer made of its batch."""
        for buffer, batch in zip(self.buffers, self._batches, strict=False):
            buffer.learned(batch)

    def fetch(self, ctx: OnlineRLContext) -> None:
        ctx.train_data, self._batches = None, []
        if ctx.env_step < self._first_step:
            return
        drawn = [buffer.draw(self._size, self.rng) for buffer in self.buffers]
        if on_any_rank(any(rows is None for rows in drawn)):
            self._note_miss()
            return
        self._misses = 0
        self._batches = batches = [
            buffer.take(rows, nstep=self._nstep, gamma=self._gamma)
            for buffer, rows in zip(self.buffers, drawn, strict=True)
            if rows is not None
        ]
        ctx.train_data = Batch(dict(zip(self.views, batches, strict=True))) if self.views else batches[0]

    def _note_miss(self) -> None:
        held = sum(map(len, self.buffers))
        self._misses, self._held = self._misses + 1 if held == self._held else 0, held
        if self._misses == _PATIENCE:
            log.warning(
                "Nothing is being learned: the replay buffer offers fewer than %d rows and is not growing. "
                "Is a collector followed by data_pusher, and is max_use high enough?",
                self._size,
            )
