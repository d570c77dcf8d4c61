"""Saving and restoring the state of a policy or a middleware, found among its attributes so that none need list it."""

import copy
import inspect
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import partial
from io import IOBase
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.compute.tensors import CPU
from rlpipe.compute.update import UpdateStep
from rlpipe.data.batch import Batch
from rlpipe.policy.acting import Acting
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils import arrays
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Settings

log = logging.getLogger(__name__)

DATA = "(data)"  # no attribute has this name
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_STATELESS = (
    type,
    partial,
    Settings,
    Acting,
    logging.Logger,
    ModuleType,
    Enum,
    range,
    slice,
    torch.device,
    torch.dtype,
    np.dtype,
)


class _Found(NamedTuple):
    path: str
    holder: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]


class AttributeState:
    """Saves whatever has a `state_dict`, also inside lists and dicts, and data: tensors, arrays, generators, numbers.

    Data without a tensor or an array is saved only once it has changed. Until then it is taken to come from the
    settings, and a resumed run computes it from its own. Values for which `is_saved_elsewhere` holds are left out.
    """

    def __init__(
        self, owner: Any, not_state: set[str], is_saved_elsewhere: Callable[[object], bool] | None = None
    ) -> None:
        self._owner, self._not_state, self._is_saved_elsewhere = owner, not_state, is_saved_elsewhere
        self._initial: dict[str, Any] | None = None
        self._parts: set[str] = set()

    def begin(self) -> None:
        """Record the initial values, once."""
        if self._initial is None:
            self._initial = {x.path: copy.deepcopy(x.value) for x in self._walk() if is_plain(x.value)}
            self._parts = {each.path for each in self._walk() if _is_part(each.value)}

    def gather(self) -> dict[str, Any]:
        self.begin()
        assert self._initial is not None
        state, data = {}, {}
        for found in self._walk():
            path, value = found.path, found.value
            if _is_part(value):
                state[path] = value.state_dict()
                if path not in self._parts:
                    self._parts.add(path)
                    self._warn_added_later(path)
            elif isinstance(value, _GENERATORS):
                data[path] = {"generator": _generator_state(value)}
            elif not is_plain(value):
                if _is_data(value):
                    data[path] = {"value": value}
            elif path not in self._initial:
                data[path] = {"value": value}
            elif repr(value) != repr(self._initial[path]):
                data[path] = {"value": value, "initial": self._initial[path]}
        return {**state, DATA: data} if data else state

    def restore(self, state: dict[str, Any], device: torch.device | None) -> None:
        """Load what `gather` returned. New tensors go to `device`, or with None stay where they are."""
        self.begin()
        assert self._initial is not None
        found = {each.path: each for each in self._walk()}
        for path, saved in state.items():
            if path != DATA:
                if path not in found or not _is_part(found[path].value):
                    self.refuse_to_restore(path)
                found[path].value.load_state_dict(saved)
        for path, saved in state.get(DATA, {}).items():
            place = found.get(path) or _Found(path, vars(self._owner), path)
            if path not in found and ("generator" in saved or not path.isidentifier()):
                self.refuse_to_restore(path)
            elif "generator" in saved:
                _set_generator_state(place.value, saved["generator"])
            elif "initial" not in saved or repr(saved["initial"]) == _as_stored(
                self._initial.get(path, saved["initial"])
            ):
                _put(place, saved["value"], device)
            else:
                owner = type(self._owner).__name__
                log.info("%s.%s has another first value than the run had, so it starts from that", owner, path)

    def refuse_to_restore(self, path: str) -> NoReturn:
        raise UsageError(
            f"{type(self._owner).__name__}.{path} was made during the run, so a resume cannot restore it; make it "
            "before the run starts, or define state_dict and load_state_dict"
        )

    def values(self) -> dict[str, Any]:
        """Each value that was found among the attributes, by its path."""
        return {each.path: each.value for each in self._walk()}

    def follow(self, source: "AttributeState", seen: dict[str, bytes], device: torch.device) -> None:
        """Copy the networks from `source`, and any of its data that differs from `seen`, which is then updated."""
        places = {each.path: each for each in self._walk()}
        for found in source._walk():
            path, value = found.path, found.value
            if isinstance(value, nn.Module | TargetNetwork) and path in places:
                places[path].value.load_state_dict(value.state_dict())
            elif _is_part(value):
                only_learns = isinstance(value, UpdateStep) or path in self._not_state  # such as the reward scale
                if path in places and not only_learns:
                    places[path].value.load_state_dict(copy.deepcopy(value.state_dict()))
            elif _is_data(value) and seen.get(path) != (now := encoded(value)):
                seen[path] = now
                if path in places or path.isidentifier():
                    _put(places.get(path) or _Found(path, vars(self._owner), path), value, device)

    def move_to(self, device: torch.device) -> None:
        """Move the modules and tensors that `build` has made."""
        if device == CPU:
            return
        for found in self._walk():
            if isinstance(found.value, nn.Module):
                found.value.to(device)
            elif type(found.value) is Tensor and not found.value.requires_grad and isinstance(found.holder, dict):
                found.holder[found.key] = found.value.to(device)
            elif isinstance(found.value, Tensor):  # in place, since an optimiser may hold it too
                found.value.data = found.value.data.to(device)

    def check(self, steps: Sequence[object]) -> None:
        """Refuse a part that cannot be saved, and warn of an object that may have state but offers none."""
        owner, found = type(self._owner).__name__, list(self._walk())
        for each in found:
            name, value = f"{owner}.{each.path}", each.value
            if _is_part(value):
                if not hasattr(value, "load_state_dict"):
                    raise UsageError(
                        f"{name} has state_dict but no load_state_dict, so it could not be resumed; add it"
                    )
                arrays.split(value.state_dict(), [], f"The state of {name}")
            elif is_opaque(value):
                log.warning(
                    "Snapshots leave out %s, a %s; if it changes during a run, give it state_dict and load_state_dict",
                    name,
                    type(value).__name__,
                )
        reachable = {id(each.value) for each in found}
        reachable |= {id(x) for each in found if _is_part(each.value) for x in _held_by(each.value)}
        if any(id(step) not in reachable for step in steps):
            log.warning(
                "Snapshots cannot find one of %s's update steps; keep each in an attribute, a list or a dict", owner
            )
        arrays.split(self._owner.state_dict(), [], f"{owner}.state_dict()")

    def _warn_added_later(self, path: str) -> None:
        owner = type(self._owner).__name__
        log.warning("%s.%s was added during the run, so a resume cannot restore it; make it sooner", owner, path)

    def _walk(self) -> Iterator[_Found]:
        attributes = vars(self._owner)
        for name, value in list(attributes.items()):
            if name not in self._not_state or _is_part(value):
                yield from _walk(_Found(name, attributes, name), self._is_saved_elsewhere)


