policy:
  type: td3bc
  dataset: data.npz
  model: {encoder_hidden_size_list: [256, 256], normalize_obs: false}
  learn: {batch_size: 256, update_per_collect: 20}
