policy:
  type: cql
  dataset: data.npz
  model: {encoder_hidden_size_list: [256, 256]}
  learn: {batch_size: 256, num_actions: 3, update_per_collect: 20}
