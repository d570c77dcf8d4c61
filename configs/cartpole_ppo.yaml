max_env_step: 100_000
env: {env_id: CartPole-v1, collector_env_num: 8, stop_value: 475}
policy:
  type: ppo
  reward_norm: false
  recompute_adv: false
  model: {normalize_obs: false}
  learn:
    epoch_per_collect: 5
    batch_size: 128
    learning_rate: 1.0e-3
    lr_schedule: linear
    kl_guard: null
    entropy_weight: 0.0
  collect: {n_sample: 1024, discount_factor: 0.99, gae_lambda: 0.95}
  eval: {evaluator: {eval_freq: 80}}
