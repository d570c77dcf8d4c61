# SAC with hindsight replay on Gymnasium-Robotics' U maze, which pays only at the goal.
max_env_step: 60000
env:
  env_id: gymnasium_robotics:PointMaze_UMaze-v3
  info_keys: {success: max}
  collector_env_num: 4
  n_evaluator_episode: 20
policy:
  type: sac
  her: true
  random_collect_size: 2400
  model: {encoder_hidden_size_list: [256, 256]}
  collect: {n_sample: 4}
  learn: {batch_size: 256, update_per_collect: 4, learning_rate: 0.001}
  eval: {evaluator: {eval_every_steps: 10000}}
