"""A program as a list of steps, each of which is a few C statements to run for every element of a tensor.

Tensors stand for C arrays. Only the layout of a variable matters, and any other tensor is a constant. So a variable
may be viewed in any way, but never copied by torch, as `reshape` may do: the copy would count as a constant.
"""

from collections.abc import Sequence
from enum import IntEnum
from string import Template
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.recording import place_of

C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "float",
    torch.bool: "uint8_t",
    **{getattr(torch, f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


class Status(IntEnum):
    """What the C function returns in place of 0 when it cannot act."""

    BAD_OBSERVATION = 1
    EMPTY_MASK = 2
    BAD_RESULT = 3


class NoCForm(Exception):
    """Says why a policy cannot be written in C."""


class Step(NamedTuple):
    """Statements in which `$out` is an element of `target`, and `$name` one of each source. All have one rank."""

    code: list[str]
    target: Tensor | None
    """None for a check of the sources."""
    sources: dict[str, Tensor]
    own_axes: Sequence[int] = ()
    """The axes whose counters the code sets itself. It runs in a loop over each other axis."""
    refusal: str | None = None
    """The name of an operation with no C form. That matters only if the action depends on it."""

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.target, *self.sources.values()) if tensor is not None]


def loop(axis: int, size: int) -> str:
    return f"for (i{axis} = 0; i{axis} < {size}; i{axis}++)"


def scalar_name(c_type: str) -> str:
    """The name of the function's one scalar variable of a type."""
    return f"{c_type.removesuffix('_t')}_value"


