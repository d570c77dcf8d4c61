exp_name: board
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
  env_id: "tests.toys:Board-v0"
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
  type: ppo
  cuda: false
  num_threads: null
  tape: true
  compile: false
  reward_norm: false
  model:
    obs_shape: [4, 4, 6]
    action_shape: 2
    encoder_hidden_size_list: [2, 2, 2, 8]
    activation: relu
    normalize_obs: false
    action_space: discrete
    actor_head_hidden_size: null
    actor_head_layer_num: 1
    critic_head_hidden_size: null
    critic_head_layer_num: 1
    log_std_init: 0.0
    share_encoder: true
    rnn: null
  learn:
    batch_size: 8
    learning_rate: 0.01
    lr_schedule: constant
    adam_eps: 1.0e-05
    weight_decay: 0.0
    grad_clip_type: clip_norm
    grad_clip_value: 0.5
    ignore_done: false
    clip_ratio: 0.2
    value_weight: 0.5
    entropy_weight: 0.0
    epoch_per_collect: 2
    adv_norm: true
    value_norm: false
    clip_schedule: constant
    target_kl: null
    sequence_length: 16
  collect:
    n_sample: 8
    n_episode: 8
    discount_factor: 0.99
    gae_lambda: 0.95
  eval:
    evaluator:
      eval_freq: 0
  recompute_adv: true
