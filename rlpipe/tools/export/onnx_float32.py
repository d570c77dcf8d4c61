"""Rewrite an ONNX model to compute without float64, which many runtimes for GPUs and devices lack."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

Constants = dict[str, NDArray[Any]]


def remove_float64(model: onnx.ModelProto) -> None:
    """Evaluate what is constant in float64 once, and have the graph do the rest in float32.

    An input or output of float64 keeps its type, which is the env's, and is cast at the graph's edge.
    """
    graph = model.graph
    inputs, outputs = (
        [each for each in edge if each.type.tensor_type.elem_type == TensorProto.DOUBLE]
        for edge in (graph.input, graph.output)
    )
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    opsets = {each.domain: each.version for each in model.opset_import}
    nodes = []
    with np.errstate(over="ignore", invalid="ignore"):  # a bound may be infinite, or beyond float32
        for node in graph.node:
            if not _fold(node, constants, opsets):
                nodes += _rounding_safe_nodes(node, constants)
        graph.ClearField("node")
        graph.node.extend(nodes)
        used = {name for node in _nodes(graph) for name in node.input}
        used |= {each.name for each in graph.output}
        graph.ClearField("initializer")
        graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items() if name in used)
        for part in messages(model):
            _retype(part)
    for each in inputs:
        inner = _detach(each, graph)
        graph.node.insert(0, helper.make_node("Cast", [each.name], [inner], to=TensorProto.FLOAT))
    for each in outputs:
        inner = _detach(each, graph)
        graph.node.append(helper.make_node("Cast", [inner], [each.name], to=TensorProto.DOUBLE))


def messages(message: Any) -> Iterator[Any]:
    """Yield a protobuf message and all those inside it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from messages(part)


def _fold(node: onnx.NodeProto, constants: Constants, opsets: dict[str, int]) -> bool:
    """If a node works on float64 constants alone, add its outputs to `constants` and return True."""
    if not all(name in constants for name in node.input):
        return False
    inputs = {name: constants[name] for name in node.input}
    if not any(value.dtype == np.float64 for value in inputs.values()) and not any(map(_is_float64, node.attribute)):
        return False
    outputs = ReferenceEvaluator(node, opsets=opsets).run(None, inputs)
    constants.update(zip(node.output, map(np.asarray, outputs), strict=True))
    return True


def _rounding_safe_nodes(node: onnx.NodeProto, constants: Constants) -> list[onnx.NodeProto]:
    """Return the nodes that replace `node`, where rounding its float64 constants to the nearest would do harm.

    An offset is applied in two parts, since a mean's rounding error can be as large as the standard deviation.
    A bound is rounded inwards, so that an action stays legal.
    """
    nodes = [node]
    for index, name in enumerate(node.input):
        if name not in constants or (exact := constants[name]).dtype != np.float64:
            continue
        rounded, new_name = exact.astype(np.float32), f"{node.output[0]}.constant{index}"
        if node.op_type in ("Add", "Sub"):
            constants[new_name] = np.where(np.isfinite(rounded), exact - rounded, 0)
            if not constants[new_name].any():
                continue
            operation = node.op_type if index else "Add"
            result, node.output[0] = node.output[0], f"{node.output[0]}.rough"
            nodes.append(helper.make_node(operation, [node.output[0], new_name], [result]))
        elif node.op_type in ("Max", "Min") or (node.op_type == "Clip" and index):
            is_lower = node.op_type == "Max" or (node.op_type == "Clip" and index == 1)
            is_outside = rounded < exact if is_lower else rounded > exact
            inwards = np.nextafter(rounded, np.float32(np.inf if is_lower else -np.inf))
            constants[new_name] = np.where(is_outside, inwards, rounded)
            node.input[index] = new_name
    return nodes


def _detach(edge: onnx.ValueInfoProto, graph: onnx.GraphProto) -> str:
    """Make an input or output float64 again. Return the new name of the float32 value that the nodes use instead."""
    edge.type.tensor_type.elem_type = TensorProto.DOUBLE
    inner = f"{edge.name}.float32"
    for node in _nodes(graph):
        for names in (node.input, node.output):
            names[:] = [inner if name == edge.name else name for name in names]
    for each in (*graph.initializer, *graph.value_info):
        if each.name == edge.name:
            each.name = inner
    return inner


def _nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """A graph's nodes, with those of its branches and loops."""
    return [part for part in messages(graph) if isinstance(part, onnx.NodeProto)]


def _is_float64(attribute: onnx.AttributeProto) -> bool:
    """Whether an attribute makes its node's output float64."""
    if attribute.name in ("to", "dtype", "stash_type"):
        return attribute.i == TensorProto.DOUBLE
    return attribute.t.data_type == TensorProto.DOUBLE


def _retype(part: Any) -> None:
    if isinstance(part, TensorProto) and part.data_type == TensorProto.DOUBLE:
        part.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(part).astype(np.float32), part.name))
    elif isinstance(part, onnx.TypeProto.Tensor) and part.elem_type == TensorProto.DOUBLE:
        part.elem_type = TensorProto.FLOAT
    elif isinstance(part, onnx.AttributeProto) and part.type == part.INT and _is_float64(part):
        part.i = TensorProto.FLOAT
