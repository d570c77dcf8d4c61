"""`async_mode`: collecting the next rollout on a second thread, while the learner trains on this one.

Both sides meet at the end of every iteration. So the lag is always one iteration, whichever side is faster, and
between iterations, where snapshots are taken, nothing runs.
"""

import copy
import logging
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from rlpipe.compute.tensors import to_tensors
from rlpipe.data.batch import Batch, holds_tensors, to_arrays
from rlpipe.envs.managers.access import EnvAccess
from rlpipe.envs.managers.views import QueuedEnvs
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.core import Pipeline
from rlpipe.framework.hooks import Hooks, Middleware, Role
from rlpipe.framework.scheduler import SkipRest
from rlpipe.framework.session.setup import Setup
from rlpipe.framework.session.state import savable
from rlpipe.framework.stage import Stage
from rlpipe.policy.base import Policy
from rlpipe.policy.lagging import LaggingCopy
from rlpipe.utils import arrays
from rlpipe.utils.distributed import totals
from rlpipe.utils.errors import UsageError
from rlpipe.utils.side_thread import SideThread

log = logging.getLogger(__name__)

_SWITCH_SECONDS = 2e-4  # Python's default of 5 ms is how long an env that has answered may wait for the GIL
_GRACE_SECONDS = 5.0
_COUNTED = ("env_step", "env_episode")


class _Task(Protocol):
    """What `Overlap` needs of `Task`, whose module imports this one."""

    envs: EnvAccess

    @property
    def setup(self) -> Setup: ...

    def inner(self, holder: object) -> Pipeline: ...

    def has_role(self, role: Role) -> bool: ...


def overlapped(steps: Sequence[Middleware]) -> list[Middleware]:
    """Move a pipeline's collecting side into an `Overlap`, unless it has one.

    That side is the middleware with the collector role, and those without a role that stand between them.
    """
    stages = [each if isinstance(each, Stage) else Stage(each) for each in steps]
    if any(isinstance(stage.middleware, Overlap) for stage in stages):
        return list(steps)
    roles = [stage.role for stage in stages]
    if Role.COLLECTOR not in roles:
        raise UsageError("async_mode overlaps the middleware whose role is collector, but this pipeline has none")
    aside = [index for index, role in enumerate(roles) if role is Role.COLLECTOR]
    first = aside[0]
    learning = next((index for index in range(first, len(roles)) if roles[index] is Role.LEARNER), len(roles))
    last = max(index for index in aside if index < learning)
    aside = sorted(aside + [index for index in range(first, last) if roles[index] is None])
    later = [steps[index] for index in range(first, len(steps)) if index not in aside]
    return [*steps[:first], Overlap(*(steps[index] for index in aside)), *later]


