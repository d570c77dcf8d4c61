"""Drawing a tape's noise beforehand, so that no call to torch's generators splits its compiled code.

The numbers are those that plain torch would draw, in the same order.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.kernels import Kernel, exact_kernels
from rlpipe.compute.capture.recording import Call, place_of

_IN_PLACE = {"rand": "uniform_", "randn": "normal_", "randint": "random_"}
_PARAMETERS: dict[str, dict[str, Any]] = {
    "uniform_": {"from": 0, "to": 1},
    "normal_": {"mean": 0, "std": 1},
    "random_": {"low": 0, "high": None},
}
_TRIAL = 17  # replays, which is more than one block of torch's vectorised Box-Muller transform


class Noise:
    """All of a tape's draws from one generator."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._kernels = [kernel for call in calls for kernel in _kernels(call)]
        self._generator = _generator_of(calls[0])
        self.inputs: list[Tensor] = [call.result for call in calls]
        self._arrays = [each.numpy() for each in self.inputs]
        self._spans = list(pairwise(accumulate((each.size for each in self._arrays), initial=0)))

    def once(self) -> None:
        """Fill the `inputs` for one replay."""
        for kernel in self._kernels:
            kernel()

    def ahead(self, count: int) -> list[Any]:
        """The values of the `inputs` for `count` replays."""
        if count == 1:
            self.once()
            return self._arrays
        return (self._in_one_draw or self._one_by_one)(count)

    def _one_by_one(self, count: int) -> list[Any]:
        series = [np.empty((count, *each.shape), each.dtype) for each in self._arrays]
        for turn in range(count):
            self.once()
            for values, array in zip(series, self._arrays, strict=True):
                values[turn] = array
        return series

    @cached_property
    def _in_one_draw(self) -> Callable[[int], list[Any]] | None:
        """A faster `_one_by_one`, if a trial finds one that gives the same numbers and leaves the same state."""
        kinds = {_kind(call) for call in self._calls}
        if len(kinds) > 1 or (kind := kinds.pop()) is None:
            return None
        for spacing in (1, 2):  # torch fills a tensor with gaps in another way
            draw = self._drawing(*kind, spacing)
            if self._outcome(draw) == self._outcome(self._one_by_one):
                return draw
        return None

    def _drawing(self, name: str, parameters: Any, dtype: torch.dtype, spacing: int) -> Callable[[int], list[Any]]:
        def draw(count: int) -> list[Any]:
            block = torch.empty(count, self._spans[-1][1], spacing, dtype=dtype)[..., 0]
            numbers = getattr(block, name)(*parameters, generator=self._generator).numpy()
            return [np.ascontiguousarray(numbers[:, start:stop]) for start, stop in self._spans]

        return draw

    def _outcome(self, draw: Callable[[int], list[Any]]) -> list[bytes]:
        before = self._generator.get_state()
        outcome = [each.tobytes() for each in (*draw(_TRIAL), self._generator.get_state().numpy())]
        self._generator.set_state(before)
        return outcome


def split_noise(calls: list[Call], is_new: Callable[[Tensor], bool]) -> tuple[list[Noise], list[Call]]:
    """Take out the draws of each generator whose numbers depend on no tensor, and return them and the other calls.

    `is_new` tells whether the recorded function made a tensor itself.
    """
    draws: dict[torch.Generator, list[Call]] = defaultdict(list)
    dependent: set[torch.Generator] = set()
    used: set[int] = set()
    for call in calls:
        if torch.Tag.nondeterministic_seeded in call.op.tags:
            draws[generator := _generator_of(call)].append(call)
            if not (_only_fills(call) and is_new(call.result) and place_of(call.result) not in used):
                dependent.add(generator)
        used.update(map(place_of, [*call.tensors, *call.results]))
    free = [own for generator, own in draws.items() if generator not in dependent]
    taken = {id(call) for own in free for call in own}
    return [Noise(own) for own in free], [call for call in calls if id(call) not in taken]


def _kernels(call: Call) -> list[Kernel]:
    """Kernels that repeat a draw. A tensor's own method takes a fraction of the time of `torch.ops`."""
    if (kind := _kind(call)) is None:
        return exact_kernels(call)
    name, parameters, _ = kind
    return [partial(getattr(call.result, name), *parameters, generator=_generator_of(call))]


def _only_fills(call: Call) -> bool:
    result = call.result
    if not isinstance(result, Tensor) or not result.is_contiguous() or result.dtype is torch.bfloat16:
        return False
    return not call.tensors or (len(call.tensors) == 1 and call.name.endswith("_"))


def _generator_of(call: Call) -> torch.Generator:
    return call.named_arguments.get("generator") or torch.default_generator


def _kind(call: Call) -> tuple[str, tuple[Any, ...], torch.dtype] | None:
    """The method of a tensor that draws as `call` does, with its arguments and the tensor's type."""
    name, given = _IN_PLACE.get(call.name, call.name), call.named_arguments
    if name not in _PARAMETERS or call.name == "random_":  # whose arguments differ from randint's
        return None
    return name, tuple(given.get(key, default) for key, default in _PARAMETERS[name].items()), call.result.dtype
