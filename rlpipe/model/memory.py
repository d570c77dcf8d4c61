"""Memory for any network: a recurrent encoder, and the previous action and reward as its inputs.

A policy's hidden state is one row of floats, which is zero at an episode's start. With `rnn_inputs`, the row begins
with the previous step: a flag that is 1 if there was one, its reward, and its action. The state of each memory follows.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlpipe.envs.spaces.stacking import joined
from rlpipe.model.base import MemorySettings
from rlpipe.model.layers import flattener, hidden_layers
from rlpipe.model.recurrent import Recurrent
from rlpipe.utils.errors import UsageError

S = TypeVar("S", bound=MemorySettings)

_FLAG, _REWARD, _ACTION = 0, 1, 2  # columns of the state
_SIZE, _SIZE_FOR_IMAGES = 64, 256


class PreviousStep(nn.Module):
    """Reads the `inputs` of a memory, `action` and `reward`, from the hidden state.

    `choices` and `dimensions` are those of `env.actions`. Each choice becomes one-hot, and the reward is divided by the
    largest so far, so that its units do not matter.
    """

    options: Tensor
    largest_reward: Tensor

    def __init__(self, inputs: Sequence[str], choices: Sequence[int], dimensions: int) -> None:
        super().__init__()
        if not (inputs and set(inputs) <= {"action", "reward"} and isinstance(choices, Sequence)):
            raise UsageError(
                'PreviousStep takes a list of "action" and "reward", a list of choices, and the dimensions'
            )
        self.inputs, self.choices, self.dimensions = tuple(inputs), tuple(choices), dimensions
        self.columns = _ACTION + len(choices) + dimensions
        """The columns that it takes of the state."""
        self.output_size = (sum(choices) + dimensions if "action" in inputs else 0) + int("reward" in inputs)
        self.register_buffer("options", torch.arange(float(max(choices, default=1))), persistent=False)
        if "reward" in inputs:
            self.register_buffer("largest_reward", torch.zeros(()))

    def observe_reward(self, size: float) -> None:
        """Raise the largest reward so far to `size`."""
        if "reward" in self.inputs:
            self.largest_reward.clamp_(min=size)

    def forward(self, state: Tensor) -> Tensor:
        """The features `[batch, output_size]`, which are 0 in an episode's first step."""
        parts, action = [], state[:, _ACTION : self.columns]
        if "action" in self.inputs:
            parts += [(action[:, i : i + 1] == self.options[:n]).float() for i, n in enumerate(self.choices)]
            if self.dimensions:
                parts.append(action[:, len(self.choices) :].clamp(-1, 1))
        if "reward" in self.inputs:
            scale = torch.where(self.largest_reward > 0, 1 / self.largest_reward, 0)
            parts.append((state[:, _REWARD : _REWARD + 1] * scale).clamp(-1, 1))
        return torch.cat(parts, 1) * state[:, _FLAG : _FLAG + 1]


class Memory(nn.Module):
    """A recurrent encoder. Make it the attribute `memory` of a Q-network, an actor or a critic.

    That network's `forward` then gets `output_size` features in place of observations: the `features` that `encoder`
    gives, and the `size` outputs of a `Recurrent` layer that reads them and any `previous` step.
    """

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        rnn: str = "gru",
        size: int = _SIZE,
        previous: PreviousStep | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.previous = encoder, previous
        self.embedding = nn.Sequential(
            *hidden_layers([features + (previous.output_size if previous else 0), size], "elu")
        )
        self.recurrent = Recurrent(rnn, size)
        self.output_size = features + size
        """The number of features that it gives."""
        self.start = previous.columns if previous else 0
        """Its first column in the hidden state. A policy sets this, so that a model may have several."""

    def forward(self, obs: Any, state: Tensor, linked: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the features, and `state` with this memory's columns advanced. `linked` is as in `Recurrent`."""
        features = inputs = self.encoder(obs)
        if self.previous is not None:
            inputs = torch.cat([features, self.previous(state)], 1)
        own = state[:, self.start : self.start + self.recurrent.state_size]
        output, own = self.recurrent(self.embedding(inputs), own, linked)
        return torch.cat([features, output], 1), with_columns(state, self.start, own)


def previous_step(settings: MemorySettings, choices: Sequence[int], dimensions: int) -> PreviousStep | None:
    return PreviousStep(settings.rnn_inputs, choices, dimensions) if settings.rnn and settings.rnn_inputs else None


def memory_on(encoder: nn.Module, features: int, settings: MemorySettings, previous: PreviousStep | None) -> Memory:
    assert settings.rnn
    size = settings.rnn_size or (_SIZE_FOR_IMAGES if any(settings.image_parts()) else _SIZE)
    return Memory(encoder, features, settings.rnn, size, previous)


def split_memory(
    settings: S, choices: Sequence[int] = (), dimensions: int = 0, second: bool = False
) -> tuple[Memory | None, S]:
    """Return the memory that `settings` ask for, if any, and the settings of the feed-forward layers after it."""
    if not settings.rnn:
        return None, settings
    layers, (features, *widths) = flattener(settings, second)
    memory = memory_on(nn.Sequential(*layers), features, settings, previous_step(settings, choices, dimensions))
    after = {"obs_shape": [memory.output_size], "normalize_obs": False, "encoder": None}
    return memory, settings.model_copy(update=after | {"encoder_hidden_size_list": widths or [memory.output_size]})


def arrange_state(model: nn.Module) -> int:
    """Give each `Memory` in `model` its own columns of the hidden state, and return the state's size, or 0."""
    memories = [each for each in model.modules() if isinstance(each, Memory)]
    if not memories:
        return 0
    size = max(each.previous.columns if each.previous else 0 for each in memories)
    for memory in memories:
        memory.start, size = size, size + memory.recurrent.state_size
    return size


def with_columns(state: Tensor, start: int, values: Tensor) -> Tensor:
    """`state` with `values` from the column `start` on."""
    if values.shape[1] == state.shape[1]:
        return values
    parts = state[:, :start], values, state[:, start + values.shape[1] :]
    return torch.cat([part for part in parts if part.shape[1]], 1)


def step_columns(action: Tensor, reward: Tensor) -> Tensor:
    """The first columns of the state after a step. `action` is `[batch]` or `[batch, n]`, and `reward` is `[batch]`."""
    action, reward = action if action.ndim > 1 else action[:, None], reward[:, None].float()
    return torch.cat([torch.ones_like(reward), reward, action.float()], 1)


def with_previous_step(state: Any, action: Any, reward: Any) -> Any:
    """`state` with the columns of the step that has been taken. All three are arrays, or all are tensors."""
    if isinstance(state, Tensor):
        return with_columns(state, 0, step_columns(action, reward))
    state, action = state.copy(), action.reshape(len(state), -1)
    state[:, _FLAG], state[:, _REWARD], state[:, _ACTION : _ACTION + action.shape[1]] = 1, reward, action
    return state


def with_reward(state: Any, reward: Any) -> Any:
    """`state` with the previous step's `reward`, `[batch]`. Both are arrays, or both are tensors."""
    return joined([state[:, :_REWARD], reward[:, None], state[:, _REWARD + 1 :]])


def has_previous_step(state: Any) -> Any:
    """Whether each row of `state` holds a previous step."""
    return state[:, _FLAG] != 0
