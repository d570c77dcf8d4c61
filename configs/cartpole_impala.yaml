max_env_step: 1_000_000
env: {env_id: CartPole-v1, collector_env_num: 8, stop_value: 475}
policy:
  type: impala
  model: {normalize_obs: false}
  learn: {batch_size: 256, learning_rate: 2.0e-3, lr_schedule: linear}
  collect: {n_sample: 256}
  eval: {evaluator: {eval_freq: 25}}
