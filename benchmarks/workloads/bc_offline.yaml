policy:
  type: bc
  dataset: data.npz
  reward_norm: false
  model:
    encoder_hidden_size_list: [256, 256]
    normalize_obs: false
    activation: relu
    share_encoder: true
    actor_head_layer_num: 0
    critic_head_layer_num: 0
  learn:
    batch_size: 256
    update_per_collect: 20
