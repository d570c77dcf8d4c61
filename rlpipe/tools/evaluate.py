"""Evaluate a run's policy on new episodes."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from rlpipe.config.opponents import read_opponents
from rlpipe.config.schema import as_opponent
from rlpipe.config.stored import read_config
from rlpipe.config.trust import is_own, refuse_code
from rlpipe.envs.episode import Episode, info_values
from rlpipe.envs.factory import open_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.sides import Sides, is_competitive
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.statistics import warn_of_running_statistics
from rlpipe.envs.trial import check_info_keys
from rlpipe.framework.session.display import log_to_stderr
from rlpipe.policy.episodes import play_episodes
from rlpipe.policy.functions import FunctionPolicy, PolicyFunction
from rlpipe.policy.matches import play_matches
from rlpipe.policy.players import FunctionPlayer, PolicyPlayer
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.tools.overrides import with_env_overrides
from rlpipe.tools.trained import TrainedPolicy, load_policy
from rlpipe.tools.video import Video, filmed_env
from rlpipe.utils.dotted import lookup
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import keeping_global_generators
from rlpipe.utils.imports import search_folders
from rlpipe.utils.numbers import readable
from rlpipe.utils.seeding import seed_global_generators, seed_sequence

__all__ = ["EvaluationResult"]

log = logging.getLogger(__name__)


@dataclass
class EvaluationResult:
    """The result of `rlpipe.evaluate`."""

    returns: list[float]
    """The undiscounted return of each episode."""
    lengths: list[int]
    """The length of each episode, in env steps."""
    infos: dict[str, list[float]]
    """For each of `env.info_keys`, `is_success` and a game's `wins`, `draws` and `losses`, its value by episode."""

    @property
    def mean_return(self) -> float:
        """The mean of the episode returns."""
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        """The standard deviation of the episode returns."""
        return float(np.std(self.returns))

    @property
    def info(self) -> dict[str, float]:
        """The mean over episodes of each key of `infos`, such as the success rate."""
        return {key: float(np.mean(values)) for key, values in self.infos.items()}

    def __repr__(self) -> str:
        deviation, least, most = map(readable, (self.std_return, min(self.returns), max(self.returns)))
        spread = f"standard deviation {deviation}, min {least}, max {most}"
        means = "".join(f"\n{key} {mean:.4g}" for key, mean in self.info.items())
        return f"Mean return {readable(self.mean_return)} over {len(self.returns)} episodes ({spread}){means}"


@keeping_global_generators()
def evaluate(
    run: str | os.PathLike[str] | Run | PolicyFunction,
    *,
    env: str | Callable[..., Any] | None = None,
    episodes: int = 10,
    checkpoint: str | None = None,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
    video: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | Run | PolicyFunction | None = None,
    sample: bool = False,
    trust: bool = False,
) -> EvaluationResult:
    """Evaluate a run's greedy policy, from `checkpoint` or by default from `best`, else `last`.

    In place of a run, give a function from an observation to an action, or its `module:function`, with `env`.

    `env` is an id, or a callable that makes an env; left out, it is the one on which the run was evaluated.
    `overrides` maps dotted keys under `env` to values. `video` is an .mp4 or .gif file for the first episode.
    With `trust`, a run that is not your own may name any code.

    A game is played `against` an opponent, with the sides taken in turn: `random`, which is the default, another run,
    a function, or `self` for the policy in every seat. With `sample`, both runs sample their moves.
    """
    check_counts(episodes, seed)
    film = None if video is None else Video(video)
    with log_to_stderr():
        trained, settings = open_policy(run, env, overrides or {}, trust, checkpoint=checkpoint, model=model)
        with closing(open_manager(settings, min(episodes, settings.evaluator_env_num))) as envs:
            play = _way_to_play(trained, envs.description, against or _usual_opponent(run, envs), sample, trust)
            played = _play(trained, play, envs, settings, episodes, seed)
        if film:
            with filmed_env(settings, film) as envs:
                (episode,) = _play(trained, play, envs, settings, 1, seed)
            log.info(
                "%s shows an episode of %d steps with return %s", film.path, episode.length, readable(episode.score)
            )
    return EvaluationResult([each.score for each in played], [each.length for each in played], info_values(played))


def open_policy(
    source: Any, env: object, overrides: Mapping[str, Any], trust: bool, seed: int | None = None, **of_run: Any
) -> tuple[TrainedPolicy | FunctionPolicy, EnvSettings]:
    """Load a run or a function, and find the env to play it in. `of_run` has options that only a run takes."""
    if not _is_function(source):
        run = Run.open(source.path if isinstance(source, Run) else source)
        trained = load_policy(run, seed=seed, trust=trust, **of_run)
        return trained, env_settings(run, trained, env, overrides, trust)
    function = FunctionPolicy(source)
    if env is None:
        raise UsageError(f"{function.name} is a function, so it has no env of its own; name one with --env, or env=")
    if given := [name for name, value in of_run.items() if value is not None]:
        raise UsageError(f"{function.name} is a function, so it has no {given[0]}; leave that out")
    section = {"env_id": EnvSettings.parse({"env_id": env}, "env").env_id}
    return function, EnvSettings.parse(with_env_overrides(section, overrides), "env")


