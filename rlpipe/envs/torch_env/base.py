"""The base class of envs that are written as pure functions of tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.formats import map_nested
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.spaces import records
from rlpipe.envs.torch_env.checks import check_functions
from rlpipe.envs.torch_env.functions import State, action_tensors, observation_rows
from rlpipe.envs.torch_env.manager import TorchEnvManager
from rlpipe.utils.errors import UsageError


class TorchEnv(gymnasium.Env[Any, Any], ABC):
    """An env as pure torch functions over a batch of states, so that a whole rollout can be compiled.

    A state is a dict of tensors, each `[count, ...]`. A subclass sets `observation_space` and `action_space`, and
    defines `initial`, `transition`, `observation` and `reward`. None of them may change its arguments or the env.
    Randomness comes from `generator`, as in `torch.rand(count, generator=generator, device=generator.device)`.

    It is also an ordinary Gymnasium env, whose `reset` and `step` run those functions on a batch of one.
    """

    max_episode_steps: int | None = None
    """The time limit, at which an episode is truncated."""
    render_mode: str | None = None

    _episode: "_Episode | None" = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if own := [name for name in ("reset", "step") if getattr(cls, name) is not getattr(TorchEnv, name)]:
            raise UsageError(
                f"{cls.__name__} defines {own[0]}, which training never calls on a TorchEnv; "
                "move that code to initial, transition or reward, or to a wrapper in env.wrappers"
            )
        if "render_image" in vars(cls) and "metadata" not in vars(cls):
            cls.metadata = {"render_fps": 30, **cls.metadata, "render_modes": ["rgb_array"]}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode

    # What an env defines.

    @abstractmethod
    def initial(self, count: int, generator: torch.Generator) -> State:
        """Return the first states of `count` episodes."""

    @abstractmethod
    def transition(self, state: State, action: Any, generator: torch.Generator) -> State:
        """Return the next states. `action` is in the env's own units: float32 for a Box of floats, else int64."""

    @abstractmethod
    def observation(self, state: State) -> Any:
        """Return the observations as `[count, ...]`, or for a Dict space a dict of such tensors."""

    @abstractmethod
    def reward(self, state: State, action: Any, next_state: State) -> Tensor:
        """Return the rewards of those transitions, as `[count]`."""

    def terminal(self, state: State) -> Tensor:
        """Return which states end an episode, as `[count]` booleans. By default none does."""
        first = next(iter(state.values()))
        return first.new_zeros(len(first), dtype=torch.bool)

    def transition_info(self, state: State, action: Any, next_state: State) -> Mapping[str, Tensor]:
        """Return the `info` of those transitions, for `env.info_keys`: a dict of tensors, each `[count]`."""
        return {}

    def render_image(self, state: State) -> Any:
        """Return a picture of one state, for videos, as a uint8 array `[height, width, 3]`. It need not be torch."""
        raise UsageError(f"{type(self).__name__} cannot be rendered; give it a method render_image(state)")

    # Gymnasium's API.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and return its first observation and an empty info."""
        if self._episode is None:
            check_functions(self, torch.device("cpu"))
        super().reset(seed=seed)
        generator = torch.Generator().manual_seed(int(self.np_random.integers(2**63)))
        with torch.no_grad():
            self._episode = _Episode(self.initial(1, generator), generator)
            return self._observe(self._episode.state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take one step of that episode."""
        if (episode := self._episode) is None:
            raise UsageError(f"{type(self).__name__} has not started; call reset before step")
        actions = action_tensors(self.action_space, map_nested(lambda each: torch.tensor(np.array([each])), action))
        with torch.no_grad():
            before, episode.state = episode.state, self.transition(episode.state, actions, episode.generator)
            episode.length += 1
            reward, terminated = self.reward(before, actions, episode.state), bool(self.terminal(episode.state))
            info = {key: each.item() for key, each in self.transition_info(before, actions, episode.state).items()}
            truncated = self.max_episode_steps is not None and episode.length >= self.max_episode_steps
            return self._observe(episode.state), float(reward), terminated, truncated, info

    def render(self) -> Any:
        """Return `render_image` of the present state."""
        if self._episode is None:
            raise UsageError(f"{type(self).__name__} has not started; call reset before render")
        return np.asarray(self.render_image({name: each[0] for name, each in self._episode.state.items()}))

    @staticmethod
    def batch_manager(make: Callable[[], Any], count: int, options: EnvOptions) -> EnvManager:
        """Return the manager that steps `count` copies of the env that `make` gives, all in one batch."""
        return TorchEnvManager(make, count, options=options)

    def _observe(self, state: State) -> Any:
        space = self.observation_space
        return records.unpack(space, observation_rows(space, self.observation(state), 1)[0])


class _Episode:
    def __init__(self, state: State, generator: torch.Generator) -> None:
        self.state, self.generator, self.length = state, generator, 0
