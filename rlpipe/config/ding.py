"""DI-engine's config keys, and what becomes of each here. A key that our schemas have is honoured instead."""

from collections.abc import Mapping
from typing import Any

IGNORED = frozenset(
    """
    cfg_type
    env.cfg_type env.type env.import_names env.replay_path env.act_scale
    env.manager.cfg_type env.manager.shared_memory env.manager.copy_on_get env.manager.context
    env.manager.auto_reset env.manager.episode_num env.manager.wait_num env.manager.step_wait_timeout
    env.manager.connect_timeout env.manager.reset_inplace env.manager.retry_type
    env.manager.retry_waiting_time env.manager.max_retry
    policy.cfg_type policy.on_policy policy.multi_gpu policy.bp_update_sync policy.traj_len_inf policy.action_space
    policy.transition_with_policy_data policy.import_names policy.priority_IS_weight
    policy.learn.learner policy.learn.multi_gpu policy.learn.update_per_collect policy.learn.epoch_per_collect
    policy.learn.ppo_param_init policy.learn.resume_training
    policy.collect.collector policy.eval.render
    policy.eval.evaluator.cfg_type policy.eval.evaluator.render policy.eval.evaluator.figure_path
    policy.other.commander policy.other.replay_buffer.multi_buffer policy.other.replay_buffer.cfg_type
    policy.other.replay_buffer.type
    """.split()  # noqa: SIM905
)
"""Keys that have no bearing here."""

ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "policy.collect.unroll_len": (1,),
    "policy.nstep": (1,),
    "policy.nstep_return": (False,),
    "policy.priority": (False,),
    "policy.multi_agent": (False,),
    "policy.noisy_net": (False,),
    "policy.random_collect_size": (0,),
    "policy.load_path": (None, ""),
    "policy.learn.lr_scheduler": (None,),
    "policy.learn.value_norm": (False,),
    "policy.learn.kl_beta": (0,),
    "policy.model.norm_type": (None,),
    "policy.model.dropout": (None, 0),
    "policy.model.noise": (False,),
    "policy.model.impala_cnn_encoder": (False,),
    "policy.model.share_encoder": (False,),
    "policy.model.sigma_type": ("independent",),
    "policy.model.bound_type": (None,),
}
"""Keys whose other values ask for maths that we lack."""

_MANAGER_TYPES = {
    "base": "base",
    "base_v2": "base",
    "subprocess": "subprocess",
    "subprocess_v2": "subprocess",
    "async_subprocess": "subprocess",
}


def merge_create_config(config: dict[str, Any], create_config: Mapping[str, Any]) -> None:
    """Carry over the types that DI-engine keeps in a second dictionary, unless `config` names its own."""
    if policy_type := create_config.get("policy", {}).get("type"):
        config.setdefault("policy", {}).setdefault("type", policy_type)
    if manager_type := _MANAGER_TYPES.get(create_config.get("env_manager", {}).get("type")):
        config.setdefault("env", {}).setdefault("manager", {}).setdefault("type", manager_type)
