exp_name: overlapped_infos
seed: 0
max_env_step: 128
async_mode: true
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
  env_id: "tests.run.format1.user_code:Stall"
  kwargs: {}
  eval_env_id: null
  info_keys:
    cost: sum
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
  type: ppo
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
    obs_shape: [2]
    action_shape: 2
    encoder_hidden_size_list: [8]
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
    lr_warmup: 0
    lr_target_kl: 0.01
    optimizer: adam
    optimizer_kwargs: {}
    param_groups: []
    adam_eps: 1.0e-05
    weight_decay: 0.0
    grad_clip_type: clip_norm
    grad_clip_value: 0.5
    ignore_done: false
    clip_ratio: 0.2
    value_weight: 0.5
    entropy_weight: 0.0
    epoch_per_collect: 1
    adv_norm: true
    value_norm: true
    clip_schedule: constant
    target_kl: null
    kl_guard: 0.1
    sequence_length: 16
  collect:
    n_sample: 16
    n_episode: 8
    whole_episodes: false
    discount_factor: 0.99
    gae_lambda: 0.95
  eval:
    evaluator:
      eval_freq: 6
      eval_every_steps: null
  recompute_adv: true
