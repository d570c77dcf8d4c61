max_env_step: 200_000
env: {env_id: CartPole-v1, collector_env_num: 8, stop_value: 475}
policy:
  type: ppg
  reward_norm: false
  model:
    encoder_hidden_size_list: [64, 64]
    activation: tanh
    actor_head_layer_num: 0
    critic_head_layer_num: 0
    normalize_obs: false
  learn:
    update_per_collect: 10
    batch_size: 128
    learning_rate: 1.0e-3
    adv_norm: true
    aux_freq: 10
    aux_train_epoch: 1
  collect: {n_sample: 256, discount_factor: 0.98, gae_lambda: 0.9}
  eval: {evaluator: {eval_freq: 80}}
  other:
    replay_buffer:
      policy: {replay_buffer_size: 256, max_use: 10}
      value: {replay_buffer_size: 1024, max_use: 100}
