max_env_step: 200_000
env: {env_id: Acrobot-v1, collector_env_num: 16}
policy:
  type: ppo
  reward_norm: false
  compile: true
  recompute_adv: false
  learn:
    epoch_per_collect: 8
    batch_size: 128
    learning_rate: 1.0e-3
    lr_schedule: linear
    kl_guard: null
    entropy_weight: 0.0
  collect: {n_sample: 2048, discount_factor: 0.99, gae_lambda: 0.94}
  eval: {evaluator: {eval_freq: 2000}}
