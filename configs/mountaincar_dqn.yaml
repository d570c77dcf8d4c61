max_env_step: 120_000
env: {env_id: MountainCar-v0, collector_env_num: 4}
policy:
  type: dqn
  reward_norm: false
  compile: true
  discount_factor: 0.99
  nstep: 3
  random_collect_size: 1000
  model: {encoder_hidden_size_list: [128, 128], head_layer_num: 0, activation: relu}
  learn: {update_per_collect: 8, batch_size: 128, learning_rate: 2.0e-3, lr_schedule: linear, target_update_freq: 150}
  collect: {n_sample: 16}
  eval: {evaluator: {eval_freq: 10_000}}
  other:
    eps: {type: linear, start: 1.0, end: 0.05, decay: 20_000}
    replay_buffer: {replay_buffer_size: 50_000}