def _is_function(source: Any) -> bool:
    is_name = isinstance(source, str) and re.fullmatch(r"[\w.]+:[\w.]+", source) and not Path(source).exists()
    return bool(is_name) or callable(source)


def check_counts(episodes: int, seed: int) -> None:
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise UsageError(f"{name} is {value!r}, but it should be a whole number of at least {least}")


def _usual_opponent(source: Any, envs: EnvManager) -> str | None:
    if _is_function(source):
        return "self" if envs.description.turn_based and is_competitive(envs, is_likely=True) is False else None
    competitive = lookup(read_config(Run.open(source.path if isinstance(source, Run) else source)), "games.competitive")
    return {True: "random", False: "self"}.get(competitive)


def _way_to_play(
    trained: TrainedPolicy | FunctionPolicy, env: EnvDescription, against: Any, sample: bool, trust: bool
) -> Callable[..., list[Episode]]:
    """`play_episodes` or `play_matches`, with its players."""
    if isinstance(trained, TrainedPolicy):
        trained.env.adapt(env, "The policy")
    if not (env.turn_based or against not in (None, "self") or (sample and env.multi_agent)):
        if sample:
            raise UsageError(f"sample is for games, but {env.name} has one agent; leave it out")
        return partial(play_episodes, trained.policy.eval_mode if isinstance(trained, TrainedPolicy) else trained)
    opponents = read_opponents([as_opponent(against or "random")], Sides(env).env, sample, trust)
    if isinstance(trained, TrainedPolicy):
        return partial(play_matches, PolicyPlayer(trained.policy, "policy", sample), opponents)
    return partial(play_matches, FunctionPlayer(trained), opponents)


def _play(
    trained: TrainedPolicy | FunctionPolicy,
    play: Callable[..., list[Episode]],
    envs: EnvManager,
    settings: EnvSettings,
    episodes: int,
    seed: int,
) -> list[Episode]:
    """Play greedy episodes, with the envs seeded and their images read as in the policy's run."""
    if isinstance(trained, TrainedPolicy):
        trained.env.adapt(envs.description, "The policy")
    warn_of_running_statistics(envs.description)
    check_info_keys(envs)
    seed_global_generators(seed)
    seeds = seed_sequence(seed, "final evaluation")
    return play(envs, episodes, seeds, settings.max_evaluator_steps)


def env_settings(
    run: Run, trained: TrainedPolicy | None, env: object, overrides: Mapping[str, Any], trust: bool
) -> EnvSettings:
    """The env in which to play a run's policy: `env`, or else the one on which the run was evaluated."""
    config = read_config(run)
    if is_trusted := trust or is_own(run, config):
        with suppress(UsageError):
            search_folders((Origin.read(run).code or {}).get("folders", {}))
    section = dict(config.get("env", {}))
    trained_in = trained.env.env_id if trained else None
    section["env_id"] = section.get("env_id") or trained_in
    env_id = EnvSettings.parse({"env_id": env}, "env").env_id
    if env_id is not None and _is_same_env(env_id, [trained_in, section["env_id"]]):
        section["env_id"] = env_id
    elif env_id is not None:
        if section.get("kwargs"):
            log.info("The run's env.kwargs, %s, are not passed to %s", section["kwargs"], env_id)
        section |= {"env_id": env_id, "kwargs": {}}
    elif section.get("eval_env_id") is not None:
        section |= {"env_id": section["eval_env_id"], "kwargs": {}}
    section["eval_env_id"] = None
    if section["env_id"] is None:
        raise UsageError(
            f"{run.path} was trained on a dataset, or on an env that has no Gymnasium id; name one with --env, or env="
        )
    given = [*overrides] if env is None else [*overrides, "env.env_id"]
    if not is_trusted:
        refuse_code({"env": section}, run.path, given)
    elif not trust and not any(lookup(config, f"env.{key}") for key in ("env_id", "eval_env_id")):
        refuse_code({"env": {"env_id": section["env_id"]}}, run.path, given)  # it comes from the weights
    return EnvSettings.parse(with_env_overrides(section, overrides), "env")


def _is_same_env(env_id: str, names: list[str | None]) -> bool:
    """Whether the id is among `names`, or is a class that has moved from a script to a module. Lambdas never match."""
    return not env_id.startswith("<") and bool({env_id, f"__main__:{env_id.rpartition(':')[2]}"} & set(names))
