"""Trace a policy for one observation, and write it as a C99 file with one function and a comment on how to call it."""

import math
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlpipe.compute.capture.recording import Call, Recording, place_of
from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.observations import observation_codec
from rlpipe.envs.spaces.records import Array
from rlpipe.tools.export.c.loops import Body
from rlpipe.tools.export.c.operations import add_calls
from rlpipe.tools.export.c.steps import C_TYPES, NoCForm, Program, Status, check_steps, needed_steps
from rlpipe.tools.export.graph import Graph, Port
from rlpipe.utils.errors import UsageError
from rlpipe.utils.secrets import redacted

_LOCALS = 256  # bytes of stack beside the buffers: counters, scalars and saved registers

_COMMENT = """\
{title}, exported by rlpipe as C99.

{signature};

It gives the greedy action for one raw observation, as the env takes it. Arrays are flat, in row-major order.

{arguments}

It returns 0, or else one of these, and then leaves its outputs as they were:

    {Status.BAD_OBSERVATION}  An observation is NaN, infinite, or outside its discrete space. \
A Box's bounds are not checked.
    {Status.EMPTY_MASK}  An action mask allows nothing.
    {Status.BAD_RESULT}  The network gave NaN or an infinite action, or an index or an integer that is out of range.

Include this file in one of yours, or compile it apart and declare the function as above. Link with -lm.
Do not use -ffast-math, which removes the checks for NaN.

Stack: {stack:,} bytes for buffers, up to about {locals} for other variables, and what the functions of math.h take.
Constants: {tables:,} bytes. It allocates nothing and keeps nothing between calls, so it is re-entrant.
"""


def c_file(graph: Graph, stem: str) -> bytes:
    """The content of a C file that defines the function `STEM_act`."""
    for port in graph.inputs:
        if len(observation_codec(port.space, graph.env.channel_axis).shape) == 3:
            raise UsageError(
                f"This policy cannot be exported to C, which takes only vector observations: {port.name} is an image "
                f"of shape {port.space.shape}. Export it to ONNX"
            )
    names = _argument_names(graph.arguments + graph.actions)
    try:
        body, other = (_body(graph, names, near) for near in (0, 1))
        if body.lines != other.lines:
            raise NoCForm("it computes something else at each call, from values that Python keeps or draws")
    except NoCForm as reason:
        model = type(graph.model).__name__
        raise UsageError(f"{model} cannot be exported to C: {reason}. Change the model, or try ONNX") from None
    prefix = _identifier(stem)
    prefix = prefix if prefix[:1].isalpha() else f"policy_{prefix}".rstrip("_")
    signature = _signature(graph, f"{prefix}_act", names)
    comment = _COMMENT.format(
        title=_harmless(f"{type(graph.policy).__name__} for {redacted(graph.env.name)}"),
        signature=textwrap.indent(signature, "    "),
        arguments="\n".join(_explanations(graph, names)),
        stack=body.stack_bytes,
        locals=_LOCALS,
        tables=body.table_bytes,
        Status=Status,
    )
    lines = ["/*", *(f" * {line}" for line in comment.splitlines()), " */", ""]
    lines += ["#include <math.h>", "#include <stdint.h>", ""]
    if graph.state:
        lines += [f"#define {prefix.upper()}_STATE_SIZE {_size(graph.state)}", ""]
    lines += [f"{signature};", "", signature, "{", *(f"    {line}" for line in body.lines), "    return 0;", "}"]
    return "".join(f"{line.rstrip()}\n" for line in lines).encode("ascii")


def _body(graph: Graph, names: list[str], near: int) -> Body:
    """Trace one call with inputs `near` a number, and write it."""
    examples = [port.example(1, near) for port in graph.arguments]
    calls, results = _trace(graph, examples)
    written = {place_of(tensor) for call in calls for tensor in call.written}
    inputs = [torch.empty_like(x) if place_of(x) in written else x for x in examples]
    outputs = [port.example(1) for port in graph.actions]
    program = Program()
    for tensor in inputs + outputs:
        program.declare(tensor)
    for port, tensor in zip(graph.inputs, inputs, strict=False):
        _check_input(program, port, tensor)
    for example, tensor in zip(examples, inputs, strict=True):
        if example is not tensor:  # the model changes it in place, so it gets a copy
            program.copy(example, tensor)
    add_calls(program, calls)
    actions = results[: len(outputs)]
    for action in filter(Tensor.is_floating_point, actions):
        program.add([f"if (!isfinite($x)) return {Status.BAD_RESULT};"], None, None, {"x": action})
    for output, action in zip(outputs, actions, strict=True):
        program.copy(output, action)
    if graph.state:
        _carry_state(program, inputs[-1], results[-1], outputs)
    steps, _ = needed_steps(program, outputs + inputs)
    check_steps(program, steps, inputs)
    return Body(program, steps, dict(zip(map(place_of, inputs + outputs), names, strict=True)))


