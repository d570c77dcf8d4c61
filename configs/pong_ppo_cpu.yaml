# For one CPU core: a third of the usual network's arithmetic, and more and larger steps for each frame.
max_env_step: 1_100_000
env:
  env_id: PongNoFrameskip-v4
  frame_stack: 4
  collector_env_num: 16
  evaluator_env_num: 3
  n_evaluator_episode: 3
  manager: {type: base}
policy:
  type: ppo
  reward_norm: false
  num_threads: 1
  recompute_adv: false
  model:
    encoder_hidden_size_list: [16, 32, 32, 256]
    normalize_obs: true
    actor_head_layer_num: 0
    critic_head_layer_num: 0
  learn:
    kl_guard: null
    epoch_per_collect: 3
    batch_size: 128
    learning_rate: 6.0e-4
    lr_schedule: linear
    clip_ratio: 0.15
    entropy_weight: 0.01
    value_weight: 1.0
    value_norm: false
  collect: {n_sample: 1024, discount_factor: 0.99, gae_lambda: 0.95}
  eval: {evaluator: {eval_freq: 8000}}
