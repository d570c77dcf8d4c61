max_env_step: 1_000_000
env: {env_id: Hopper-v5, collector_env_num: 8}
policy:
  type: ppo
  compile: true
  recompute_adv: false
  reward_norm: true
  learn:
    epoch_per_collect: 10
    batch_size: 64
    learning_rate: 3.0e-4
    lr_schedule: linear
    value_norm: false
    kl_guard: null
  collect: {n_sample: 2048, discount_factor: 0.99, gae_lambda: 0.95}
  eval: {evaluator: {eval_freq: 32_000}}
