"""Whether experience from NumPy envs is kept on the policy's device."""

import logging
from typing import Any

from rlpipe.compute.tensors import CPU
from rlpipe.data.buffer.storage import Storage
from rlpipe.data.memory import check_replay_fits
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import Task
from rlpipe.framework.scheduler import Role
from rlpipe.policy.base import Policy

log = logging.getLogger(__name__)


def stores_on_device(task: Task, policy: Policy[Any]) -> bool:
    """Follow `policy.storage`, unless a middleware might expect arrays."""
    storage = policy.settings.storage
    if storage == "host" or (storage == "auto" and policy.device == CPU) or not task.has_role(Role.LEARNER):
        return False
    names = [stage.name for stage in task.active() if _needs_arrays(stage.middleware)]
    buffers = [buffer for stage in task.active() for buffer in getattr(stage.middleware, "buffers", ())]
    names += [
        type(x).__name__ for buffer in buffers for x in getattr(buffer, "middleware", ()) if not _takes_tensors(x)
    ]
    if names:
        log.log(
            logging.WARNING if storage == "device" else logging.INFO,
            "Experience stays on the host, because %s may expect NumPy arrays; if not, give it takes_tensors = True",
            names[0],
        )
    return not names


def check_buffers_fit(task: Task, obs: Any) -> None:
    """Refuse a replay buffer that the host's memory cannot hold. `obs` is one observation."""
    for stage in task.active():
        for written in getattr(stage.middleware, "writes", None) or ():
            if isinstance(written, Storage):
                check_replay_fits(written.capacity, obs)


def _needs_arrays(middleware: Any) -> bool:
    reads, writes = getattr(middleware, "reads", None), getattr(middleware, "writes", None)
    if _takes_tensors(middleware):
        return False
    if reads is None or writes is None or isinstance(middleware, Bundled):
        return True  # it declares nothing, or may have only inherited its declarations
    used = [name for each in (reads, writes) for name in ([each] if isinstance(each, str) else each)]
    return any(name in ("trajectories", "train_data") or isinstance(name, Storage) for name in used)


def _takes_tensors(middleware: Any) -> bool:
    """Whether a middleware accepts tensors. rlpipe's own do; a user's subclass must set `takes_tensors`."""
    owner = getattr(middleware, "__module__", None) or ""
    return bool(getattr(middleware, "takes_tensors", owner.startswith("rlpipe.")))
