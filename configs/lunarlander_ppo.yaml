max_env_step: 1_000_000
env: {env_id: LunarLander-v3, collector_env_num: 16}
policy:
  type: ppo
  reward_norm: false
  compile: true
  recompute_adv: false
  learn:
    epoch_per_collect: 8
    batch_size: 128
    learning_rate: 5.0e-4
    lr_schedule: linear
    entropy_weight: 0.01
    kl_guard: null
  collect: {n_sample: 8192, discount_factor: 0.999, gae_lambda: 0.98}
  eval: {evaluator: {eval_freq: 10_000}}
