env: {env_id: "joints:Joints-v0", collector_env_num: 4096}
policy:
  type: ppo
  reward_norm: false
  recompute_adv: false
  model:
    encoder_hidden_size_list: [256, 128, 64]
    activation: elu
    share_encoder: false
    actor_head_layer_num: 0
    critic_head_layer_num: 0
    normalize_obs: false
  collect: {n_sample: 98304, discount_factor: 0.9}
  learn: {epoch_per_collect: 5, batch_size: 24576, learning_rate: 3.0e-4, value_norm: false, lr_schedule: constant}
  eval: {evaluator: {eval_freq: 0}}
