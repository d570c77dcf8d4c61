policy:
  type: bc
  dataset: data.npz
  model: {encoder_hidden_size_list: [256, 256], actor_head_layer_num: 0, critic_head_layer_num: 0}
  learn: {batch_size: 256, update_per_collect: 20}
