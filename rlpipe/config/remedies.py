"""Remedies that the checks during training and `rlpipe diagnose` share. `config` is a run's settings by dotted key."""

from collections.abc import Mapping
from typing import Any, Literal

from rlpipe.config.schema import Config
from rlpipe.utils.plain import as_data, flattened

USUAL_RATE, USUAL_DISCOUNT = 3e-4, 0.99
HIGH_RATE = 0.01
"""A learning rate from which Adam rarely trains a policy. Its step does not depend on the scale of the loss."""

FROZEN_REMEDY = "Have step() return the new state, and not an array that only reset() fills."


def remedy_for(code: Literal["diverged", "no_reward", "uninformative_observations"], cfg: Config) -> str:
    """The remedy for a finding that can be made during training, with any `--set` that suits the config."""
    if code == "uninformative_observations":
        return FROZEN_REMEDY
    config = flattened(as_data(cfg))
    return stability_remedy(config) if code == "diverged" else no_reward_remedy(config)


def as_flags(settings: Mapping[str, Any]) -> str:
    return " ".join(
        f"--set {key}={value:g}" if type(value) is float else f"--set {key}={value}" for key, value in settings.items()
    )


def learning_rates(config: Mapping[str, Any]) -> dict[str, float]:
    return {key: rate for key, rate in config.items() if key.startswith("policy.learn.learning_rate") and rate}


def discount_key(config: Mapping[str, Any]) -> str:
    on_policy = "policy.collect.discount_factor"
    return on_policy if on_policy in config else "policy.discount_factor"


def lower_rates(config: Mapping[str, Any]) -> dict[str, float]:
    """Each learning rate at a third of its value, and at most the usual one."""
    return {key: float(f"{min(rate / 3, USUAL_RATE):.1g}") for key, rate in learning_rates(config).items()}


def unstable_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are known to make learning unstable, each with a safer value."""
    safer: dict[str, Any] = {key: USUAL_RATE for key, rate in learning_rates(config).items() if rate >= HIGH_RATE}
    if config.get("policy.learn.target_update_freq", 100) < 10:
        safer["policy.learn.target_update_freq"] = 100
    if config.get("policy.learn.target_theta", 0) > 0.1:
        safer["policy.learn.target_theta"] = 0.005
    if config.get("policy.learn.clip_ratio", 0) > 0.5:
        safer["policy.learn.clip_ratio"] = 0.2
    if config.get("policy.learn.epoch_per_collect", 0) > 30:
        safer["policy.learn.epoch_per_collect"] = 10
    if config.get(discount_key(config), 0) > 0.999:
        safer[discount_key(config)] = USUAL_DISCOUNT
    if config.get("policy.reward_norm") is False:
        safer["policy.reward_norm"] = "true"
        if config.get("policy.model.normalize_obs") is False:  # alone, it may be what `auto` chose for images
            safer["policy.model.normalize_obs"] = "auto"
    return safer


def stability_remedy(config: Mapping[str, Any]) -> str:
    if safer := unstable_settings(config):
        return f"Use more stable settings: {as_flags(safer)}"
    return f"Take smaller steps: {as_flags(lower_rates(config))}"


def no_reward_remedy(config: Mapping[str, Any]) -> str:
    advice = "Check that step() returns the reward. If it is only rare, reward progress too, or start nearer the goal"
    if config.get("policy.rnd_exploration.weight") or "policy.model.shares" in config:
        return f"{advice}."
    bonus = as_flags({"policy.rnd_exploration.weight": 0.01})
    return f"{advice}. Or explore more, with a bonus of about a hundredth of the goal's reward (here of 1): {bonus}"
