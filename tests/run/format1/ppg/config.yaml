exp_name: ppg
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
  type: ppg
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
    action_space: continuous
    actor_head_hidden_size: null
    actor_head_layer_num: 1
    critic_head_hidden_size: null
    critic_head_layer_num: 1
    log_std_init: 0.0
  learn:
    batch_size: 8
    learning_rate: 0.01
    lr_schedule: constant
    adam_eps: 1.0e-05
    weight_decay: 0.0
    grad_clip_type: clip_norm
    grad_clip_value: 0.5
    ignore_done: false
    update_per_collect: 1
    clip_ratio: 0.2
    value_weight: 0.5
    entropy_weight: 0.0
    adv_norm: false
    aux_freq: 5
    aux_train_epoch: 6
    aux_bc_weight: 1.0
  collect:
    n_sample: 8
    n_episode: 8
    discount_factor: 0.99
    gae_lambda: 0.95
  eval:
    evaluator:
      eval_freq: 0
  other:
    replay_buffer:
      policy:
        replay_buffer_size: 32
        max_use: null
      value:
        replay_buffer_size: 32
        max_use: null