def _walk(found: _Found, skips: Callable[[object], bool] | None = None) -> Iterator[_Found]:
    """Yield the values inside `found`. A container of only data is one value, since its length may change."""
    value = found.value
    if skips and skips(value):
        return
    if _is_record(value):
        for name in vars(value):
            yield _Found(f"{found.path}.{name}", vars(value), name)
        return
    if not isinstance(value, list | tuple | dict) or _is_part(value) or _is_data(value):
        yield found
        if isinstance(value, nn.Module):
            yield from _numbers_of(found.path, value)
        return
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield from _walk(_Found(f"{found.path}[{key!r}]", value, key), skips)


def _numbers_of(path: str, module: nn.Module) -> Iterator[_Found]:
    """The Python numbers of layers other than torch's, such as a temperature. `state_dict` lacks them."""
    for name, layer in module.named_modules(prefix=path):
        if not type(layer).__module__.startswith("torch."):
            for key, value in vars(layer).items():
                if isinstance(value, int | float) and key != "training":
                    yield _Found(f"{name}.{key}", vars(layer), key)


def _is_part(value: object) -> bool:
    return hasattr(value, "state_dict") and not isinstance(value, type)


def is_opaque(value: object) -> bool:
    """Whether it is an object that may have state, but offers none that a snapshot could save."""
    if _is_part(value) or inspect.isroutine(value) or isinstance(value, (*_STATELESS, *_GENERATORS)):
        return False
    return not _is_data(value)


def _is_record(value: object) -> bool:
    """Whether it is an object, such as a schedule or a dataclass, whose attributes are all data or generators."""
    attributes = getattr(value, "__dict__", {}).values()
    if not attributes or isinstance(value, (*_STATELESS, Tensor, Batch, IOBase, *_GENERATORS, dict, list, tuple)):
        return False
    if inspect.isroutine(value) or _is_part(value) or _is_data(value):
        return False
    return all(_is_data(each) or isinstance(each, _GENERATORS) for each in attributes)


def _is_data(value: object) -> bool:
    try:
        arrays.split(value, [])
    except UsageError:
        return False
    return not isinstance(value, Enum)


def is_plain(value: object) -> bool:
    """Whether it is data with no tensor or array in it."""
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | bytes | PurePath | np.generic | None) and not isinstance(value, Enum)


def _held_by(part: object) -> Iterator[object]:
    """The values in a part's attributes. A part that holds an update step is trusted to save it."""
    attributes = getattr(part, "__dict__", {})
    return (each.value for name in attributes for each in _walk(_Found(name, attributes, name)))


def _put(place: _Found, saved: Any, device: torch.device | None) -> None:
    try:
        present = place.value
    except LookupError:
        present = None
    restored = _restored(present, saved, device)
    if restored is not present:
        place.holder[place.key] = restored


def _restored(present: Any, saved: Any, device: torch.device | None) -> Any:
    """Restore `saved` into `present` in place where possible, since a module or an optimiser may share it."""
    if isinstance(saved, Tensor):
        if isinstance(present, Tensor) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
            if not torch.equal(present.cpu(), saved.cpu()):  # an expanded constant could not be written
                present.detach().copy_(saved)
            return present
        return saved.detach().to(device=device, copy=True)
    if isinstance(saved, Batch):
        return saved.map(partial(_restored, None, device=device))
    if isinstance(saved, dict):
        known = present if isinstance(present, dict) else {}
        items = {key: _restored(known.get(key), value, device) for key, value in saved.items()}
        for key in known.keys() - items.keys():
            del known[key]
        for key, value in items.items():  # a Counter's `update` would add
            known[key] = value
        return known
    if isinstance(saved, list | tuple | deque):
        before = list(present) if isinstance(present, list | tuple | deque) else []
        values = [_restored(before[i] if i < len(before) else None, each, device) for i, each in enumerate(saved)]
        if isinstance(saved, tuple):
            return getattr(type(present), "_make", tuple)(values)
        container = present if isinstance(present, type(saved)) else copy.copy(saved)
        container.clear()
        container.extend(values)
        return container
    is_array = isinstance(saved, np.ndarray) and isinstance(present, np.ndarray) and present.flags.writeable
    if is_array and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        present[...] = saved
        return present
    return copy.deepcopy(saved)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _as_stored(value: Any) -> str:
    """Plain data as text, in the form that a snapshot gives back: a `defaultdict` is then a `dict`."""
    return repr(arrays.decode(bytearray(encoded(value))))


def encoded(value: Any) -> bytes:
    return b"".join(arrays.encode(value))
