max_env_step: 100_000
env: {env_id: CartPole-v1, collector_env_num: 8, stop_value: 475}
policy:
  type: c51
  nstep: 3
  random_collect_size: 1000
  model: {encoder_hidden_size_list: [128, 128], head_layer_num: 0, v_min: 0, v_max: 100, normalize_obs: false}
  learn: {update_per_collect: 16, batch_size: 64, learning_rate: 1.0e-3}
  collect: {n_sample: 64}
  eval: {evaluator: {eval_freq: 250}}
  other: {eps: {end: 0.04, decay: 8000}}
