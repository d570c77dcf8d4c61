"""Default stopping conditions for a run that was given only an algorithm, and an env or a dataset."""

import logging
from typing import Any

import gymnasium

from rlpipe.config.retired import successor
from rlpipe.envs.factory import trial_env
from rlpipe.envs.settings import EnvSettings
from rlpipe.policy.registry import algorithm
from rlpipe.policy.settings import OfflineSettings

log = logging.getLogger(__name__)

_BUDGET, _UPDATES = 1_000_000, 100_000


def add_ending(config: Any) -> None:
    """Set a budget, and the env's registered reward threshold as the stop value, unless either key is there.

    A key that is there as null asks for a run without an end.
    """
    if issubclass(algorithm(config["policy"]["type"]).Settings, OfflineSettings):
        if "max_updates" not in config["policy"]:
            config["policy"]["max_updates"] = _UPDATES
            log.info("This run ends after %s updates; --updates sets another budget", f"{_UPDATES:,}")
        return
    settings = EnvSettings.parse(config.get("env"), "env")
    if "max_env_step" in config or "stop_value" in settings.model_fields_set:
        return
    settings.env_id = successor(settings.env_id or "") or settings.env_id
    threshold = None
    if settings.env_id is not None:  # or it comes from a dataset
        with trial_env(settings.model_dump()) as env:  # `module:Id` is registered only by making it
            threshold = getattr(gymnasium.registry.get(env.env_id or ""), "reward_threshold", None)
    config["max_env_step"], ending = _BUDGET, f"after {_BUDGET:,} env steps"
    if threshold is not None:
        config["env"]["stop_value"] = float(threshold)
        ending += f", or at the env's reward threshold of {threshold:g}"
    log.info("This run ends %s; --steps sets another budget", ending)
