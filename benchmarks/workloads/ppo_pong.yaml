env: {env_id: PongNoFrameskip-v4, frame_stack: 4, collector_env_num: 8}
policy:
  type: ppo
  reward_norm: false
  precision: auto
  recompute_adv: false
  model:
    encoder_hidden_size_list: [32, 64, 64, 512]
    share_encoder: true
    actor_head_layer_num: 0
    critic_head_layer_num: 0
  collect: {n_sample: 1024}
  learn:
    epoch_per_collect: 4
    batch_size: 256
    learning_rate: 3.0e-4
    entropy_weight: 0.01
    value_norm: false
    lr_schedule: constant
  eval: {evaluator: {eval_freq: 0}}
