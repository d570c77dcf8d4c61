"""Stepping a batch of a `TorchEnv`'s episodes. Its steps are captured, so they change only tensors, in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import Batch, tree_map
from rlpipe.envs.managers.formats import DeviceFormat
from rlpipe.envs.spaces import records
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Space
from rlpipe.envs.spaces.stacking import map_stacked
from rlpipe.envs.torch_env.functions import Functions, State, action_tensors, is_real


class Stepper:
    """`count` episodes of `env` on `device`. Each begins anew in the step that ends it."""

    def __init__(
        self, env: Functions, description: EnvDescription, count: int, info_keys: Sequence[str], device: torch.device
    ) -> None:
        self.env, self._description, self._count, self._info_keys = env, description, count, tuple(info_keys)
        self.generators = torch.Generator(device), torch.Generator(device)
        """Those of `initial` and of `transition`. Apart, each one's numbers can more often be drawn all at once."""
        self.score = torch.zeros(count, dtype=torch.float64, device=device)
        self.length = torch.zeros(count, dtype=torch.int64, device=device)
        self.state: State = {key: _own_copy(each) for key, each in self._first().items()}
        self._format = DeviceFormat(description, count, self.length)
        self.carried = Batch(obs=self._first_stacks(self._encode(self.observe())[0])).map(_own_copy)
        """What a rollout carries from step to step: the encoded `obs` to act on, and any recurrent state."""
        example = description.actions.sample(count, np.random.default_rng(0))
        self._decode(torch.as_tensor(example, device=device))  # like encoding, its first call uploads constants

    def reset(self, seeds: Sequence[int]) -> None:
        for generator, seed in zip(self.generators, np.random.SeedSequence(seeds).generate_state(2), strict=True):
            generator.manual_seed(int(seed))
        for key, value in self._first().items():
            self.state[key].copy_(value)
        self.score.zero_()
        self.length.zero_()

    @torch.no_grad()
    def observe(self) -> Any:
        """The env's own observations to act on now."""
        return self.env.observation(self.state)

    @torch.no_grad()
    def advance(self, action: Any) -> dict[str, Any]:
        """Step with the env's own actions, and return the outcome, with its own `next_obs` and `obs`."""
        env, state = self.env, {key: each.clone() for key, each in self.state.items()}
        after = env.transition(state, action, self.generators[1])
        reward, terminated = env.reward(state, action, after).float(), env.terminal(after)
        score, length = self.score + reward, self.length + 1
        limit = env.max_episode_steps
        truncated = torch.zeros_like(terminated) if limit is None else length >= limit
        info = env.transition_info(state, action, after) if self._info_keys else {}

        over, first = terminated | truncated, self._first()
        present = {key: _where(over, first[key], after[key]) for key in state}
        for key, value in present.items():
            self.state[key].copy_(value)
        self.score.copy_(score.masked_fill(over, 0))
        self.length.copy_(length.masked_fill(over, 0))
        return {
            "next_obs": env.observation(after),
            "obs": env.observation(present),
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "score": score,
            "length": length,
            "info": {key: info[key].float() for key in self._info_keys},
        }

    def inputs(self) -> dict[str, Any]:
        """A copy of what is `carried`, as the fields that a policy acts on."""
        carried = dict(self.carried.map(Tensor.clone).items())
        return self._description.inputs(carried.pop("obs")) | carried

    def step(self, action: Tensor) -> dict[str, Any]:
        """Like `advance`, with a network's actions and encoded observations. `faulty` flags those that are invalid."""
        outcome = self.advance(self._decode(action))
        obs, faulty = self._encode(outcome.pop("obs"))
        next_obs, final_is_faulty = self._encode(outcome.pop("next_obs"), outcome["terminated"])
        if self._description.frame_stack > 1:
            over = outcome["terminated"] | outcome["truncated"]
            next_obs = map_stacked(
                lambda new, old: torch.cat([old[:, new.shape[1] :], new], 1), next_obs, self.carried.obs
            )
            obs = tree_map(lambda a, b: _where(over, a, b), self._first_stacks(obs), next_obs)
        tree_map(Tensor.copy_, self.carried.obs, obs)
        ahead = {"next_" + name: value for name, value in self._description.inputs(next_obs).items()}
        return ahead | outcome | {"faulty": ~outcome["reward"].isfinite() | faulty | final_is_faulty}

    @torch.no_grad()
    def _first(self) -> State:
        return self.env.initial(self._count, self.generators[0])

    def _first_stacks(self, obs: Any) -> Any:
        return map_stacked(lambda part: torch.cat([part] * self._description.frame_stack, 1), obs)

    def _decode(self, action: Tensor) -> Any:
        values = self._description.actions.values(action, self._format.constant)
        return action_tensors(self._description.action_space, values)

    def _encode(self, obs: Any, terminated: Tensor | None = None) -> tuple[Any, Any]:
        return self._format.encode(_fields(self._description.observation_space, obs), terminated)


def _fields(space: Space, obs: Any) -> Any:
    """Observations, nested like the space's records."""
    if records.is_composite(space):
        return Batch({field: _fields(part, obs[key]) for field, key, part in records.parts(space)})
    if is_real(space):
        return obs.float()
    return obs.to(torch.uint8) if space.dtype == np.uint8 else obs.long()


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _where(flags: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    return torch.where(flags.view(-1, *[1] * (chosen.ndim - 1)), chosen, others)
