max_env_step: 200_000
env: {env_id: Pendulum-v1, collector_env_num: 8, stop_value: -200}
policy:
  type: ppo
  reward_norm: false
  model: {log_std_init: -0.5}
  learn: {epoch_per_collect: 10, batch_size: 128, learning_rate: 1.0e-3, kl_guard: null, lr_schedule: constant}
  collect: {n_sample: 2048, discount_factor: 0.95, gae_lambda: 0.9}
  eval: {evaluator: {eval_freq: 320}}
