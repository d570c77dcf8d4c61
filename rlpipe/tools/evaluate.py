"""Scoring a run's weights on fresh episodes."""

import os
from contextlib import closing
from typing import Any

import numpy as np

from rlpipe.config.loading import load_config
from rlpipe.config.stored import keep_stored_defaults
from rlpipe.envs.factory import make_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.player import Episode
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.statistics import warn_of_running_statistics
from rlpipe.policy.episodes import play
from rlpipe.run.folder import Run
from rlpipe.tools.trained import TrainedPolicy, load_policy
from rlpipe.utils.errors import UsageError
from rlpipe.utils.seeding import seed_global_generators, seed_sequence


def evaluate_run(
    path: str | os.PathLike[str],
    episodes: int = 10,
    checkpoint: str | None = None,
    env_id: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Score a run's weights on fresh episodes of its env, or of `env_id`."""
    trained, env_cfg = policy_and_env(path, checkpoint, env_id)
    settings = EnvSettings.parse(env_cfg, "env")
    with closing(make_manager(env_cfg, min(episodes, settings.evaluator_env_num))) as envs:
        played = play_trained(trained, envs, settings, episodes, seed)
    returns = [episode.score for episode in played]
    return {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "returns": returns,
        "lengths": [episode.length for episode in played],
    }


def play_trained(
    trained: TrainedPolicy, envs: EnvManager, settings: EnvSettings, episodes: int, seed: int
) -> list[Episode]:
    """Play greedy episodes, with the envs seeded and their images read as in the policy's run."""
    seed_global_generators(seed)
    envs.seed_bits = settings.seed_bits
    envs.description.set_channel_axis(trained.env.channel_axis)
    _check_same_spaces(trained.env, envs.description)
    warn_of_running_statistics(envs.description)
    seeds = seed_sequence(seed, "final evaluation")
    return play(trained.policy.eval_mode, envs, episodes, seeds, settings.max_evaluator_steps)


def policy_and_env(
    path: str | os.PathLike[str], checkpoint: str | None, env_id: str | None
) -> tuple[TrainedPolicy, dict[str, Any]]:
    """A run's policy, and the `env` section with which to make its env, or `env_id`."""
    run = Run.open(path)
    trained = load_policy(run, checkpoint=checkpoint)
    config = load_config(run.config_path) if run.config_path.is_file() else {}
    keep_stored_defaults(config, run.path)
    env_cfg = dict(config.get("env", {}))
    if env_id not in (None, trained.env.env_id, env_cfg.get("env_id")):
        env_cfg.pop("kwargs", None)
    env_cfg["env_id"] = env_id or env_cfg.get("env_id") or trained.env.env_id
    if env_cfg["env_id"] is None:
        raise UsageError(f"{run.path} was trained on an env that has no Gymnasium id; name one with --env")
    return trained, env_cfg


def _check_same_spaces(trained: EnvDescription, given: EnvDescription) -> None:
    if trained.observations.shape != given.observations.shape or trained.action_space != given.action_space:
        raise UsageError(
            f"The policy takes {trained.observation_space} and acts in {trained.action_space}, but {given.name} has "
            f"{given.observation_space} and {given.action_space}; choose an env with the same spaces"
        )
