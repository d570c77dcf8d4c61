"""The acting half of a policy."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.tensors import to_tensors
from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.records import Array

if TYPE_CHECKING:
    from rlpipe.policy.base import Policy


class Actor:
    """Arrays in, arrays out, with the model in eval mode."""

    def __init__(self, policy: "Policy[Any]", explores: bool) -> None:
        self.policy, self.explores = policy, explores
        self._first_weight = next(policy.model.parameters())

    def __call__(self, inputs: Batch, generator: torch.Generator = torch.default_generator) -> dict[str, Any]:
        """The `action` for each row of `inputs.obs`, and what else the policy records."""
        policy = self.policy
        if policy.tapes and policy.device.type == "cpu":
            # A tape reads the weights where it found them, and keeps the settings that it saw.
            key = self.explores, self._first_weight.data_ptr(), *vars(policy.settings.collect).values()
            if outputs := policy.tapes.on_arrays(partial(self._act, generator), inputs, key, generator):
                return outputs
        tensors = self._act(generator, to_tensors(inputs, policy.device))
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def first_memory(self, count: int) -> dict[str, Array]:
        """The further inputs with which `count` episodes start: a `state`, if the model is recurrent."""
        size = self.policy.state_size
        return {"state": np.zeros((count, size), np.float32)} if size else {}

    def next_memory(self, outputs: dict[str, Any], terminated: Array, truncated: Array) -> dict[str, Array]:
        """Those for the step after the one that gave `outputs`. Nothing is remembered past an episode's end."""
        if not self.policy.state_size:
            return {}
        return {"state": outputs["next_state"] * ~(terminated | truncated)[:, None]}

    @torch.no_grad()
    def _act(self, generator: torch.Generator, inputs: Batch) -> dict[str, Tensor]:
        self.policy.set_training(False)
        return self.policy.explore(inputs, generator) if self.explores else self.policy.greedy(inputs)
