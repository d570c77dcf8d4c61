"""Default stopping conditions for a run that was given only an algorithm, and an env or a dataset."""

import logging
from typing import Any

import gymnasium

from rlpipe.config.compile import describe_env
from rlpipe.policy.registry import algorithm
from rlpipe.utils.dotted import assign, has

log = logging.getLogger(__name__)


def add_ending(config: dict[str, Any]) -> None:
    """Set a budget, and the env's registered reward threshold as the stop value, unless either key is there.

    A key that is there as null asks for a run without an end. A run that collects nothing gets only the budget.
    """
    schema = algorithm(config["policy"]["type"]).Settings
    clock = schema.clock
    if has(config, clock.key) or (schema.collects and has(config, "env.stop_value")):
        return
    assign(config, clock.key, clock.default_budget)
    ending = f"after {clock.default_budget:,} {clock.unit}s"
    if schema.collects and (threshold := _reward_threshold(config)) is not None:
        assign(config, "env.stop_value", float(threshold))
        ending += f", or at the env's reward threshold of {threshold:g}"
    log.info("This run ends %s; %s sets another budget", ending, clock.flag)


def _reward_threshold(config: dict[str, Any]) -> float | None:
    env = describe_env(config)  # first, since `module:Id` is registered only by making it
    if env is None:  # the env comes from a dataset
        return None
    spec = gymnasium.registry.get(env.env_id or "")
    return spec.reward_threshold if spec else None
