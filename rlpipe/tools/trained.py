"""A trained policy, loaded from its weights file alone."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces import records
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.policy.base import Policy
from rlpipe.policy.registry import algorithm, find_code
from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.run.weights import load_weights
from rlpipe.tools.export import export_onnx
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_ONLY_FOR_TRAINING = ("optimizer", "optimizer_kwargs", "param_groups")
_ON_ANY_MACHINE = {"cuda": False, "device": "cpu", "precision": "fp32", "storage": "host", "compile": False}


class TrainedPolicy:
    """Acts greedily on an env's own observations."""

    def __init__(self, policy: Policy[Any], env: EnvDescription) -> None:
        self.policy, self.env = policy, env
        self._actor = policy.eval_mode
        self.reset()

    def reset(self) -> None:
        """Call this when an episode starts, to clear a recurrent policy's state."""
        self._memory = self._actor.first_memory(1)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """The best known legal action for one raw observation. `info` is needed if it holds the action mask."""
        env = self.env
        if not records.fits(env.observation_space, observation):
            raise UsageError(
                f"act() takes one observation from {env.observation_space}, "
                f"but got a {type(observation).__name__} of {records.outline(observation)}"
            )
        if env.mask_in_info and info is None:
            raise UsageError(f"{env.name} says in its info which actions are legal; call act(observation, info)")
        rows = np.empty(1, env.record_type)
        try:
            rows[0] = env.record(observation, info if info and env.mask_in_info else {})
            env.check_values(rows)
        except Misfit as misfit:
            raise UsageError(f"act() got {misfit}; pass an observation as {env.name} returns it") from None
        encoded = env.encode(rows)
        if len(env.stuck(encoded)):
            raise UsageError("The action mask allows nothing; act only while an episode goes on")
        chosen = self._actor(Batch(env.inputs(encoded) | self._memory))
        self._memory = self._actor.next_memory(chosen, *np.zeros((2, 1), bool))
        return records.unpack(env.action_space, env.actions.decode(chosen["action"])[0])

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write this policy as an ONNX graph, with its normalisation and its action mapping inside."""
        return export_onnx(self.policy, self.env, path)


def load_policy(
    run: str | os.PathLike[str] | Run, *, checkpoint: str | None = None, model: nn.Module | None = None
) -> TrainedPolicy:
    """Load a run's `best` weights, or else its `last`, onto the CPU. `run` may also be a weights file.

    A run that trained your own `nn.Module` needs a new instance of it as `model`.
    """
    path = run.path if isinstance(run, Run) else Path(run)
    if not path.is_file():
        path = Run.open(path).weights_path(checkpoint)
    weights, header = load_weights(path)
    if checkpoint is None and path.stem == "best" and header["train_iter"] == 0 and _is_trained(path.with_stem("last")):
        log.warning("%s has untrained weights, the best that were evaluated; the trained ones are in last", path)
    if header["custom_model"] and model is None:
        name = header["custom_model"]
        raise UsageError(f"{path} holds your own model; load it in Python with load_policy(run, model={name}(...))")
    if header["env"] is None:
        raise UsageError(f"{path} does not describe an env, because its pipeline had no collector or evaluator")
    find_code(header["algorithm"], header.get("code"))
    learn = {key: value for key, value in header["policy"]["learn"].items() if key not in _ONLY_FOR_TRAINING}
    settings = {**header["policy"], **_ON_ANY_MACHINE, "type": None, "learn": learn}
    with torch.random.fork_rng(devices=[]):  # building a model must not move the caller's generator
        policy = algorithm(header["algorithm"])(settings, model)
    try:
        policy.model.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(f"The model is not built like the one in {path}: {error}") from None
    return TrainedPolicy(policy, EnvDescription.from_json(header["env"]))


def _is_trained(path: Path) -> bool:
    with suppress(DamagedFile):
        return bool(load_weights(path)[1]["train_iter"])
    return False
