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
from torch import Tensor, nn

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Space, is_composite, parts
from rlpipe.policy.base import Policy
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.lazy import require


def export_onnx(policy: Policy[Any], env: EnvDescription, path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"Cannot export to {path}: the file's name must end in .onnx")
    require("onnxscript", "onnx")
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
    for part in (model.graph, *model.functions):
        _remove_traces(part)
    write_atomically(path, model.SerializeToString())
    return path


def _remove_traces(message: Any) -> None:
    """Remove the exporter's notes from a part of an ONNX model. Its stack traces have this machine's paths."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _remove_traces(part)


class _Graph(nn.Module):
    """A batched `TrainedPolicy.act` with the same codec, and a tensor for each part of the observation and action."""

    def __init__(self, policy: Policy[Any], env: EnvDescription) -> None:
        super().__init__()
        self.model, self._policy, self._env = policy.model, policy, env
        self.examples: dict[str, Tensor] = {}
        self.output_names: list[str] = []
        for suffix, member in env.members.items():
            self.examples |= _examples(member, suffix)
            self.output_names += [name for name, _ in _leaves(member.action_space, f"action{suffix}")]
        if policy.state_size:
            self.examples["state"] = torch.zeros(2, policy.state_size)
            self.output_names.append("next_state")

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, members = iter(tensors), self._env.members.values()
        own = [x.inputs(x.encode(x.served_tensors(_nested(x.raw_space, given)), torch.tensor)) for x in members]
        inputs = self._env.join_members(own, torch)
        if self._policy.state_size:
            inputs.state = next(given)
        outputs = self._policy.greedy(inputs)
        results = []
        for member, action in zip(members, self._env.split_members(outputs["action"]), strict=True):
            results += _flat(member.action_space, member.actions.values(action, torch.tensor))
        if self._policy.state_size:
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
