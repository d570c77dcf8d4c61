"""Reproduce DI-engine's implicit behaviour: defaults and conventions that its config keys do not state.

This runs after a stored run's settings are merged in, so that it can skip runs of version 0.1, which did none of it.
"""

from typing import Any

from rlpipe.config.paths import assign, fill, has, lookup, take
from rlpipe.utils.settings import NonNegative, Settings

DIALECT = "ding_types"
"""A temporary config key that passes the types in `create_config` from loading to compiling."""

_PPG = {"learn.learning_rate": 1e-3, "learn.entropy_weight": 0.01, "learn.aux_freq": 8, "learn.grad_clip_value": 10}
_ENV_DEFAULTS: dict[str, dict[str, Any]] = {
    "atari": {"auto_fire": True},
    "cliffwalking": {"kwargs.max_episode_steps": 300},
}
_SQUARED_PRIORITIES = ("dqn", "sac", "discrete_sac", "td3", "ddpg")


class _Setting(Settings):
    value: NonNegative


def follow_meanings(config: dict[str, Any]) -> None:
    types = take(config, DIALECT)
    if not types or lookup(config, "env.compat_0_1"):
        return
    kind = types["policy"]
    for section, defaults in (
        ("policy", _PPG if kind == "ppg" else {}),
        ("env", _ENV_DEFAULTS.get(str(types.get("env")), {})),
    ):
        for key, value in defaults.items():
            fill(config, f"{section}.{key}", value)
    if kind == "ppo" and lookup(config, "policy.action_space") in ("continuous", "hybrid"):
        fill(config, "policy.model.log_std_init", -0.5)
    if kind == "ppg_offpolicy" and not has(config, "policy.learn.grad_clip_type"):
        assign(config, "policy.learn.grad_clip_type", None)
    if lookup(config, "policy.collect.n_episode") and not lookup(config, "policy.collect.n_sample"):
        fill(config, "policy.collect.whole_episodes", True)
    if kind in _SQUARED_PRIORITIES and lookup(config, "policy.priority"):  # a power of the squared TD error
        assign(config, key := "policy.other.replay_buffer.alpha", 2 * _number(config, key, 0.6))
    if kind == "td3":  # its targets move at every update, and ours only with the actor
        rate, delay = (
            _number(config, "policy.learn.target_theta", 0.005),
            _number(config, "policy.learn.actor_update_freq", 2),
        )
        assign(config, "policy.learn.target_theta", 1 - (1 - rate) ** delay)
    if types.get("reward_model") == "rnd" and lookup(config, "reward_model.intrinsic_reward_type") in ("add", None):
        fill(config, "policy.intrinsic_reward.weight", _number(config, "reward_model.intrinsic_reward_weight", 0.01))
        for name in ("learning_rate", "batch_size", "update_per_collect", "hidden_size_list"):
            if (value := lookup(config, f"reward_model.{name}")) is not None:
                fill(config, f"policy.intrinsic_reward.{name}", value)


def _number(config: dict[str, Any], key: str, default: float) -> float:
    return default if (value := lookup(config, key)) is None else _Setting.parse({"value": value}, key).value
