max_env_step: 10_000_000
env:
  env_id: PongNoFrameskip-v4
  frame_stack: 4
  collector_env_num: 8
  evaluator_env_num: 8
  n_evaluator_episode: 8
  stop_value: 20
policy:
  type: ppo
  reward_norm: false
  cuda: true
  recompute_adv: false
  model: {encoder_hidden_size_list: [32, 64, 64, 512], actor_head_layer_num: 0, critic_head_layer_num: 0}
  learn:
    kl_guard: null
    epoch_per_collect: 4
    batch_size: 256
    learning_rate: 2.5e-4
    lr_schedule: linear
    clip_ratio: 0.1
    clip_schedule: linear
    entropy_weight: 0.01
    value_weight: 1.0
    value_norm: false
  collect: {n_sample: 1024, discount_factor: 0.99, gae_lambda: 0.95}
  eval: {evaluator: {eval_freq: 4000}}
