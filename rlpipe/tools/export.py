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

from rlpipe.data.batch import Batch, tree_map
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Space, is_composite, parts
from rlpipe.envs.teams.description import TeamDescription
from rlpipe.policy.base import Policy
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.lazy import require


def export_onnx(policy: Policy[Any], env: EnvDescription, path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"Cannot export to {path}: the file's name must end in .onnx")
    require("onnxscript", "onnx")
    graph = (_TeamGraph(policy, env) if isinstance(env, TeamDescription) else _Graph(policy, env)).eval()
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
    write_atomically(path, program.model_proto.SerializeToString())
    return path


class _Graph(nn.Module):
    """A batched `TrainedPolicy.act` with the same codec, and a tensor for each part of the observation and action."""

    def __init__(self, policy: Policy[Any], env: EnvDescription) -> None:
        super().__init__()
        self.model, self._policy, self._env = policy.model, policy, env
        memory = policy.eval_mode.first_memory(2)
        self.examples = _examples(env) | {name: torch.from_numpy(array) for name, array in memory.items()}
        self.output_names = [name for name, _ in _leaves(env.action_space, "action")] + ["next_state"] * len(memory)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given = iter(tensors)
        rows = _nested(self._env.raw_space, given)
        inputs = self._env.inputs(self._env.encode(rows, torch.tensor))
        outputs = self._policy.greedy(Batch(inputs | dict(zip(["state"], given, strict=False))))
        actions = self._env.actions.values(outputs.pop("action"), torch.tensor)
        return [*_flat(self._env.action_space, actions), *outputs.values()]


class _TeamGraph(nn.Module):
    """Each agent has its own inputs and outputs, such as `obs.AGENT` and `action.AGENT`."""

    def __init__(self, policy: Policy[Any], team: TeamDescription) -> None:
        super().__init__()
        self.model, self._policy, self._team = policy.model, policy, team
        self._members = [(number, env) for number, (agents, env) in enumerate(team.groups) for _ in agents]
        pairs = zip(team.agents, self._members, strict=True)
        self.examples = {name: x for agent, (_, env) in pairs for name, x in _examples(env, f".{agent}").items()}
        self.output_names = [name for name, _ in _leaves(team.action_space, "action")]

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, team = iter(tensors), self._team
        own = [env.inputs(env.encode(_nested(env.raw_space, given), torch.tensor)) for _, env in self._members]
        blanks = {
            number: tree_map(torch.zeros_like, x["obs"]) for (number, _), x in zip(self._members, own, strict=True)
        }
        rows = []
        for index, ((number, _), inputs) in enumerate(zip(self._members, own, strict=True)):
            obs = Batch({f"group{group}": x for group, x in (blanks | {number: inputs["obs"]}).items()})
            obs.agent = (torch.arange(team.streams) == index).expand(tensors[0].shape[0], -1)
            rows.append(Batch(obs=obs))
            if team.masked:
                mask = inputs.get("action_mask", obs.agent[:, :1] | True).float()
                rows[-1].action_mask = (
                    nn.functional.pad(mask, (0, team.actions.choices[0] - mask.shape[1]), value=1) > 0
                )
        action = self._policy.greedy(tree_map(lambda *parts: torch.stack(parts, 1).flatten(0, 1), *rows))["action"]
        columns = (action if action.ndim > 1 else action[:, None]).unflatten(0, (-1, team.streams)).unbind(1)
        outputs = []
        for (_, env), column in zip(self._members, columns, strict=True):
            values = env.actions.values(column[:, 0] if env.actions.kind == "discrete" else column, torch.tensor)
            outputs += _flat(env.action_space, values)
        return outputs


def _examples(env: EnvDescription, suffix: str = "") -> dict[str, Tensor]:
    """A batch of two for each input that an observation takes."""
    parts = _leaves(env.observation_space, f"obs{suffix}")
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
