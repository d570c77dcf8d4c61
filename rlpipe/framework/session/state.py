"""The state of a whole task: gathering it from the middleware, and handing it back."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

from rlpipe.compute.tensors import CPU
from rlpipe.data.buffer.storage import DatasetChanged
from rlpipe.framework.core import TaskCore, distinct
from rlpipe.framework.session.attributes import MiddlewareAttributes
from rlpipe.framework.session.setup import uses_of
from rlpipe.framework.stage import Stage
from rlpipe.policy.base import Policy
from rlpipe.utils import arrays
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import global_rng_state, set_global_rng_state

log = logging.getLogger(__name__)

T = TypeVar("T")


def numbered(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """A dict by name, with `#2`, `#3`, ... on later occurrences."""
    seen: Counter[str] = Counter()
    by_name = {}
    for name, value in pairs:
        seen[name] += 1
        by_name[name if seen[name] == 1 else f"{name}#{seen[name]}"] = value
    return by_name


def named_stages(task: TaskCore) -> dict[str, Stage]:
    return numbered((stage.name, stage) for stage in task.active())


class TaskState:
    """What a snapshot holds: the kept context, the global generators, each middleware's state and what they share."""

    def __init__(self, task: TaskCore) -> None:
        self._task = task
        self._reported: set[str] = set()
        self._attributes: dict[int, MiddlewareAttributes | None] = {}

    @property
    def device(self) -> torch.device:
        """Where tensors that were saved from a GPU are restored: on the policy's device."""
        return next((part.device for part in self._parts().values() if isinstance(part, Policy)), CPU)

    def begin(self) -> None:
        """Refuse a part that cannot be saved, and note the first values of the middleware's attributes."""
        elsewhere = {id(part) for part in self._parts().values()} | {id(each.middleware) for each in self._task.stages}
        for stage in self._task.active():
            if id(stage.middleware) not in self._attributes:
                self._attributes[id(stage.middleware)] = MiddlewareAttributes.of(stage.middleware, elsewhere)

    def check_policies(self) -> None:
        """Raise if a policy cannot be saved. Other parts get only a warning, but a snapshot needs the policy."""
        for part in self._parts().values():
            if isinstance(part, Policy):
                part.check_savable()

    def gather(self) -> dict[str, Any]:
        return {
            "ctx": savable(self._task.ctx.state_dict(), "ctx.", self._reported),
            "parts": savable({name: part.state_dict() for name, part in self._parts().items()}, "", self._reported),
            "attributes": savable(
                {name: each.state_dict() for name, each in self._named_attributes()}, "", self._reported
            ),
            "rng": global_rng_state(),
            "stage_seconds": {name: stage.seconds for name, stage in named_stages(self._task).items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        present, saved = self._parts().keys(), state["parts"].keys()
        for name in sorted(present - saved):
            log.warning("The snapshot has no state for %s, which starts anew", name)
        for name in sorted(saved - present):
            log.warning("The snapshot has state for %s, but this pipeline has no such part", name)
        self.adopt(state)
        for name, attributes in self._named_attributes():
            if name in state["attributes"]:
                attributes.load_state_dict(state["attributes"][name])
        set_global_rng_state(state["rng"])
        for name, stage in named_stages(self._task).items():
            stage.seconds = state["stage_seconds"].get(name, 0.0)

    def adopt(self, state: dict[str, Any]) -> None:
        """Load the context and whichever parts `state` has, such as those that `common_to_ranks` picks."""
        self._task.ctx.load_state_dict(state["ctx"])
        saved = state["parts"]
        for name, part in self._parts().items():
            try:
                if name in saved:
                    part.load_state_dict(saved.pop(name))
            except DatasetChanged:
                raise
            except (RuntimeError, LookupError, ValueError, AttributeError) as error:
                raise UsageError(
                    f"The snapshot's {name} does not fit this run's ({error}); resume with the settings that it had"
                ) from error

    def _named_attributes(self) -> list[tuple[str, MiddlewareAttributes]]:
        stages = numbered((stage.name, stage) for stage in distinct(self._task.active()))
        pairs = ((name, self._attributes.get(id(stage.middleware))) for name, stage in stages.items())
        return [(name, attributes) for name, attributes in pairs if attributes]

    def _parts(self) -> dict[str, Any]:
        stages = distinct(self._task.active())
        shared: dict[int, tuple[str, Any]] = {}
        for stage in stages:
            if policy := uses_of(stage).policy:
                _add_shared({"policy": policy}, shared)
            _add_shared(stage.shared, shared)
        own = [(stage.name, stage.middleware) for stage in stages if id(stage.middleware) not in shared]
        stateful = [(name, middleware) for name, middleware in own if hasattr(middleware, "state_dict")]
        parts = numbered([*((f"shared {name}", part) for name, part in shared.values()), *stateful])
        for name, part in parts.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise UsageError(f"{name} needs both state_dict and load_state_dict, or it could not be resumed")
        return parts


def savable(values: dict[str, Any], prefix: str, reported: set[str]) -> dict[str, Any]:
    """Return the values that can be serialised. The others get one warning each, so the snapshot still succeeds."""
    kept = {}
    for name, value in values.items():
        try:
            arrays.split(value, [], prefix + name)
            kept[name] = value
        except UsageError as error:
            if prefix + name not in reported:
                reported.add(prefix + name)
                log.warning("Snapshots leave out %s%s: %s", prefix, name, error)
    return kept


def common_to_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """The counters and the policies, which are the same on every rank."""
    parts = {name: part for name, part in state["parts"].items() if name.startswith("shared policy")}
    return {"ctx": state["ctx"], "parts": parts, "run": state["run"]}


def _add_shared(shared: object, found: dict[int, tuple[str, Any]]) -> None:
    """Add the values of a `shared` declaration to `found`, each after what it shares in turn."""
    if not isinstance(shared, Mapping):
        return
    for name, parts in shared.items():
        for part in parts if isinstance(parts, list) else [parts]:
            if id(part) not in found:
                found[id(part)] = name, part
                _add_shared(getattr(part, "shared", None), found)
                found[id(part)] = found.pop(id(part))  # a buffer's rows must be loaded before its views
