env: {env_id: CartPole-v1, collector_env_num: 8}
policy:
  type: dqn
  reward_norm: false
  random_collect_size: 1000
  model:
    encoder_hidden_size_list: [128, 128]
    dueling: false
    head_layer_num: 0
    activation: relu
    normalize_obs: false
  collect: {n_sample: 8}
  learn: {update_per_collect: 5, batch_size: 64, learning_rate: 1.0e-3, target_update_freq: 100, lr_schedule: constant}
  eval: {evaluator: {eval_freq: 0}}
  other:
    eps: {start: 0.1, end: 0.1}
    replay_buffer: {replay_buffer_size: 20_000}
