max_env_step: 20_000
env: {env_id: Pendulum-v1, collector_env_num: 4}
policy:
  type: sac
  reward_norm: false
  compile: true
  discount_factor: 0.98
  model: {normalize_obs: false}
  learn:
    update_per_collect: 4
    batch_size: 128
    learning_rate: 1.0e-3
    lr_schedule: constant
    target_theta: 0.005
    alpha: 1.0
  collect: {n_sample: 4}
  eval: {evaluator: {eval_freq: 5000}}
