exp_name: script
seed: 0
max_env_step: 128
async_mode: false
rank_timeout: 600.0
trackers: []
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
  eval_env_id: null
  info_keys: {}
  obs_keys: null
  mask_method: true
  wrappers: []
  channel_axis: auto
  frame_stack: null
  is_train: false
  noop_max: 30
  auto_fire: false
  collector_env_num: 2
  evaluator_env_num: 1
  n_evaluator_episode: 2
  max_evaluator_steps: 100000
  stop_value: null
  compat_0_1: false
  manager:
    type: auto
    workers: null
    step_timeout: 60.0
    reset_timeout: 300.0
    max_restarts: 0
policy:
  type: dqn
  init_from: null
  cuda: false
  device: null
  precision: fp32
  storage: auto
  num_threads: 1
  tape: true
  compile: auto
  reward_norm: false
  rnd_exploration:
    weight: 0.0
    learning_rate: 0.001
    batch_size: 256
    update_per_collect: 1
    hidden_size_list: [64, 64]
  model:
    obs_shape: [4]
    action_shape: 2
    encoder_hidden_size_list: [8]
    activation: relu
    normalize_obs: false
    dueling: true
    head_hidden_size: null
    head_layer_num: 1
    num_quantiles: null
  learn:
    batch_size: 8
    learning_rate: 0.01
    lr_schedule: constant
    lr_warmup: 0
    lr_target_kl: 0.01
    optimizer: adam
    optimizer_kwargs: {}
    param_groups: []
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
    whole_episodes: false
  eval:
    evaluator:
      eval_freq: 6
      eval_every_steps: null
  discount_factor: 0.99
  nstep: 1
  random_collect_size: 32
  priority: false
  her: false
  dataset: null
  other:
    replay_buffer:
      replay_buffer_size: 150
      max_use: null
      alpha: 0.6
      beta: 0.4
      anneal_step: 100000
    hindsight:
      strategy: future
      ratio: 0.8
    eps:
      type: linear
      start: 1.0
      end: 0.05
      decay: 300
