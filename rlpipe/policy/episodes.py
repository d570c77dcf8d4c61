"""Evaluation: playing whole episodes to score a policy."""

import logging
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, to_arrays
from rlpipe.envs.episode import Episode
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.step import EnvsRestarted, Step
from rlpipe.policy.actor import Actor
from rlpipe.policy.functions import RawPolicy
from rlpipe.policy.rollouts import PureEnvs, roll_out
from rlpipe.utils.distributed import report_progress
from rlpipe.utils.errors import UsageError
from rlpipe.utils.pacing import Reminder

log = logging.getLogger(__name__)

_SILENT_SECONDS = 15.0
_STEPS_AT_ONCE = 32  # in envs that offer whole rollouts


def play_episodes(
    actor: Actor | RawPolicy,
    envs: EnvManager,
    count: int,
    seed: int | np.random.SeedSequence = 0,
    max_steps: int = 100_000,
) -> list[Episode]:
    """Play `count` episodes with an actor, such as `policy.eval_mode`, and return them. The envs are reset first.

    Each env plays a fixed share, since taking the first to finish would favour short ones. An episode that reaches
    `max_steps` is cut there, with a warning.
    """
    if not isinstance(actor, Actor | RawPolicy) or not isinstance(envs, EnvManager):
        raise UsageError(f"play_episodes takes policy.eval_mode and an env manager, not {actor!r:.60} and {envs!r:.60}")
    seeds = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    owed = np.bincount(np.arange(count) % envs.num_envs, minlength=envs.num_envs)
    episodes: list[Episode] = []
    playing = np.zeros(envs.num_envs, bool)
    reminder, cut = Reminder(_SILENT_SECONDS), 0
    pure_envs = envs if isinstance(envs, PureEnvs) else None
    if pure_envs and isinstance(actor, Actor):
        pure_envs.use_device(actor.policy.compute_backend.device)
    while owed.any():
        if not playing.any():  # at the start, or when every env with episodes left was cut at `max_steps`
            obs = envs.reset(envs.seeds(seeds))
            seeds = seeds.spawn(1)[0]
            lengths, playing = np.zeros(envs.num_envs, int), owed > 0
            memory = actor.first_memory(envs.num_streams) if isinstance(actor, Actor) else {}
        report_progress()
        if reminder.due():
            log.info(
                "Evaluating for %.0f s: %d of %d episodes have ended. The longest under way has %d steps, and is cut "
                "at %d (env.max_evaluator_steps)",
                reminder.waited,
                len(episodes),
                count,
                lengths[playing].max(),
                max_steps,
            )
        try:
            if pure_envs and isinstance(actor, Actor):
                steps = min(_STEPS_AT_ONCE, max_steps - int(lengths[playing].max()))
                rollout, obs, memory, ended = roll_out(actor, pure_envs, steps, obs, memory)
                lengths = _lengths_after(lengths, to_arrays(rollout.terminated | rollout.truncated))
            else:
                step, memory = _step(actor, envs, obs, memory)
                obs, ended = step.obs, list(step.episodes.items())
                lengths += 1 if step.valid is None else step.valid.reshape(envs.num_envs, -1).any(1)
                lengths[list(step.episodes)] = 0
        except EnvsRestarted as restart:  # their episodes are played again
            obs = restart.obs
            lengths[restart.indices] = 0
            for state in memory.values():
                state[envs.streams_of(restart.indices)] = 0
            continue
        for index, episode in ended:
            if playing[index]:
                episodes.append(episode)
                owed[index] -= 1
                playing[index] = owed[index] > 0
        for index in np.flatnonzero((lengths >= max_steps) & playing).tolist():
            if not (episode := envs.episode_so_far(index)).length:  # its worker was restarted, so it is played again
                continue
            cut += 1
            episodes.append(episode)
            owed[index] -= 1
            playing[index] = False
    if cut:
        log.warning(
            "%d of %d evaluation episodes were cut after %d steps; give the env a time limit, "
            "or raise env.max_evaluator_steps",
            cut,
            count,
            max_steps,
        )
    return episodes


def _step(actor: Actor | RawPolicy, envs: EnvManager, obs: Any, memory: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
    if isinstance(actor, RawPolicy):
        return envs.step_raw(actor.actions(envs.description, envs.raw_obs)), memory
    chosen = actor(Batch(envs.description.inputs(obs) | memory))
    step = envs.step(chosen["action"])
    return step, actor.next_memory(chosen, step)


def _lengths_after(lengths: Any, ended: Any) -> Any:
    """The steps of each env's episode under way, after a rollout whose ends are flagged as `[steps, envs]`."""
    return np.where(ended.any(0), ended[::-1].argmax(0), lengths + len(ended))
