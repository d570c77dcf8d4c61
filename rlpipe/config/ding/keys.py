"""How DI-engine's config keys are handled. These tables apply only to keys that the schema in use does not have."""

from typing import Any

from rlpipe.config.ding.files import ENV_IDS

IGNORED = frozenset(
    """
    cfg_type example
    env.cfg_type env.import_names env.exp_name env.action_clip
    env.collector_batch_size env.evaluator_batch_size
    env.manager.cfg_type env.manager.shared_memory env.manager.copy_on_get env.manager.context
    env.manager.auto_reset env.manager.episode_num env.manager.wait_num env.manager.step_wait_timeout
    env.manager.connect_timeout env.manager.reset_inplace env.manager.retry_type
    env.manager.retry_waiting_time env.manager.max_retry
    policy.cfg_type policy.on_policy policy.multi_gpu policy.bp_update_sync policy.traj_len_inf policy.action_space
    policy.transition_with_policy_data policy.import_names policy.command
    policy.learn.multi_gpu policy.learn.update_per_collect policy.learn.epoch_per_collect
    policy.learn.ppo_param_init policy.learn.resume_training
    policy.collect.collector policy.collect.collector_env_num policy.collect.collector_logit
    policy.collect.traj_len_inf policy.collect.env_num policy.eval.env_num
    policy.eval.evaluator.cfg_type policy.eval.evaluator.stop_value policy.eval.evaluator.n_episode
    policy.other.commander policy.other.replay_buffer.multi_buffer policy.other.replay_buffer.cfg_type
    policy.other.replay_buffer.type
    """.split()  # noqa: SIM905
)
"""Keys that have no effect in rlpipe, and are ignored without a warning."""

_OFF = {"use_norm": False}

NOT_HONOURED: dict[str, tuple[Any, ...]] = {
    "reward_model": (None,),
    "wandb_logger": (None,),
    "env.type": tuple(ENV_IDS),
    "env.act_scale": (True,),
    "env.rew_clip": (False,),
    "env.norm_obs": (None, _OFF),
    "env.norm_reward": (None, _OFF),
    "env.replay_path": (None,),
    "env.save_replay_gif": (False,),
    "policy.load_path": (None, ""),
    "policy.priority_IS_weight": (True,),
    "policy.learn.kappa": (1,),
    "policy.learn.log_space": (True,),
    "policy.learn.learner": ({},),
    "policy.learn.lr_scheduler": (None,),
    "policy.eval.render": (None,),
    "policy.eval.evaluator.render": (None, {"render_freq": -1, "mode": "train_iter"}),
    "policy.eval.evaluator.figure_path": (None,),
    "policy.model.bound_type": (None,),
}
"""Keys of optional features that rlpipe lacks, with their harmless values. Any other value gives a warning."""

RND_NOT_HONOURED = (
    "obs_norm",
    "obs_norm_clamp_min",
    "obs_norm_clamp_max",
    "extrinsic_reward_norm",
    "extrinsic_reward_norm_max",
)
"""The keys of DI-engine's RND `reward_model` that rlpipe lacks. They give a warning."""

ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "policy.collect.unroll_len": (1,),
    "policy.nstep": (1,),
    "policy.nstep_return": (False,),
    "policy.priority": (False,),
    "policy.multi_agent": (False,),
    "policy.noisy_net": (False,),
    "policy.reward_batch_norm": (False,),
    "policy.random_collect_size": (0,),
    "policy.learn.value_norm": (False,),
    "policy.learn.reparameterization": (True,),
    "policy.learn.kl_beta": (0,),
    "policy.model.norm_type": (None,),
    "policy.model.dropout": (None, 0),
    "policy.model.twin_critic": (True,),
    "policy.model.noise": (False,),
    "policy.model.impala_cnn_encoder": (False,),
    "policy.model.share_encoder": (False,),
    "policy.model.sigma_type": ("independent",),
}
"""Keys that would change the algorithm, with the values that rlpipe supports. Any other value is an error."""