class Program:
    """Collects steps. In their code, `$v` is a scalar and `$f` the suffix of a math function, for the step's type."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._variables: dict[int, Tensor] = {}  # it keeps them alive, so that no constant gets their address

    def declare(self, tensor: Tensor) -> None:
        """Make the memory of `tensor` a variable."""
        self._variables.setdefault(place_of(tensor), tensor)

    def is_variable(self, tensor: Tensor) -> bool:
        known = self._variables.get(place_of(tensor))
        if known is not None and known.dtype != tensor.dtype and tensor.numel():
            raise NoCForm(f"it views {known.dtype} as {tensor.dtype}")
        return known is not None

    def assign(self, out: Tensor, formula: str, dtype: torch.dtype | None = None, /, **sources: Any) -> None:
        """Set each element to `formula`, which is computed in `dtype` or else in the type of `out`."""
        dtype = dtype or out.dtype
        if "$f" in formula and not dtype.is_floating_point:
            dtype = torch.float64  # where a division by zero does not crash
        self.add(_store(formula, dtype, out.dtype), out, dtype, sources)

    def copy(self, out: Tensor, source: Any) -> None:
        self.assign(out, "$x", source.dtype if isinstance(source, Tensor) else None, x=source)

    def reduce(self, out: Tensor, axes: Sequence[int], update: str, result: str = "$v", /, **sources: Any) -> None:
        """Run `update` along `axes`, where `out` has size 1, and store `result`. `$v` begins as `start`, or 0."""
        code = ["$v = $start;", f"$each {update}", *_store(result, out.dtype, out.dtype)]
        self.add(code, out, out.dtype, {"start": 0, **sources}, axes)

    def look_up(self, out: Tensor, table: Tensor, indices: Sequence[Tensor], wraps: bool = False) -> None:
        """Index each of the last axes of `table`, which `out` and `indices` lack. With `wraps`, -1 is the last."""
        axes, added = range(out.ndim, table.ndim), (..., *[None] * len(indices))
        code, sources = [], {"table": table}
        for axis, index in zip(axes, indices, strict=True):
            size, sources[f"index{axis}"] = table.shape[axis], index[added]
            code += [
                f"$v = $index{axis};",
                f"if ($v < {-size if wraps else 0} || $v >= {size}) return {Status.BAD_RESULT};",
                f"i{axis} = (int)($v < 0 ? $v + {size} : $v);",
                f"(void)i{axis};",  # a table of equal numbers becomes a literal, which leaves the counter unused
            ]
        code = [Template(line).safe_substitute(v=scalar_name("int64_t")) for line in code]
        self.add([*code, "$out = $table;"], out[added], None, sources, axes)

    def refuse(self, out: Tensor, name: str) -> None:
        """Note that `out` comes from an operation that has no C form."""
        self.declare(out)
        self.steps.append(Step([], out, {}, refusal=name))

    def add(
        self,
        code: list[str],
        out: Tensor | None,
        dtype: torch.dtype | None,
        sources: dict[str, Any],
        axes: Sequence[int] = (),
    ) -> None:
        """Add a step whose sources, tensors or numbers, are converted to any `dtype`. `$each` loops over `axes`."""
        words, tensors = {}, {}
        for name, source in sources.items():
            if not isinstance(source, Tensor):
                source = torch.from_numpy(np.array(source))
            if not self.is_variable(source):
                source = source.to(dtype or source.dtype)
            elif dtype and source.dtype != dtype:
                words[name] = f"(${name} != 0)" if dtype == torch.bool else f"({C_TYPES[dtype]})${name}"
            tensors[name] = source
        shapes = [tensor.shape for tensor in (out, *tensors.values()) if tensor is not None]
        shape = np.broadcast_shapes(*shapes)
        words["each"] = " ".join(loop(axis, shape[axis]) for axis in axes)
        if dtype:
            words |= {"v": scalar_name(C_TYPES[dtype]), "f": "" if dtype == torch.float64 else "f"}
        if out is not None:
            self.declare(out)
        if out is None or out.numel():
            tensors = {name: x[(None,) * (len(shape) - x.ndim)] for name, x in tensors.items()}
            self.steps.append(Step([Template(line).safe_substitute(words) for line in code], out, tensors, axes))


def _store(value: str, dtype: torch.dtype, target: torch.dtype) -> list[str]:
    """The statements that convert a `value` of `dtype` to the type of `$out`."""
    if target == torch.bool:
        return [f"$out = ({value}) != 0;"]
    if target == torch.float16:  # C has no such type, so round to its 11 bits
        return [
            f"float_value = (float)({value});",
            "frexpf(float_value, &n);",
            "n = n < -13 ? -24 : n - 11;",
            "float_value = ldexpf(rintf(ldexpf(float_value, -n)), n);",
            "$out = fabsf(float_value) > 65504 ? float_value * INFINITY : float_value;",
        ]
    if dtype.is_floating_point and not target.is_floating_point:  # C leaves this undefined beyond the type's range
        low, high = torch.iinfo(target).min - 1, torch.iinfo(target).max + 1
        check = f"if (!($v > {low}.0$f && $v < {high}.0$f)) return {Status.BAD_RESULT};"
        return [f"$v = {value};", check, f"$out = ({C_TYPES[target]})$v;"]
    if dtype == target and dtype.is_floating_point:
        return [f"$out = {value};"]
    return [f"$out = ({C_TYPES[target]})({value});"]


def size_of(tensor: Tensor) -> int:
    """The number of elements in the memory that a tensor and its views share."""
    return tensor.untyped_storage().nbytes() // tensor.element_size()


class Marks:
    """A flag for each element of some tensors' memory. `marks[tensor]` is a view of those of its elements."""

    def __init__(self) -> None:
        self._flags: dict[int, Tensor] = {}

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if place_of(tensor) not in self._flags:
            self._flags[place_of(tensor)] = torch.zeros(size_of(tensor), dtype=torch.bool)
        return self._flags[place_of(tensor)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def needed_steps(program: Program, results: Sequence[Tensor]) -> tuple[list[Step], Marks]:
    """The checks and the steps that `results` depend on, which leaves out a critic; and all that those read."""
    steps, read = [], Marks()
    for tensor in results:
        read[tensor].fill_(True)
    for step in reversed(program.steps):
        if step.target is None or read[step.target].any():
            steps.append(step)
            for source in filter(program.is_variable, step.sources.values()):
                read[source].fill_(True)
    return steps[::-1], read


def check_steps(program: Program, steps: list[Step], inputs: Sequence[Tensor]) -> None:
    """Raise `NoCForm` for operations without one, or for a read of something that no step has written."""
    if names := sorted({step.refusal for step in steps if step.refusal}):
        raise NoCForm(f"it uses {', '.join(names)}, for which there is no C form")
    written = Marks()
    for tensor in inputs:
        written[tensor].fill_(True)
    for step in steps:
        if not all(written[x].all() for x in step.sources.values() if program.is_variable(x)):
            raise NoCForm("it reads a tensor that it changes from call to call, which belongs in the policy's state")
        if step.target is not None:
            written[step.target].fill_(True)
