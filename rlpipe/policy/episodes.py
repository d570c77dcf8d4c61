"""Evaluation: playing whole episodes to score a policy."""

import logging

import numpy as np

from rlpipe.data.batch import Batch
from rlpipe.envs.episode import Episode, EpisodeWithInfo
from rlpipe.envs.managers.base import EnvManager, EnvsRestarted
from rlpipe.policy.actor import Actor
from rlpipe.utils.distributed import pulse

log = logging.getLogger(__name__)


def play(actor: Actor, envs: EnvManager, count: int, seeds: np.random.SeedSequence, max_steps: int) -> list[Episode]:
    """Play `count` episodes. Each env has a fixed share: taking the first to finish would favour short ones."""
    owed = np.bincount(np.arange(count) % envs.num_envs, minlength=envs.num_envs)
    episodes, envs.may_mark_rows, envs.may_give_tensors = [], True, False
    playing = np.zeros(envs.num_envs, bool)
    while owed.any():
        if not playing.any():  # at the start, or when every env with episodes left was cut at `max_steps`
            obs, seeds = envs.reset(envs.seeds(seeds)), seeds.spawn(1)[0]
            scores, lengths, playing = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int), owed > 0
            memory = actor.first_memory(envs.num_streams)
        pulse.beats += 1
        chosen = actor(Batch(envs.description.inputs(obs) | memory))
        try:
            step = envs.step(chosen["action"])
        except EnvsRestarted as restart:  # their episodes are played again
            obs, scores[restart.indices], lengths[restart.indices] = restart.obs, 0, 0
            for state in memory.values():
                state[envs.streams_of(restart.indices)] = 0
            continue
        obs, memory = step.obs, actor.next_memory(chosen, step.terminated, step.truncated)
        scores += step.reward if envs.team_reward is None else envs.team_reward
        lengths += 1 if envs.valid is None else envs.valid.reshape(envs.num_envs, -1).any(1)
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
            episodes.append(EpisodeWithInfo.of(float(scores[index]), max_steps, envs.info_so_far(index)))
            owed[index] -= 1
            playing[index] = False
    return episodes
