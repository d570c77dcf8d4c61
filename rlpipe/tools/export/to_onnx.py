"""Export a trained policy as an ONNX graph that maps raw observations to valid env actions."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from gymnasium import spaces

from rlpipe.envs.spaces.records import Space
from rlpipe.tools.export.graph import Graph
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.lazy import require

log = logging.getLogger(__name__)

_ACTION_TOLERANCE = 1e-4  # of half of an action's range


def onnx_file(graph: Graph) -> bytes:
    """The content of an ONNX file that computes `graph` for a batch of any size."""
    require("onnxscript", "onnx")
    from rlpipe.tools.export.onnx_float32 import messages, remove_float64

    names = [port.name for port in graph.arguments + graph.actions]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two parts of the env's spaces would both be named {repeated[0]} in ONNX; rename a key")
    outputs = [port.name for port in graph.actions]
    if graph.state:
        outputs.append("next_state")
    batch = torch.export.Dim.DYNAMIC
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                ([port.example(2) for port in graph.arguments],),
                input_names=[port.name for port in graph.arguments],
                output_names=outputs,
                dynamic_shapes=([{0: batch} for _ in graph.arguments],),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise RunError(f"{type(graph.model).__name__} cannot be exported to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    if narrow := [port for port in graph.actions if _needs_float64(port.space)]:
        log.warning(
            "The graph computes in float64, which some runtimes lack, since float32 is too coarse for `%s` in %s. "
            "To avoid that, train on actions that are centred on 0",
            narrow[0].name,
            narrow[0].space,
        )
    else:
        remove_float64(model)
    for part in messages(model):  # the exporter's notes have stack traces, with this machine's paths
        for field in {"metadata_props", "doc_string"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(field)
    content: bytes = model.SerializeToString()
    return content


def _needs_float64(space: Space) -> bool:
    """Whether a Box of actions is so far from zero, for its width, that float32 would visibly round them."""
    if not isinstance(space, spaces.Box) or space.dtype in (np.float16, np.float32):
        return False
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    rounding = abs(np.clip(0, low, high)) * np.finfo(np.float32).eps
    radius = np.where(np.isfinite(low) & np.isfinite(high), high / 2 - low / 2, 1)
    return bool(np.any(rounding > _ACTION_TOLERANCE * radius))


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the ONNX exporter's logs and warnings, which concern its own passes and libraries that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
