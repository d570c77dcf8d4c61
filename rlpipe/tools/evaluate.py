"""Scoring a policy."""

import logging
import os
from contextlib import closing
from typing import Any

import numpy as np

from rlpipe.config.loading import load_config
from rlpipe.data.batch import Batch
from rlpipe.envs.factory import make_manager
from rlpipe.envs.managers.base import EnvManager, EnvsRestarted
from rlpipe.envs.managers.player import Episode
from rlpipe.envs.settings import EnvSettings
from rlpipe.policy.actor import Actor
from rlpipe.run.folder import Run
from rlpipe.tools.trained import TrainedPolicy, load_policy
from rlpipe.utils.distributed import pulse
from rlpipe.utils.errors import UsageError
from rlpipe.utils.seeding import integer_seeds, seed_sequence

log = logging.getLogger(__name__)


def play(actor: Actor, envs: EnvManager, count: int, seeds: np.random.SeedSequence, max_steps: int) -> list[Episode]:
    """Play `count` episodes. Each env has a fixed share: taking the first to finish would favour short ones."""
    owed = np.bincount(np.arange(count) % envs.num_envs, minlength=envs.num_envs)
    episodes = []
    playing = np.zeros(envs.num_envs, bool)
    while owed.any():
        if not playing.any():  # at the start, and when only envs whose episode was cut still owe any
            obs, seeds = envs.reset(integer_seeds(seeds, envs.num_envs)), seeds.spawn(1)[0]
            scores, lengths, playing = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int), owed > 0
            memory = actor.first_memory(envs.num_envs)
        pulse.beats += 1
        chosen = actor(Batch(envs.description.inputs(obs) | memory))
        try:
            step = envs.step(chosen["action"])
        except EnvsRestarted as restart:  # their episodes are played again
            obs, scores[restart.indices], lengths[restart.indices] = restart.obs, 0, 0
            for state in memory.values():
                state[restart.indices] = 0
            continue
        obs, memory = step.obs, actor.next_memory(chosen, step.terminated, step.truncated)
        scores += step.reward
        lengths += 1
        for index, episode in step.episodes.items():
            scores[index] = lengths[index] = 0
            if playing[index]:
                episodes.append(episode)
                owed[index] -= 1
                playing[index] = owed[index] > 0
        for index in np.flatnonzero((lengths >= max_steps) & playing).tolist():
            log.warning(
                "An evaluation episode was cut after %d steps; give the env a time limit, "
                "or raise env.max_evaluator_steps",
                max_steps,
            )
            episodes.append(Episode(float(scores[index]), max_steps))
            owed[index] -= 1
            playing[index] = False
    return episodes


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
        _check_same_spaces(trained.env, envs)
        seeds = seed_sequence(seed, "final evaluation")
        played = play(trained.policy.eval_mode, envs, episodes, seeds, settings.max_evaluator_steps)
    returns = [episode.score for episode in played]
    return {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "returns": returns,
        "lengths": [episode.length for episode in played],
    }


def policy_and_env(
    path: str | os.PathLike[str], checkpoint: str | None, env_id: str | None
) -> tuple[TrainedPolicy, dict[str, Any]]:
    """A run's policy, and the `env` section with which to make its env, or `env_id`."""
    run = Run.open(path)
    trained = load_policy(run, checkpoint=checkpoint)
    env_cfg = dict(load_config(run.config_path).get("env", {})) if run.config_path.is_file() else {}
    if env_id not in (None, trained.env.env_id, env_cfg.get("env_id")):
        env_cfg.pop("kwargs", None)
    env_cfg["env_id"] = env_id or env_cfg.get("env_id") or trained.env.env_id
    if env_cfg["env_id"] is None:
        raise UsageError(f"{run.path} was trained on an env that has no Gymnasium id; name one with --env")
    return trained, env_cfg


def _check_same_spaces(trained: Any, envs: EnvManager) -> None:
    given = envs.description
    if trained.observations.shape != given.observations.shape or trained.action_space != given.action_space:
        raise UsageError(
            f"The policy takes {trained.observation_space} and acts in {trained.action_space}, but {given.name} has "
            f"{given.observation_space} and {given.action_space}; choose an env with the same spaces"
        )
