"""Write steps as the body of a C function: constant tables, stack buffers that are reused, and plain loops."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from string import Template

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.recording import place_of
from rlpipe.tools.export.c.steps import C_TYPES, Program, Step, loop, scalar_name, size_of

_BYTES = {c_type: dtype.itemsize for dtype, c_type in C_TYPES.items() if dtype != torch.float16}
_NUMBERS_A_LINE = 6


@dataclass
class _Buffer:
    """A part of the stack array of its type, which is in use from step `first` to step `last`."""

    c_type: str
    size: int
    first: int
    last: int
    start: int = 0


class Body:
    """The `lines` of a function that runs `steps`. `arguments` has the C name for each place that the caller owns."""

    def __init__(self, program: Program, steps: list[Step], arguments: dict[int, str]) -> None:
        self._program, self._arguments = program, arguments
        self._buffers = self._share_buffers(steps)
        self._tables: dict[tuple[str, bytes], tuple[str, Tensor]] = {}
        sizes = _arrange(list({id(each): each for each in self._buffers.values()}.values()))
        loops = [line for step in steps for line in self._loops(step)]
        words = set(re.findall(r"\w+", "\n".join(loops)))
        counters = sorted(word for word in words if re.fullmatch(r"i\d+|n", word))
        self.lines = [
            *(line for name, values in self._tables.values() for line in _table(name, values)),
            *(f"{c_type} {_array_name(c_type)}[{size}];" for c_type, size in sizes.items()),
            *(f"{c_type} {scalar_name(c_type)};" for c_type in _BYTES if scalar_name(c_type) in words),
            *(f"int {name};" for name in counters),
            *(f"(void){name};" for name in arguments.values() if name not in words),
            "",
            *loops,
        ]
        self.stack_bytes = sum(size * _BYTES[c_type] for c_type, size in sizes.items())
        self.table_bytes = sum(values.numel() * _BYTES[C_TYPES[values.dtype]] for _, values in self._tables.values())

    def _share_buffers(self, steps: list[Step]) -> dict[int, _Buffer]:
        """A buffer for each place. An elementwise step writes over a source that nothing reads later."""
        last = {place_of(tensor): index for index, step in enumerate(steps) for tensor in step.tensors}
        buffers: dict[int, _Buffer] = {}
        for index, step in enumerate(steps):
            out = step.target
            if out is None or place_of(out) in buffers or place_of(out) in self._arguments:
                continue
            chosen = _Buffer(C_TYPES[out.dtype], 0, index, index)
            for place in map(place_of, step.sources.values()):
                is_spent = place in buffers and last[place] == index and buffers[place].c_type == chosen.c_type
                reads = [_position(x) for x in step.sources.values() if place_of(x) == place]
                if is_spent and not step.own_axes and set(reads) == {_position(out)}:
                    chosen = buffers[place]
            chosen.size, chosen.last = max(chosen.size, size_of(out)), last[place_of(out)]
            buffers[place_of(out)] = chosen
        return buffers

    def _loops(self, step: Step) -> list[str]:
        tensors = step.sources if step.target is None else {**step.sources, "out": step.target}
        elements = {name: self._element(tensor) for name, tensor in tensors.items()}
        code = [Template(line).substitute(elements) for line in step.code]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in step.tensors))
        loops = " ".join(loop(axis, n) for axis, n in enumerate(shape) if n != 1 and axis not in step.own_axes)
        if not loops:
            return code
        if len(code) == 1:
            return [f"{loops} {code[0]}"]
        return [f"{loops} {{", *(f"    {line}" for line in code), "}"]

    def _element(self, tensor: Tensor) -> str:
        """The expression for a tensor's element at the loops' counters."""
        if not tensor.numel():
            return "0"
        if not self._program.is_variable(tensor):
            return self._constant(tensor)
        if place_of(tensor) in self._arguments:
            return f"{self._arguments[place_of(tensor)]}[{_position(tensor)}]"
        buffer = self._buffers[place_of(tensor)]
        return f"{_array_name(buffer.c_type)}[{_position(tensor, buffer.start)}]"

    def _constant(self, tensor: Tensor) -> str:
        """A literal, or an element of a table. That has only this view's values, since its memory may hold more."""
        distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        values = distinct.clone(memory_format=torch.contiguous_format)
        flat = values.flatten()
        if flat.equal(flat[:1].expand_as(flat)):
            literal = _literal(flat[0].item(), values.dtype)
            return f"({literal})" if literal.startswith("-") else literal
        key = str(values.dtype), values.numpy().tobytes()
        name, _ = self._tables.setdefault(key, (f"table{len(self._tables)}", values))
        return f"{name}[{_position(values)}]"


def _arrange(buffers: list[_Buffer]) -> dict[str, int]:
    """Start each buffer, the largest first, in the first gap that is free while it is in use. Return arrays' sizes."""
    placed: list[_Buffer] = []
    sizes: dict[str, int] = {}
    for new in sorted(buffers, key=lambda each: -each.size):
        for old in sorted(placed, key=lambda each: each.start):
            is_rival = old.c_type == new.c_type and old.first <= new.last and new.first <= old.last
            if is_rival and old.start < new.start + new.size:
                new.start = max(new.start, old.start + old.size)
        placed.append(new)
        sizes[new.c_type] = max(sizes.get(new.c_type, 0), new.start + new.size)
    return sizes


def _array_name(c_type: str) -> str:
    return f"{c_type.removesuffix('_t')}s"


def _position(tensor: Tensor, start: int = 0) -> str:
    """The index in its array of a tensor's element at the loops' counters."""
    offset = start + int(tensor.storage_offset())
    terms = [str(offset)] if offset else []
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and stride:
            terms.append(f"i{axis}" if stride == 1 else f"i{axis} * {stride}")
    return " + ".join(terms) or "0"


def _table(name: str, values: Tensor) -> Iterator[str]:
    literals = [_literal(value, values.dtype) for value in values.flatten().tolist()]
    yield f"static const {C_TYPES[values.dtype]} {name}[{len(literals)}] = {{"
    for start in range(0, len(literals), _NUMBERS_A_LINE):
        yield f"    {', '.join(literals[start : start + _NUMBERS_A_LINE])},"
    yield "};"


def _literal(value: float, dtype: torch.dtype) -> str:
    """The text that C reads as exactly `value`."""
    if not dtype.is_floating_point:
        return "INT64_MIN" if value == -(2**63) else f"{value}u" if value >= 2**63 else str(int(value))
    if not math.isfinite(value):
        macro = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return f"(double){macro}" if dtype == torch.float64 else macro
    return repr(value) if dtype == torch.float64 else f"{float(f'{value:.9g}')!r}f"
