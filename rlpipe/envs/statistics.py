"""Find wrappers that keep running statistics, which each env has for itself and no weights file holds."""

import logging
from collections.abc import Iterator
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlpipe.envs.legacy import LegacyEnv
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
"""By the attribute that holds the statistics: in Gymnasium's single and vector wrappers, gym's, and copies of them."""
_PROBLEMS = {
    "NormalizeObservation": (
        "A NormalizeObservation wrapper of {} keeps running statistics that evaluation, load_policy and export do not "
        "share, so the policy would get different inputs than in training; "
        "train without the wrapper, since policy.model.normalize_obs does that by default"
    ),
    "NormalizeReward": (
        "A NormalizeReward wrapper of {} scales the reported returns by running statistics, which differ between envs "
        "and start anew on resume; train without the wrapper, since policy.reward_norm does that by default"
    ),
}


def running_statistics(env: Any) -> tuple[str, ...]:
    """The kinds of wrapper around a single or vector env whose statistics are still being updated."""
    return tuple(sorted(set(_find(env))))


def refuse_running_statistics(env: EnvDescription, training: bool) -> None:
    """Raise for such a wrapper. `NormalizeReward` may wrap training envs, whose returns do not choose `best`."""
    for wrapper in env.running_statistics:
        if wrapper == "NormalizeObservation" or not training:
            raise UsageError(_PROBLEMS[wrapper].format(env.name))


def statistics_problems(env: EnvDescription) -> list[str]:
    return [_PROBLEMS[wrapper].format(env.name) for wrapper in env.running_statistics]


def warn_of_running_statistics(env: EnvDescription) -> None:
    for problem in statistics_problems(env):
        log.warning("%s", problem)


def _find(layer: Any) -> Iterator[str]:
    while layer is not None:
        own = getattr(layer, "__dict__", {})
        if own.get("_update_running_mean", True):
            yield from (name for attribute, name in _WRAPPERS.items() if attribute in own)
        if isinstance(layer, AsyncVectorEnv):
            yield from _find_in_workers(layer)
        if isinstance(layer, SyncVectorEnv):
            layer = layer.envs[0]
        else:
            layer = own.get("_env" if isinstance(layer, LegacyEnv) else "env")


def _find_in_workers(env: AsyncVectorEnv) -> Iterator[str]:
    flag = "update_running_mean"
    if all(env.call("has_wrapper_attr", flag)) and any(env.get_attr(flag)):
        yield from (name for attribute, name in _WRAPPERS.items() if any(env.call("has_wrapper_attr", attribute)))