class Overlap(Hooks[_Task]):
    """Runs the collecting middleware on a second thread, one iteration ahead, with a copy of each policy.

    In each iteration it delivers the finished rollout, and starts the next. Its own time is spent waiting for that.
    """

    role = Role.COLLECTOR
    writes = ()

    def __init__(self, *collecting: Middleware) -> None:
        self.inner_middleware = collecting
        self._in_hand: dict[str, Any] | None = None
        self._queued_envs: QueuedEnvs | None = None
        self._reported: set[str] = set()
        self._cleanup = ExitStack()

    def on_start(self, task: _Task) -> None:
        if not task.has_role(Role.LEARNER):
            raise UsageError("Overlap is for a process that both collects and learns; remove it from this job")
        self._collecting = task.inner(self)
        self._thread = SideThread("rlpipe-collect")
        self._cleanup.callback(self._thread.close)
        self._policies = task.setup.policies
        self._copies = [LaggingCopy(policy, self._thread) for policy in self._policies]
        for each in self._copies:
            self._cleanup.callback(each.withdraw)
        if task.setup.envs is not None:
            task.envs = self._queued_envs = QueuedEnvs(task.setup.envs, self._thread.idle)

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        try:
            if self._in_hand is None:
                self._begin(ctx, 0)
                self._finish()
            assert self._in_hand is not None
            rollout, self._in_hand = self._in_hand, None
            self._hand_over(ctx, rollout)
            self._begin(ctx, 1)
            with _quick_switches():
                if not rollout["skips"]:
                    yield
                self._finish()
        except BaseException:
            self._abandon()
            raise
        if rollout["skips"]:
            raise SkipRest

    def state_dict(self) -> dict[str, Any]:
        in_hand = self._in_hand
        if in_hand:
            in_hand = {**in_hand, "fields": savable(in_hand["fields"], "ctx.", self._reported)}
        return {"in_hand": in_hand, "copies": [each.state_dict() for each in self._copies]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_hand = state["in_hand"]
        fields = self._in_hand["fields"] if self._in_hand else {}
        if self._policies and isinstance(fields.get("trajectories"), Batch):
            fields["trajectories"] = _in_storage(fields["trajectories"], self._policies[0])
        for each, saved in zip(self._copies, state["copies"], strict=True):
            each.load_state_dict(saved)

    def close(self) -> None:
        self._cleanup.close()

    def _begin(self, ctx: OnlineRLContext, ahead: int) -> None:
        own = copy.copy(ctx)
        own.total_step += ahead
        own.trajectories, own.finished_episodes, own.collect_kwargs = None, [], dict(ctx.collect_kwargs)
        kept = _kept_data(ctx)
        vars(own).update({name: copy.deepcopy(getattr(ctx, name)) for name in kept})
        for each in self._copies:
            each.refresh()
        self._thread.submit(partial(self._collect, own, kept))

    def _collect(self, ctx: OnlineRLContext, kept: dict[str, int]) -> None:
        """Run the collecting side on the second thread, and keep what it changed in its own context."""
        before = dict(vars(ctx))
        with ExitStack() as stack:
            for each in self._copies:
                stack.enter_context(each.running())
            reached_the_end = self._collecting(ctx)
        fields = {name: value for name, value in vars(ctx).items() if name not in before or value is not before[name]}
        fields |= {"finished_episodes": ctx.finished_episodes, "collect_kwargs": ctx.collect_kwargs}
        fields |= {name: getattr(ctx, name) for name, now in _kept_data(ctx).items() if now != kept.get(name)}
        counts = [fields.pop(name, before[name]) - before[name] for name in _COUNTED]
        self._in_hand = {
            "fields": fields,
            "counts": counts,
            "train_iter": ctx.train_iter,
            "skips": not reached_the_end,
            "kept_before": {name: checksum for name, checksum in kept.items() if name in fields},
        }

    def _hand_over(self, ctx: OnlineRLContext, rollout: dict[str, Any]) -> None:
        fields = dict(rollout["fields"])
        for name, before in rollout["kept_before"].items():
            if _kept_data(ctx).get(name) != before:
                raise UsageError(
                    f"Under async_mode, both the collector's and the learner's side have changed ctx.{name}, so one "
                    "change would be lost; give each side a field of its own"
                )
        ctx.keep(*fields.pop("_kept", ()))
        vars(ctx).update(fields)
        for name, count in zip(_COUNTED, totals(*rollout["counts"]), strict=True):
            setattr(ctx, name, getattr(ctx, name) + int(count))
        ctx.policy_lag = ctx.train_iter - rollout["train_iter"]

    def _finish(self) -> None:
        self._thread.wait()
        if self._queued_envs:
            self._queued_envs.flush()

    def _abandon(self) -> None:
        """The envs are about to be closed, so have the collector leave them after its present step."""
        self._thread.is_cancelled = True
        if not self._thread.idle.wait(_GRACE_SECONDS):
            log.warning("The collector has not stopped within %g s; the run ends without it", _GRACE_SECONDS)
        elif self._queued_envs:
            with suppress(UsageError):  # the first error is the one to report
                self._queued_envs.flush()


def _in_storage(rollout: Batch, policy: Policy[Any]) -> Any:
    """Put a saved rollout where `policy.storage` says. That key and the device may have changed on resume."""
    storage = policy.settings.storage
    if storage == "device" or (storage == "auto" and holds_tensors(rollout)):
        return to_tensors(rollout, policy.device)
    return to_arrays(rollout)


@contextmanager
def _quick_switches() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def _kept_data(ctx: OnlineRLContext) -> dict[str, int]:
    """A checksum of each kept field that is data."""
    checksums = {}
    for name in ctx.state_dict().keys() - {*ctx.counters, "_kept"}:
        with suppress(UsageError):
            checksums[name] = zlib.crc32(b"".join(arrays.encode(getattr(ctx, name))))
    return checksums