def _trace(graph: Graph, examples: list[Tensor]) -> tuple[list[Call], list[Tensor]]:
    results: list[Tensor] = []

    def run(_: Batch) -> dict[str, Tensor]:
        results.extend(tensor.detach() for tensor in graph(examples))
        return {str(index): tensor for index, tensor in enumerate(results)}

    # Without their fused kernels, nn.LSTM and attention are made of plain operations.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH):
        recording = Recording.rehearsal(run, Batch())
    if recording.obstacle:
        raise NoCForm(recording.obstacle)
    return recording.calls(), results


def _check_input(program: Program, port: Port, tensor: Tensor) -> None:
    """Add the checks that `TrainedPolicy.act` makes."""
    if tensor.is_floating_point():
        program.add([f"if (!isfinite($x)) return {Status.BAD_OBSERVATION};"], None, None, {"x": tensor})
    elif not isinstance(port.space, spaces.Box):
        low, high = port.bounds
        code = ["$v = $x;", f"if ($v < $low || $v > $high) return {Status.BAD_OBSERVATION};"]
        program.add(code, None, torch.int64, {"x": tensor, "low": low, "high": high})
    for start, stop in port.mask_spans:
        code = ["n = 0;", "$each n |= $x != 0;", f"if (!n) return {Status.EMPTY_MASK};"]
        program.add(code, None, None, {"x": tensor.view(-1)[start:stop]}, [0])


def _carry_state(program: Program, state: Tensor, next_state: Tensor, actions: list[Tensor]) -> None:
    """Update those parts of the state that a later action depends on. That leaves out a critic's."""
    parts: list[slice] = []
    while True:
        _, read = needed_steps(program, [*actions, *(next_state[:, part] for part in parts)])
        if (found := list(_runs(read[state][0].tolist()))) == parts:
            break
        parts = found
    for part in parts:
        program.copy(state[:, part], next_state[:, part])


def _runs(flags: list[bool]) -> Iterator[slice]:
    for is_set, run in groupby(range(len(flags)), flags.__getitem__):
        if is_set:
            indices = list(run)
            yield slice(indices[0], indices[-1] + 1)


def _signature(graph: Graph, function: str, names: list[str]) -> str:
    parameters = []
    for index, (port, name) in enumerate(zip(graph.arguments + graph.actions, names, strict=True)):
        qualifier = "const " if index < len(graph.inputs) else ""
        parameters.append(f"{qualifier}{C_TYPES[port.example(0).dtype]} {name}[{_size(port)}]")
    line = f"int {function}({', '.join(parameters)})"
    return line if len(line) < 110 else f"int {function}(\n    " + ",\n    ".join(parameters) + ")"


def _explanations(graph: Graph, names: list[str]) -> Iterator[str]:
    """A few lines of the comment for each argument."""
    for index, (port, name) in enumerate(zip(graph.arguments + graph.actions, names, strict=True)):
        if port is graph.state:
            text = "in and out: an array for each episode that you run. Fill it with zeros at the episode's start"
        elif port.path == ("reward",):
            text = "in: the reward of the step before, or 0 at the episode's start"
        elif port.path == ("present",):
            text = "in: for each agent, 1 if it is there and 0 if not. An absent agent forgets"
        elif port.mask_spans:
            counts = " + ".join(str(stop - start) for start, stop in port.mask_spans)
            text = f"in: an entry for each of the action's {counts} options, which is 1 if allowed and 0 if not"
        else:
            low, high = map(_bound, port.bounds)
            shape = f"shape {port.space.shape}" if port.space.shape else "one number"
            text = f"{'in' if index < len(graph.inputs) else 'out'}: {shape}, from {low} to {high}"
        if len(port.path) > 1:
            text += f" ({_harmless('.'.join(map(redacted, port.path)))})"
        lead = f"    {name:{max(map(len, names))}}  "
        yield textwrap.fill(text, 116, initial_indent=lead, subsequent_indent=" " * len(lead), break_long_words=False)


def _bound(values: Array) -> str:
    flat = np.ravel(values)
    if (flat == flat[0]).all():
        return str(flat[0])
    return f"[{', '.join(map(str, flat[:16]))}{', ...' if len(flat) > 16 else ''}]"


def _size(port: Port) -> int:
    return math.prod(port.space.shape or ())


def _argument_names(ports: list[Port]) -> list[str]:
    """Distinct identifiers. Each begins with its port's role, so none is a keyword or one of the function's own."""
    names: list[str] = []
    for port in ports:
        name = _identifier("_".join(map(redacted, port.path)))
        while name in names:
            name += f"_{len(names)}"
        names.append(name)
    return names


def _identifier(text: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))


def _harmless(text: str) -> str:
    """A user's text, without any character that could end a comment, continue a line or begin a trigraph."""
    return re.sub(r"[^A-Za-z0-9 _.,:<>/-]", "_", text)
