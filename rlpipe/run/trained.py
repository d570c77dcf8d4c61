"""A trained policy, loaded from its weights file alone."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rlpipe.data.batch import Batch
from rlpipe.envs.description import EnvDescription
from rlpipe.policy.base import Policy, algorithm
from rlpipe.run.folder import Run
from rlpipe.run.weights import load_weights
from rlpipe.utils.errors import UsageError


class TrainedPolicy:
    """Acts greedily on an env's own observations."""

    def __init__(self, policy: Policy[Any], env: EnvDescription) -> None:
        self.policy, self.env = policy, env

    def act(self, observation: Any) -> Any:
        """The best known legal action for one raw observation."""
        space = self.env.observation_space
        if np.shape(observation) != space.shape:
            raise UsageError(
                f"act() takes one observation from {space}, but got a {type(observation).__name__} "
                f"of shape {np.shape(observation)}"
            )
        obs = self.env.observations.encode(np.array([observation], space.dtype))
        return self.env.actions.decode(self.policy.eval_mode(Batch(obs=obs))["action"])[0]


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
    if header["custom_model"] and model is None:
        name = header["custom_model"]
        raise UsageError(f"{path} holds your own model; load it in Python with load_policy(run, model={name}(...))")
    if header["env"] is None:
        raise UsageError(f"{path} does not describe an env, because its pipeline had no collector or evaluator")
    with torch.random.fork_rng(devices=[]):  # building a model must not move the caller's generator
        policy = algorithm(header["algorithm"])({**header["policy"], "cuda": False}, model)
    try:
        policy.model.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(f"The model is not built like the one in {path}: {error}") from None
    return TrainedPolicy(policy, EnvDescription.from_json(header["env"]))
