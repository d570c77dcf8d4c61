"""Turn the ATen calls of a recording into steps, and fold those that are constant."""

import inspect
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.capture.recording import Call
from rlpipe.tools.export.c.formulas import ELEMENTWISE, PREDICATES
from rlpipe.tools.export.c.layers import RULES, SECOND_RESULTS
from rlpipe.tools.export.c.steps import C_TYPES, NoCForm, Program

_TAKE_ONLY_A_SHAPE = {"full_like", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"}
_IMPLIED = {"C", "HxW", "N", "device", "dtype", "keepdim", "layout", "memory_format", "out", "output_padding"}
"""Arguments that show in the shapes and the types of a call's tensors."""
_WITHOUT_EFFECT = {"half_to_float", "momentum", "non_blocking", "padding_idx", "pin_memory", "sparse"}


def add_calls(program: Program, calls: list[Call]) -> None:
    """Add the steps of `calls` to a program whose inputs are declared."""
    for call in calls:
        for tensor in call.written:  # its value after the recording need not be the one that a call read
            program.declare(tensor)
    for call in calls:
        sources = [] if call.name in _TAKE_ONLY_A_SHAPE else call.tensors
        is_pure = call.op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in call.op.tags
        if not is_pure or any(map(program.is_variable, sources)):
            _add_call(program, call)
        elif any(map(program.is_variable, call.results)):  # constant at first, and changed in place later
            fresh = call._replace(result=call.op(*call.args, **call.kwargs))
            for result, value in zip(call.results, fresh.results, strict=True):
                program.copy(result, value)


def _add_call(program: Program, call: Call) -> None:
    name = call.name.removesuffix("_")
    rule = _elementwise if name in ELEMENTWISE or name in PREDICATES else _by_rule(RULES.get(name))
    rules = [rule, _by_rule(SECOND_RESULTS.get(name))]
    strange = [x.dtype for x in call.tensors + call.results if x.dtype not in C_TYPES]
    for index, result in enumerate(call.results or call.written):
        try:
            if strange:
                raise NoCForm(str(strange[0]))
            rules[min(index, 1)](program, call, result)
        except NoCForm as option:
            label = f"result {index + 1} of {name}" if index else name
            program.refuse(result, f"{label} with {option}" if option.args else label)


def _arguments(call: Call) -> dict[str, Any]:
    return {"x" if name in ("self", "input") else name: value for name, value in call.named_arguments.items()}


def _other_options(call: Call, supported: set[str]) -> str:
    """Those of a call's arguments that are neither `supported` nor at their defaults, as `name=value`."""
    defaults = _arguments(call._replace(args=(), kwargs={}))
    others = {name: x for name, x in _arguments(call).items() if name not in supported | _IMPLIED | _WITHOUT_EFFECT}
    shown = {name: "a tensor" if isinstance(x, Tensor) else x for name, x in others.items()}
    return ", ".join(f"{name}={value}" for name, value in shown.items() if value != defaults[name])


def _by_rule(rule: Callable[..., object] | None) -> Callable[[Program, Call, Tensor], None]:
    def add(program: Program, call: Call, out: Tensor) -> None:
        if rule is None:
            raise NoCForm
        supported = set(list(inspect.signature(rule).parameters)[2:])
        if options := _other_options(call, supported):
            raise NoCForm(options)
        rule(program, out, **{name: value for name, value in _arguments(call).items() if name in supported})

    return add


def _elementwise(program: Program, call: Call, out: Tensor) -> None:
    name, given, formulas = call.name.removesuffix("_"), _arguments(call), ELEMENTWISE | PREDICATES
    if name == "clamp" and (given["min"] is None or given["max"] is None):
        name = "clamp_max" if given["min"] is None else "clamp_min"
    formula = formulas[name]
    if options := _other_options(call, _names_in(formula)):
        if f"{name} with {options}" not in formulas:
            raise NoCForm(options)
        formula = formulas[f"{name} with {options}"]
    sources = {key: value for key, value in given.items() if key in _names_in(formula)}
    if name in PREDICATES:
        dtype = torch.result_type(given["x"], given.get("other", given["x"]))
    else:  # an operation in place computes in the widest type, and then rounds
        wider = [x.dtype for x in sources.values() if isinstance(x, Tensor) and x.ndim and x.is_floating_point()]
        dtype = reduce(torch.promote_types, wider, out.dtype)
    program.assign(out, formula, dtype, **sources)


def _names_in(formula: str) -> set[str]:
    return set(re.findall(r"\$(\w+)", formula))
