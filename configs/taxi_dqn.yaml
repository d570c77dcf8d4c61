# Taxi offers an action mask, which is found and obeyed without any setting.
max_env_step: 200_000
env: {env_id: Taxi-v4, collector_env_num: 16, n_evaluator_episode: 20, evaluator_env_num: 20, stop_value: 5}
policy:
  type: dqn
  reward_norm: false
  discount_factor: 0.9
  random_collect_size: 2000
  model: {encoder_hidden_size_list: [64], head_layer_num: 0, activation: relu}
  learn: {update_per_collect: 8, batch_size: 128, learning_rate: 5.0e-3, target_update_freq: 50, lr_schedule: constant}
  collect: {n_sample: 64}
  eval: {evaluator: {eval_freq: 500}}
  other:
    eps: {type: linear, start: 1.0, end: 0.1, decay: 30_000}
