"""Translate DI-engine's `main_config` and `create_config` into one rlpipe config."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlpipe.config.ding.meanings import mark_dialect
from rlpipe.utils.dotted import assign, fill, lookup, move, take
from rlpipe.utils.errors import UsageError

ENV_IDS = {
    "acrobot": "Acrobot-v1",
    "atari": None,  # the config file sets env.env_id
    "bipedalwalker": "BipedalWalker-v3",
    "carracing": "CarRacing-v2",
    "cartpole": "CartPole-v0",
    "cliffwalking": "CliffWalking-v0",
    "frozen_lake": "FrozenLake-v1",
    "lunarlander": "LunarLander-v2",
    "mountain_car": "MountainCar-v0",
    "mujoco": None,
    "pendulum": "Pendulum-v1",
    "taxi": "Taxi-v3",
}
_ENV_ARGUMENTS = {
    "carracing": ("continuous",),
    "cliffwalking": ("max_episode_steps",),
    "frozen_lake": ("desc", "map_name", "is_slippery"),
    "taxi": ("max_episode_steps",),
}
_MANAGER_TYPES = {
    "base": "base",
    "base_v2": "base",
    "subprocess": "subprocess",
    "subprocess_v2": "subprocess",
    "async_subprocess": "subprocess",
}

_DQN = {
    "discount_factor": 0.97,
    "learn.update_per_collect": 3,
    "other.eps.type": "exp",
    "other.eps.start": 0.95,
    "other.eps.end": 0.1,
    "other.replay_buffer.replay_buffer_size": 10_000,
}
_TWIN = {
    "learn.update_per_collect": 1,
    "model.actor_head_hidden_size": 64,
    "model.actor_head_layer_num": 1,
    "model.critic_head_hidden_size": 64,
    "model.critic_head_layer_num": 1,
}
_SAC = {
    **_TWIN,
    "random_collect_size": 10_000,
    "learn.alpha": 0.2,
    "collect.n_sample": 1,
    "other.replay_buffer.replay_buffer_size": 1_000_000,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dqn": _DQN,
    "qrdqn": {**_DQN, "model.num_quantiles": 32, "model.dueling": False},
    "c51": _DQN,
    "iqn": {**_DQN, "model.quantile_embedding_size": 128},
    "r2d2": {
        **_DQN,
        "discount_factor": 0.997,
        "learn.update_per_collect": 1,
        "learn.learning_rate": 1e-4,
        "other.eps.end": 0.05,
    },
    "sac": _SAC,
    "discrete_sac": _SAC,
    "td3": {**_TWIN, "random_collect_size": 25_000},
    "ddpg": {**_TWIN, "random_collect_size": 25_000},
    "ppg_offpolicy": {
        "learn.update_per_collect": 5,
        "learn.learning_rate": 1e-3,
        "learn.entropy_weight": 0.01,
        "other.replay_buffer.policy.replay_buffer_size": 1000,
        "other.replay_buffer.value.replay_buffer_size": 1000,
    },
}
"""DI-engine's defaults where ours differ, by its policy type. They apply to the keys that a file leaves out."""

_UNLIMITED = (
    "env.stop_value",
    "policy.other.replay_buffer.max_use",
    "policy.other.replay_buffer.policy.max_use",
    "policy.other.replay_buffer.value.max_use",
)
"""Keys that DI-engine sets to infinity where we leave them out."""


def translate_policy(config: dict[str, Any], create_config: Mapping[str, Any]) -> None:
    """Translate the manager and policy types, and the policy's keys and defaults. Values in `config` take priority."""
    if manager := _MANAGER_TYPES.get(str(lookup(create_config, "env_manager.type"))):
        fill(config, "env.manager.type", manager)
    if kind := lookup(create_config, "policy.type"):
        fill(config, "policy.type", kind)
    kind = str(lookup(config, "policy.type")).lower()
    for key, value in _DEFAULTS.get(kind, {}).items():
        fill(config, f"policy.{key}", value)
    if kind == "qrdqn":
        assign(config, "policy.type", "dqn")
    if kind in ("sac", "discrete_sac", "td3", "ddpg"):
        _translate_twin_critics(config)
    if kind in ("td3", "ddpg"):
        move(config, "policy.learn.learning_rate_actor", "policy.learn.learning_rate_policy")
        move(config, "policy.learn.learning_rate_critic", "policy.learn.learning_rate_q")
    if kind == "td3":
        _translate_td3(config)
    if kind == "ddpg":
        _translate_ddpg(config)
    if kind == "r2d2":
        _translate_r2d2(config)
    mark_dialect(config, create_config)
    if not lookup(config, "policy.priority_IS_weight"):
        take(config, "policy.priority_IS_weight")
        if lookup(config, "policy.priority"):  # beta 0 makes every importance-sampling weight 1
            assign(config, "policy.other.replay_buffer.beta", 0)
            assign(config, "policy.other.replay_buffer.anneal_step", 0)
    for key in _UNLIMITED:
        if lookup(config, key) == math.inf:
            take(config, key)


