"""Random play before a run, to refuse an `info` key that the env never gives."""

import logging
from typing import Any

import numpy as np

from rlpipe.data.batch import to_arrays
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.step import EnvsRestarted
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import UsageError
from rlpipe.utils.pacing import Reminder

log = logging.getLogger(__name__)

_EPISODES, _STEPS = 20, 2000


def random_actions(envs: EnvManager, obs: Any, rng: np.random.Generator) -> Array:
    """A legal action for each env."""
    mask = envs.description.inputs(obs).get("action_mask")
    return envs.description.actions.sample(envs.num_streams, rng, to_arrays(mask))


def check_info_keys(envs: EnvManager) -> None:
    """Play until each of the manager's `info_keys` has appeared. The envs must be reset afterwards."""
    if not (absent := set(envs.options.info_keys)):
        return
    rng, reminder, episodes = np.random.default_rng(0), Reminder(), 0
    obs = envs.reset(range(envs.num_envs))
    seen = _keys_of_info(envs)
    for _ in range(_STEPS):
        try:
            step = envs.step(random_actions(envs, obs, rng))
        except EnvsRestarted as restart:
            obs = restart.obs
            continue
        obs = step.obs
        episodes += len(step.episodes)
        seen |= _keys_of_info(envs)
        absent = {key for key in absent - seen if np.isnan(step.info[key]).all()}
        if not absent:
            return
        if episodes >= _EPISODES:
            break
        if reminder.due():
            log.info("Playing at random until the env's info has %s", ", ".join(sorted(absent)))
    found = f"env.info_keys names {min(absent)!r}, but no info of {envs.description.name} had that"
    if not episodes:
        log.warning("%s in %d random steps, in which no episode ended", found, _STEPS)
        return
    others = f"; it has {sorted(seen)}" if seen else ""
    raise UsageError(
        f"{found} in {episodes} episodes of random play{others}. "
        "Check the name. If the key is only rare, have reset() give it too, with any value"
    )


def _keys_of_info(envs: EnvManager) -> set[str]:
    return {key for keys in envs.ask_runners("keys_of_info") or () for key in keys}
