env: {env_id: CartPole-v1, collector_env_num: 8}
policy:
  type: ppo
  reward_norm: false
  recompute_adv: false
  model:
    encoder_hidden_size_list: [64, 64]
    activation: tanh
    share_encoder: false
    actor_head_layer_num: 0
    critic_head_layer_num: 0
    normalize_obs: false
  collect: {n_sample: 1024}
  learn:
    epoch_per_collect: 4
    batch_size: 256
    learning_rate: 3.0e-4
    entropy_weight: 0.01
    value_norm: false
    lr_schedule: constant
  eval: {evaluator: {eval_freq: 0}}
