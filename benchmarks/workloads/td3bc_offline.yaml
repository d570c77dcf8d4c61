policy:
  type: td3bc
  dataset: data.npz
  reward_norm: false
  model:
    encoder_hidden_size_list: [256, 256]
    normalize_obs: false
  learn:
    batch_size: 256
    update_per_collect: 20
    target_theta: 0.005
    scale_by_variance: false
    alpha: 2.5
