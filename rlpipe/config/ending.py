"""Default stopping conditions for a run that was given only an algorithm, and an env or a dataset."""

import logging
from typing import Any

import gymnasium

from rlpipe.config.retired import successor
from rlpipe.envs.factory import trial_env
from rlpipe.envs.settings import EnvSettings
from rlpipe.policy.registry import algorithm
from rlpipe.utils.dotted import assign, has

log = logging.getLogger(__name__)


def add_ending(config: dict[str, Any]) -> None:
    """Set a budget, and the env's registered reward threshold as the stop value, unless either key is there.

    A key that is there as null asks for a run without an end. A run that collects nothing gets only the budget.
    """
    schema = algorithm(config["policy"]["type"]).Settings
    budget = schema.run_budget
    if has(config, budget.key) or (schema.collects and has(config, "env.stop_value")):
        return
    assign(config, budget.key, budget.default)
    ending = f"after {budget.default:,} {budget.unit}"
    if schema.collects and (threshold := _reward_threshold(config)) is not None:
        assign(config, "env.stop_value", float(threshold))
        ending += f", or at the env's reward threshold of {threshold:g}"
    log.info("This run ends %s; %s sets another budget", ending, budget.flag)


def _reward_threshold(config: dict[str, Any]) -> float | None:
    settings = EnvSettings.parse(config.get("env"), "env")
    if settings.env_id is None:  # the env comes from a dataset
        return None
    settings.env_id = successor(settings.env_id) or settings.env_id
    with trial_env(settings) as env:  # `module:Id` is registered only by making it
        spec = gymnasium.registry.get(env.env_id or "")
    return spec.reward_threshold if spec else None
