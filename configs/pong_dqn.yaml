max_env_step: 5_000_000
env:
  env_id: PongNoFrameskip-v4
  frame_stack: 4
  collector_env_num: 8
  evaluator_env_num: 8
  n_evaluator_episode: 8
  stop_value: 20
policy:
  type: dqn
  reward_norm: false
  cuda: true
  discount_factor: 0.99
  nstep: 3
  random_collect_size: 10_000
  model: {encoder_hidden_size_list: [32, 64, 64, 512], head_layer_num: 0}
  learn:
    update_per_collect: 8
    batch_size: 32
    learning_rate: 1.0e-4
    target_update_freq: 500
    loss: huber
    lr_schedule: constant
  collect: {n_sample: 32}
  eval: {evaluator: {eval_freq: 25_000}}
  other:
    eps: {type: linear, start: 1.0, end: 0.01, decay: 250_000}
    replay_buffer: {replay_buffer_size: 100_000}
