"""Play and record seeded episodes, so that different players can be compared from the same starts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.step import Step
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.trial import random_actions
from rlpipe.policy.actor import Actor
from rlpipe.policy.functions import FunctionPolicy
from rlpipe.utils.seeding import seed_global_generators

MOST_COLUMNS = 256
"""The width up to which observations are recorded whole."""
MOST_ENVS = 64
"""The envs of a large simulator that are recorded."""

Player = Callable[[EnvManager, Any, np.random.Generator], Iterator[tuple[Array, Step]]]
"""Given envs that have been reset and their observations, it steps them for ever, and yields each action and step."""


@dataclass
class Trace:
    """One episode. With several agents, a row has all their observations or actions, and their total reward."""

    obs: Array
    """The flattened observations, `[steps + 1, columns]`. A large one, such as an image, is reduced to 256 sums."""
    action: Array
    """The actions in the network's form, `[steps, columns]`: the index of each choice, then numbers from -1 to 1."""
    reward: Array
    """The rewards, `[steps]`."""
    score: float
    """The undiscounted return."""
    has_ended: bool
    """False if it was cut because it went on for too long."""
    has_rivals: bool
    """Whether one agent gained in a step in which another lost."""

    def __len__(self) -> int:
        return len(self.reward)

    def repeats(self, other: "Trace") -> bool:
        return np.array_equal(self.obs, other.obs) and np.array_equal(self.reward, other.reward)


def play_round(envs: EnvManager, player: Player, seeds: np.random.SeedSequence, max_steps: int) -> list[Trace]:
    """Reset the envs, and record the first episode of each."""
    size = min(envs.num_envs, MOST_ENVS)
    env_seeds = envs.seeds(seeds)
    seed_global_generators(env_seeds[0])  # for an env that draws from them
    obs = envs.reset(env_seeds)
    seen, actions, rewards = [_flattened(envs, obs)], [], []
    ends: dict[int, tuple[int, float, bool]] = {}
    for length, (action, step) in enumerate(player(envs, obs, np.random.default_rng(env_seeds)), 1):
        seen.append(_flattened(envs, step.next_obs))
        actions.append(action.reshape(envs.num_envs, -1)[:size].copy())
        rewards.append(step.reward.reshape(envs.num_envs, -1)[:size])
        for index, episode in step.episodes.items():
            if index < size:
                ends.setdefault(index, (length, episode.score, True))
        if len(ends) == size or length == max_steps:
            break
    by_agent = np.stack(rewards, 1)
    columns = np.stack(seen, 1), np.stack(actions, 1), by_agent.sum(2, np.float64)
    opposed = (by_agent.max(2) > 0) & (by_agent.min(2) < 0)
    traces = []
    for index, (own_obs, own_actions, own_rewards) in enumerate(zip(*columns, strict=True)):
        length, score, has_ended = ends.get(index) or (max_steps, envs.episode_so_far(index).score, False)
        steps = own_obs[: length + 1], own_actions[:length], own_rewards[:length]
        traces.append(Trace(*steps, score, has_ended, bool(opposed[index, :length].any())))
    return traces


def width_of(envs: EnvManager) -> int:
    """The numbers in one env's encoded observation."""
    return sum(leaf.size for _, leaf in leaves(Batch(obs=envs.description.observations.zeros(1))))


def greedy(actor: Actor) -> Player:
    def play(envs: EnvManager, obs: Any, rng: np.random.Generator) -> Iterator[tuple[Array, Step]]:
        memory = actor.first_memory(envs.num_streams)
        while True:
            chosen = actor(Batch(envs.description.inputs(obs) | memory))
            step = envs.step(chosen["action"])
            yield chosen["action"], step
            obs, memory = step.obs, actor.next_memory(chosen, step)

    return play


def following(function: FunctionPolicy) -> Player:
    """Its actions are in the env's own form, and are not recorded."""

    def play(envs: EnvManager, obs: Any, rng: np.random.Generator) -> Iterator[tuple[Array, Step]]:
        while True:
            yield np.zeros(envs.num_envs), envs.step_raw(function.actions(envs.description, envs.raw_obs))

    return play


def constant(action: Array, changed_at: Sequence[int] = ()) -> Player:
    """`action` is a row of `Trace.action`. `changed_at` has a step for each env, at which it takes another action."""

    def play(envs: EnvManager, obs: Any, rng: np.random.Generator) -> Iterator[tuple[Array, Step]]:
        like = random_actions(envs, obs, rng)
        usual = np.tile(action, envs.num_envs).reshape(like.shape).astype(like.dtype)
        for now in count():
            actions = _changed(usual, np.flatnonzero(np.equal(changed_at, now)), envs, obs, rng)
            yield actions, envs.step(actions.copy())

    return play


def at_random(envs: EnvManager, obs: Any, rng: np.random.Generator) -> Iterator[tuple[Array, Step]]:
    return with_one_change([])(envs, obs, rng)


def at_random_anew(envs: EnvManager, obs: Any, rng: np.random.Generator) -> Iterator[tuple[Array, Step]]:
    """Random actions that are independent of those of `at_random`."""
    return at_random(envs, obs, rng.spawn(1)[0])


def with_one_change(steps: Sequence[int]) -> Player:
    """The actions of `at_random`, except for another one at the given step of each env."""

    def play(envs: EnvManager, obs: Any, rng: np.random.Generator) -> Iterator[tuple[Array, Step]]:
        other_rng = rng.spawn(1)[0]
        for now in count():
            usual = random_actions(envs, obs, rng)
            actions = _changed(usual, np.flatnonzero(np.equal(steps, now)), envs, obs, other_rng)
            step = envs.step(actions.copy())
            yield actions, step
            obs = step.obs

    return play


def _changed(actions: Array, indices: Array, envs: EnvManager, obs: Any, rng: np.random.Generator) -> Array:
    """A copy of `actions` with a different, random action for each env in `indices`, if ten draws find one."""
    actions = actions.copy()
    for index in indices.tolist():
        rows = envs.streams_of([index])
        for _ in range(10):
            other = random_actions(envs, obs, rng)[rows]
            if (other != actions[rows]).any():
                actions[rows] = other
                break
    return actions


def _flattened(envs: EnvManager, encoded: Any) -> Array:
    parts = leaves(Batch(obs=envs.description.inputs(encoded)["obs"]))
    rows = np.concatenate([leaf.reshape(envs.num_envs, -1)[:MOST_ENVS] for _, leaf in parts], axis=1, dtype=np.float64)
    if (width := rows.shape[1]) <= MOST_COLUMNS:
        return rows
    sums: Array = np.add.reduceat(rows * _weights(width), np.arange(MOST_COLUMNS) * width // MOST_COLUMNS, axis=1)
    return sums


@cache
def _weights(width: int) -> Array:
    """Unequal weights, so that a sum changes when something moves among its pixels."""
    return np.random.default_rng(0).uniform(1, 2, width)
