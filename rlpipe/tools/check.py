"""The env checker: a few seconds of random actions, to find problems that would harm training."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rlpipe.config.remedies import FROZEN_REMEDY
from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.episode import Episode
from rlpipe.envs.factory import open_manager
from rlpipe.envs.faults import bounds_problems, changed_rows
from rlpipe.envs.guards import time_limit
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.statistics import statistics_problems
from rlpipe.envs.trial import check_info_keys, random_actions
from rlpipe.tools.overrides import with_env_overrides
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.global_rng import keeping_global_generators

__all__ = ["EnvCheck"]

_COMPARED_STEPS, _KEPT_BYTES = 200, 2**27
_PATIENCE = 60.0  # seconds beyond the time asked for, after which the env counts as hung


@dataclass
class EnvCheck:
    """The result of `rlpipe.check_env`. Print it for a report."""

    errors: list[str] = field(default_factory=list)
    """Problems that would stop a run."""
    warnings: list[str] = field(default_factory=list)
    """Problems that would hurt learning or reproducibility."""
    facts: list[str] = field(default_factory=list)
    """Lines that describe the env: its spaces, its speed and the random policy's return."""
    steps_per_second: float | None = None
    """The speed of one env, or of a simulator's batch. None if an error came before it was measured."""

    def __repr__(self) -> str:
        findings = [f"error: {each}" for each in self.errors] + [f"warning: {each}" for each in self.warnings]
        return "\n".join([*self.facts, *(findings or ["Nothing was found that would harm training."])])


@dataclass
class _Play:
    """A random rollout. `obs` has the first observation and each next one, up to `_KEPT_BYTES`."""

    obs: Any
    rewards: Any
    terminated: Any
    episodes: list[Episode]
    seconds: float
    last_obs: Any
    changes: Any
    """Whether the observation changed, in each step that did not end an episode, up to the first change."""


@keeping_global_generators()
def check_env(
    env: str | Callable[..., Any], *, seconds: float = 3.0, overrides: Mapping[str, Any] | None = None
) -> EnvCheck:
    """Check an env with random actions for about `seconds`, and report problems that would harm training.

    `env` is an id, or a callable that makes an env. `overrides` maps dotted keys under `env` to values.
    """
    if not (isinstance(seconds, int | float) and 0 < seconds < np.inf):
        raise UsageError(f"seconds is {seconds!r}, but it should be a positive number")
    section = with_env_overrides({"env_id": EnvSettings.parse({"env_id": env}, "env").env_id}, overrides or {})
    settings, report = EnvSettings.parse(section, "env"), EnvCheck()

    def new_env() -> closing[EnvManager]:
        return closing(open_manager(settings, 1))

    try:
        with time_limit("The env", 4 * seconds + _PATIENCE, "check it for more seconds"):
            _check(report, new_env, seconds)
    except (UsageError, RunError) as error:
        report.errors.append(str(error))
    return report


