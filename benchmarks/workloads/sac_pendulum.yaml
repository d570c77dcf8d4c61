# Stable-Baselines3's default SAC: one update of 256 rows for each env step.
env:
  env_id: Pendulum-v1
  collector_env_num: 1
policy:
  type: sac
  reward_norm: false
  random_collect_size: 256
  model:
    encoder_hidden_size_list: [256, 256]
    normalize_obs: false
  learn:
    update_per_collect: 1
    batch_size: 256
    learning_rate: 3.0e-4
    lr_schedule: constant
    target_theta: 0.005
    alpha: 1.0
  collect:
    n_sample: 1
  eval:
    evaluator:
      eval_freq: 0
