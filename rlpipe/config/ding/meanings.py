"""Reproduce DI-engine's implicit behaviour: defaults and conventions that its config keys do not state.

This runs when the config is compiled, not when it is loaded, so that it sees the user's overrides.
"""

from collections.abc import Mapping
from typing import Any

from rlpipe.policy.settings import DelayedLearnSettings, PriorityReplaySettings
from rlpipe.utils.dotted import assign, fill, has, lookup, take

_DIALECT = "ding_dialect"  # a temporary config key, from loading to compiling
_ALPHA, _THETA = "policy.other.replay_buffer.alpha", "policy.learn.target_theta"

_PPG = {"learn.learning_rate": 1e-3, "learn.entropy_weight": 0.01, "learn.aux_freq": 8, "learn.grad_clip_value": 10}
_ENV_DEFAULTS: dict[str, dict[str, Any]] = {
    "atari": {"auto_fire": True},
    "cliffwalking": {"kwargs.max_episode_steps": 300},
}
_UNSCALED = {"scale_by_variance": False, "target_theta": 0.005}
_CQL = {"alpha": 1.0, "min_q_weight": 1.0, "penalty_temperature": 1.0, "bounded_penalty": False, "bc_weight": 0.0}
_OFFLINE_LEARN: dict[str, dict[str, Any]] = {
    "cql": _UNSCALED | _CQL,
    "discrete_cql": {"min_q_weight": 1.0},
    "iql": _UNSCALED | {"beta": 3.0},
    "td3bc": _UNSCALED | {"alpha": 2.5},
    "td3_bc": _UNSCALED | {"alpha": 2.5},
}
_RND = {"learning_rate": 1e-3, "batch_size": 64, "update_per_collect": 100, "hidden_size_list": [64, 64, 128]}
_ALWAYS_SCALED_REWARDS = ("impala", "ippo", "mappo")
_SQUARED_PRIORITIES = ("dqn", "r2d2", "sac", "discrete_sac", "td3", "ddpg")

RND_KEYS = {*_RND, "intrinsic_reward_weight", "intrinsic_reward_type", "obs_shape", "type", "cfg_type"}
"""The keys of DI-engine's `reward_model` that `policy.rnd_exploration` accounts for."""


def mark_dialect(config: dict[str, Any], create_config: Mapping[str, Any]) -> None:
    """Mark `config` as DI-engine's, and note the values to convert. One that is overridden later is not converted."""
    types = {name: str(lookup(create_config, f"{name}.type")) for name in ("env", "reward_model")}
    config[_DIALECT] = types | {"alpha": lookup(config, _ALPHA), "theta": lookup(config, _THETA)}


def follow_meanings(config: dict[str, Any]) -> bool:
    """Fill in and convert the keys of a config that `mark_dialect` has marked, and return whether it had."""
    marked = take(config, _DIALECT)
    if not marked:
        return False
    kind = str(lookup(config, "policy.type")).lower()
    if kind not in _ALWAYS_SCALED_REWARDS:
        fill(config, "policy.reward_norm", False)
    fill(config, "policy.model.normalize_obs", kind in ("td3bc", "td3_bc"))
    for key, value in _OFFLINE_LEARN.get(kind, {}).items():
        fill(config, f"policy.learn.{key}", value)
    for key, value in _ENV_DEFAULTS.get(marked["env"], {}).items():
        fill(config, f"env.{key}", value)
    if kind == "ppg":
        for key, value in _PPG.items():
            fill(config, f"policy.{key}", value)
    if kind == "ppo" and lookup(config, "policy.action_space") in ("continuous", "hybrid"):
        fill(config, "policy.model.log_std_init", -0.5)
    if kind == "ppg_offpolicy" and not has(config, "policy.learn.grad_clip_type"):
        assign(config, "policy.learn.grad_clip_type", None)
    if lookup(config, "policy.collect.n_episode") and not lookup(config, "policy.collect.n_sample"):
        fill(config, "policy.collect.whole_episodes", True)
    if kind in _SQUARED_PRIORITIES and lookup(config, "policy.priority") and lookup(config, _ALPHA) == marked["alpha"]:
        section = "policy.other.replay_buffer"
        assign(config, _ALPHA, min(2, 2 * PriorityReplaySettings.parse(lookup(config, section), section).alpha))
    if kind == "td3" and lookup(config, _THETA) == marked["theta"]:  # its targets move at every update
        learn = DelayedLearnSettings.parse(lookup(config, "policy.learn"), "policy.learn")
        assign(config, _THETA, 1 - (1 - learn.target_theta) ** learn.actor_update_freq)
    if marked["reward_model"] == "rnd" and lookup(config, "reward_model.intrinsic_reward_type") in ("add", None):
        for name, default in {**_RND, "weight": 0.01}.items():
            value = lookup(config, f"reward_model.{'intrinsic_reward_weight' if name == 'weight' else name}")
            fill(config, f"policy.rnd_exploration.{name}", default if value is None else value)
    return True
