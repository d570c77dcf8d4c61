max_env_step: 100_000
env: {env_id: CartPole-v1, collector_env_num: 8, stop_value: 475}
policy:
  type: discrete_sac
  reward_norm: false
  nstep: 3
  model: {encoder_hidden_size_list: [128, 128], normalize_obs: false}
  learn: {update_per_collect: 16, batch_size: 64, learning_rate: 1.0e-3, target_theta: 0.01, alpha: 0.2}
  collect: {n_sample: 64}
  eval: {evaluator: {eval_freq: 250}}
