policy:
  type: iql
  dataset: data.npz
  model: {encoder_hidden_size_list: [256, 256]}
  learn: {batch_size: 256, update_per_collect: 20}
