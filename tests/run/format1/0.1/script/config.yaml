exp_name: script
seed: 0
max_env_step: 128
rank_timeout: 600.0
checkpoint:
  train_freq: 0
  keep: 3
metrics:
  every_steps: 40
snapshot:
  enabled: true
  every_seconds: null
env:
  env_id: CartPole-v1
  kwargs: {}
  wrappers: []
  frame_stack: null
  is_train: false
  noop_max: 30
  auto_fire: false
  collector_env_num: 2
  evaluator_env_num: 1
  n_evaluator_episode: 2
  max_evaluator_steps: 100000
  stop_value: null
  manager:
    type: auto
    workers: null
    step_timeout: 60.0
    reset_timeout: 300.0
    max_restarts: 0
policy:
  type: dqn
  cuda: false
  num_threads: 1
  tape: true
  compile: false
  reward_norm: false
  model:
    obs_shape: [4]
    action_shape: 2
    encoder_hidden_size_list: [8]
    activation: relu
    normalize_obs: false
    dueling: true
    num_quantiles: null
    head_hidden_size: null
    head_layer_num: 1
  learn:
    batch_size: 8
    learning_rate: 0.01
    lr_schedule: constant
    adam_eps: 1.0e-08
    weight_decay: 0.0
    grad_clip_type: clip_norm
    grad_clip_value: 10.0
    ignore_done: false
    update_per_collect: 2
    target_update_freq: 5
    double: true
    loss: mse
  collect:
    n_sample: 16
    n_episode: 8
  eval:
    evaluator:
      eval_freq: 6
  discount_factor: 0.99
  nstep: 1
  random_collect_size: 32
  priority: false
  other:
    replay_buffer:
      replay_buffer_size: 150
      max_use: null
      alpha: 0.6
      beta: 0.4
      anneal_step: 100000
    eps:
      type: linear
      start: 1.0
      end: 0.05
      decay: 300