def _check(report: EnvCheck, new_env: Callable[[], closing[EnvManager]], seconds: float) -> None:
    with new_env() as envs:
        env = envs.description
        report.facts += [
            f"Observations: {env.observation_space}",
            f"Actions: {env.action_space}{', masked' if env.masked else ''}",
        ]
        report.warnings += statistics_problems(env)
        check_info_keys(envs)
        play = _play(envs, 0, seconds)
    steps, where = len(play.rewards) * envs.num_envs, "one env" if envs.num_envs == 1 else f"{envs.num_envs} envs"
    report.steps_per_second = steps / play.seconds
    report.facts.append(f"{report.steps_per_second:,.0f} steps/s in {where}, over {steps:,} random steps")
    if play.episodes:
        score, length = np.mean([(each.score, each.length) for each in play.episodes], 0)
        report.facts.append(f"{len(play.episodes):,} episodes, with a mean return of {score:.4g} in {length:.1f} steps")
    report.warnings += [*bounds_problems(env, play.obs.obs), *_signal(play), *_endings(play)]
    report.warnings += _repetition(new_env, min(len(play.rewards) // 4 + 1, max(_COMPARED_STEPS, _longest(play) * 2)))


def _longest(play: _Play) -> int:
    return max((episode.length for episode in play.episodes), default=0)


def _play(envs: EnvManager, seed: int, seconds: float = np.inf, steps: float = np.inf) -> _Play:
    rng, obs = np.random.default_rng(0), envs.reset([seed] * envs.num_envs)
    seen = [Batch(obs=envs.description.inputs(obs)["obs"])]
    room = _KEPT_BYTES // sum(leaf.nbytes for _, leaf in leaves(seen[0]))
    rewards, terminated, episodes = list[float](), list[int](), list[Episode]()
    changes: list[bool] = []
    began, spent = time.perf_counter(), 0.0
    while len(rewards) < steps and time.perf_counter() - began < seconds:
        actions = random_actions(envs, obs, rng)
        before = time.perf_counter()
        step = envs.step(actions)
        spent += time.perf_counter() - before
        if not (changes and changes[-1]):
            before_and_after = (envs.description.inputs(each)["obs"] for each in (obs, step.next_obs))
            going_on = ~(step.terminated | step.truncated) & (True if step.valid is None else step.valid)
            changes += sorted(changed_rows(*before_and_after)[going_on])
        obs = step.obs
        if len(seen) < max(room, 2):
            seen.append(Batch(obs=envs.description.inputs(step.next_obs)["obs"]))
        rewards.append(step.reward[np.abs(step.reward).argmax()])
        terminated.append(step.terminated[:: envs.description.streams].sum())
        episodes += step.episodes.values()
    return _Play(
        Batch.concatenate(seen), np.array(rewards), np.array(terminated), episodes, spent, obs, np.array(changes)
    )


def _signal(play: _Play) -> Iterator[str]:
    if all((values == values[0]).all() for _, values in leaves(play.obs)):
        yield "The observation never changed, so a policy cannot tell states apart; check what step() returns"
    elif len(play.changes) and not play.changes.any():
        yield f"The observation never changed after reset(), in {len(play.changes):,} steps. {FROZEN_REMEDY}"
    if not play.rewards.any():
        yield "Every reward was 0, so nothing is learned until exploration finds one; shape it, or use an easier task"


def _endings(play: _Play) -> Iterator[str]:
    lengths = {episode.length for episode in play.episodes}
    if not lengths:
        yield (
            f"No episode ended in {len(play.rewards):,} steps, so no return would be logged and evaluations would "
            "not end; return truncated=True, or set env.kwargs.max_episode_steps"
        )
    elif len(lengths) == 1 and min(lengths) > 1 and 5 <= len(play.episodes) == play.terminated.sum():
        yield (
            f"Every episode terminated after exactly {min(lengths)} steps. If that is a time limit which the "
            "observation does not show, return it as truncated, or the last states are valued wrongly"
        )


def _repetition(new_env: Callable[[], closing[EnvManager]], steps: int) -> Iterator[str]:
    play = partial(_play, seed=1, steps=steps)
    with new_env() as first, new_env() as second, new_env() as resumed:
        one, other = play(first), play(second)
        pairs = zip(leaves(one.obs), leaves(other.obs), strict=True)
        if not (all(np.array_equal(a, b) for (_, a), (_, b) in pairs) and np.array_equal(one.rewards, other.rewards)):
            yield (
                "The env ignores its seed: the same seed and actions gave other results, so runs neither reproduce nor "
                "resume exactly. Call super().reset(seed=seed), and draw only from self.np_random"
            )
        elif problem := resumed.replay(first.state_dict(), one.last_obs):
            advice = "; have reset() set all of its state" if "does not repeat" in problem else ""
            yield f"A resume would start new episodes, and so not be exact: {problem}{advice}"
