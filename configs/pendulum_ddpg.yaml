max_env_step: 20_000
env: {env_id: Pendulum-v1, collector_env_num: 4}
policy:
  type: ddpg
  reward_norm: false
  discount_factor: 0.98
  model: {encoder_hidden_size_list: [128, 128], normalize_obs: false}
  learn: {update_per_collect: 4, batch_size: 128, learning_rate: 1.0e-3}
  collect: {n_sample: 4}
  eval: {evaluator: {eval_freq: 5000}}
