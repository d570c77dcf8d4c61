exp_name: td3
seed: 0
max_env_step: 96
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
  env_id: Pendulum-v1
  kwargs:
    max_episode_steps: 30
  wrappers: []
  frame_stack: null
  is_train: false
  noop_max: 30
  auto_fire: false
  collector_env_num: 2
  evaluator_env_num: 1
  n_evaluator_episode: 1
  max_evaluator_steps: 100000
  stop_value: null
  manager:
    type: auto
    workers: null
    step_timeout: 60.0
    reset_timeout: 300.0
    max_restarts: 0
policy:
  type: td3
  cuda: false
  num_threads: null
  tape: true
  compile: false
  reward_norm: false
  model:
    obs_shape: [3]
    action_shape: 1
    encoder_hidden_size_list: [8]
    activation: relu
    normalize_obs: false
    actor_head_hidden_size: null
    actor_head_layer_num: 0
    critic_head_hidden_size: null
    critic_head_layer_num: 0
  learn:
    batch_size: 8
    learning_rate: 0.01
    lr_schedule: constant
    adam_eps: 1.0e-08
    weight_decay: 0.0
    grad_clip_type: null
    grad_clip_value: 10.0
    ignore_done: false
    update_per_collect: 1
    learning_rate_q: null
    learning_rate_policy: null
    target_theta: 0.005
    actor_update_freq: 2
    noise_sigma: 0.2
    noise_clip: 0.5
  collect:
    n_sample: 8
    n_episode: 8
    noise_sigma: 0.1
  eval:
    evaluator:
      eval_freq: 0
  discount_factor: 0.99
  nstep: 1
  random_collect_size: 16
  priority: false
  other:
    replay_buffer:
      replay_buffer_size: 64
      max_use: null
      alpha: 0.6
      beta: 0.4
      anneal_step: 100000
