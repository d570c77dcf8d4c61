# Taxi offers an action mask, which is found and obeyed without any setting.
max_env_step: 500_000
env: {env_id: Taxi-v4, collector_env_num: 16, n_evaluator_episode: 20, evaluator_env_num: 20, stop_value: 5}
policy:
  type: ppo
  reward_norm: false
  recompute_adv: false
  model: {encoder_hidden_size_list: [64]}
  learn:
    epoch_per_collect: 4
    batch_size: 256
    learning_rate: 5.0e-3
    entropy_weight: 0.02
    kl_guard: null
    lr_schedule: constant
  collect: {n_sample: 2048, discount_factor: 0.95, gae_lambda: 0.8}
  eval: {evaluator: {eval_freq: 160}}
