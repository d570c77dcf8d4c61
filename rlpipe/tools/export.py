"""Export a trained policy as an ONNX graph that maps raw observations to valid env actions."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Space, is_composite, parts
from rlpipe.policy.base import Policy
from rlpipe.tools.served_state import ServedState
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.lazy import require

log = logging.getLogger(__name__)

_ACTION_TOLERANCE = 1e-4  # of half of an action's range


def export_onnx(policy: Policy[Any], env: EnvDescription, path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"Cannot export to {path}: the file's name must end in .onnx")
    require("onnxscript", "onnx")
    from rlpipe.tools.onnx_float32 import messages, remove_float64

    graph = _Graph(policy, env).eval()
    batch = torch.export.Dim.DYNAMIC
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                (list(graph.examples.values()),),
                input_names=list(graph.examples),
                output_names=graph.output_names,
                dynamic_shapes=([{0: batch} for _ in graph.examples],),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise RunError(f"{type(policy.model).__name__} cannot be exported to ONNX: {cause}") from error
    assert program is not None
    path.parent.mkdir(parents=True, exist_ok=True)
    model = program.model_proto
    if narrow := [name for name, space in graph.actions.items() if _needs_float64(space)]:
        log.warning(
            "The graph computes in float64, which some runtimes lack, since float32 is too coarse for `%s` in %s. "
            "To avoid that, train on actions that are centred on 0",
            narrow[0],
            graph.actions[narrow[0]],
        )
    else:
        remove_float64(model)
    for part in messages(model):  # the exporter's notes have stack traces, with this machine's paths
        for field in {"metadata_props", "doc_string"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(field)
    write_atomically(path, model.SerializeToString())
    return path


def _needs_float64(space: Space) -> bool:
    """Whether a Box of actions is so far from zero, for its width, that float32 would visibly round them."""
    if not isinstance(space, spaces.Box) or space.dtype in (np.float16, np.float32):
        return False
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    rounding = abs(np.clip(0, low, high)) * np.finfo(np.float32).eps
    radius = np.where(np.isfinite(low) & np.isfinite(high), high / 2 - low / 2, 1)
    return bool(np.any(rounding > _ACTION_TOLERANCE * radius))


class _Graph(nn.Module):
    """A batched `TrainedPolicy.act` with the same codec, and a tensor for each part of the observation and action."""

    def __init__(self, policy: Policy[Any], env: EnvDescription) -> None:
        super().__init__()
        self.model, self._policy, self._env = policy.model, policy, env
        self._state = ServedState(policy.state_size, env)
        self.examples: dict[str, Tensor] = {}
        self.actions: dict[str, Space] = {}
        for suffix, member in env.members.items():
            self.examples |= _examples(member, suffix)
            self.actions.update(_leaves(member.action_space, f"action{suffix}"))
        self.output_names = list(self.actions)
        if self._state.size:
            self.examples["state"] = torch.zeros(2, self._state.size)
            self.output_names.append("next_state")

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, members = iter(tensors), self._env.members.values()
        own = [x.inputs(x.encode(x.served_tensors(_nested(x.raw_space, given)), torch.tensor)) for x in members]
        inputs = self._env.join_members(own, torch)
        if self._state.size:
            inputs.state = next(given)
        outputs = self._state.run(self._policy.greedy, inputs)
        results = []
        for member, action in zip(members, self._env.split_members(outputs["action"]), strict=True):
            results += _flat(member.action_space, member.actions.values(action, torch.tensor))
        if self._state.size:
            results.append(outputs["next_state"])
        return results


def _examples(env: EnvDescription, suffix: str) -> dict[str, Tensor]:
    """A batch of two for each input that an observation takes."""
    parts = _leaves(env.served_space, f"obs{suffix}")
    examples = {name: np.zeros((2, *(space.shape or ())), space.dtype) for name, space in parts}
    if env.mask_in_info:
        examples[f"action_mask{suffix}"] = np.ones((2, sum(env.actions.choices)), bool)
    return {name: torch.from_numpy(array) for name, array in examples.items()}


def _leaves(space: Space, name: str) -> Iterator[tuple[str, Space]]:
    if is_composite(space):
        for _, key, part in parts(space):
            yield from _leaves(part, f"{name}.{key}")
    else:
        yield name, space


def _nested(space: Space, tensors: Iterator[Tensor]) -> Any:
    """Nest flat tensors by record field, like rows of the space's `record_type`."""
    return {field: _nested(part, tensors) for field, _, part in parts(space)} if is_composite(space) else next(tensors)


def _flat(space: Space, values: Any) -> list[Tensor]:
    if is_composite(space):
        return [tensor for _, key, part in parts(space) for tensor in _flat(part, values[key])]
    return [values.to(getattr(torch, str(space.dtype)))]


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