def _translate_twin_critics(config: dict[str, Any]) -> None:
    move(config, "policy.learn.discount_factor", "policy.discount_factor")
    if lookup(config, "policy.model.action_space") in ("reparameterization", "regression"):
        take(config, "policy.model.action_space")  # the algorithm implies it
    # DI-engine has no encoder for vectors, but one more layer in each head.
    fill(config, "policy.model.encoder_hidden_size_list", [lookup(config, "policy.model.actor_head_hidden_size")])


def _translate_ddpg(config: dict[str, Any]) -> None:
    if take(config, "policy.learn.noise") or take(config, "policy.learn.actor_update_freq") not in (None, 1):
        raise UsageError("DDPG has no target noise and no delayed actor; for those, set policy.type to td3")
    for key in ("noise_sigma", "noise_range"):
        take(config, f"policy.learn.{key}")
    fill(config, "policy.model.num_critics", 2 if take(config, "policy.model.twin_critic") else 1)


def _translate_r2d2(config: dict[str, Any]) -> None:
    move(config, "policy.burnin_step", "policy.learn.burn_in")
    move(config, "policy.learn_unroll_len", "policy.learn.sequence_length")
    move(config, "policy.learn.target_update_theta", "policy.learn.target_theta")
    for key, value in {"burn_in": 20, "sequence_length": 80, "target_theta": 0.001, "target_update_freq": 1}.items():
        fill(config, f"policy.learn.{key}", value)
    if take(config, "policy.model.lstm_type") == "gru":
        fill(config, "policy.model.rnn", "gru")
    if take(config, "policy.learn.value_rescale") is False:
        raise UsageError("R2D2 always rescales values; without that, it is dqn with policy.model.rnn")
    fill(config, "policy.priority_IS_weight", True)
    # DI-engine counts sequences here, and we count steps.
    steps, sequences = take(config, "policy.collect.unroll_len"), lookup(config, "policy.collect.n_sample")
    if isinstance(steps, int) and isinstance(sequences, int):
        assign(config, "policy.collect.n_sample", sequences * steps)


def _translate_td3(config: dict[str, Any]) -> None:
    if take(config, "policy.learn.noise") is False:
        assign(config, "policy.learn.noise_sigma", 0)
    low, high = (lookup(config, f"policy.learn.noise_range.{side}") for side in ("min", "max"))
    if isinstance(high, int | float) and low == -high:  # an asymmetric range stays, to be refused
        take(config, "policy.learn.noise_range")
        fill(config, "policy.learn.noise_clip", high)


def translate_env(config: dict[str, Any], create_config: Mapping[str, Any]) -> None:
    """Set `env.env_id` from DI-engine's env type. Training scripts do not need this, since they make their own envs."""
    kind = lookup(create_config, "env.type")
    if kind is None:
        return
    if str(kind) not in ENV_IDS:
        if lookup(config, "env.env_id"):
            fill(config, "env.type", kind)  # to be warned of as unused, since its wrappers are not applied
            return
        raise UsageError(
            f"create_config.env.type is {kind!r}, but the types with a Gymnasium env are {', '.join(ENV_IDS)}; "
            "remove it, and set env.env_id to a Gymnasium id or to module:Id for your own env"
        )
    if kind == "pendulum" and take(config, "env.continuous") is False:
        take(config, "env.env_id")
        fill(config, "env.env_id", "rlpipe.config.pendulum:DiscretePendulum-v1")
    fill(config, "env.env_id", ENV_IDS[kind])
    for name in _ENV_ARGUMENTS.get(kind, ()):
        move(config, f"env.{name}", f"env.kwargs.{name}")
    if kind == "taxi":
        take(config, "policy.model.obs_shape")  # DI-engine's observation has 34 features, and ours has 500


def translate_load_path(config: dict[str, Any]) -> None:
    """`policy.load_path` is `init_from` if it names a run or a weights file of ours. DI-engine's own are pickles."""
    path = Path(str(lookup(config, "policy.load_path"))).expanduser()
    if (path / "config.yaml").is_file() or path.suffix == ".safetensors":
        move(config, "policy.load_path", "policy.init_from")
