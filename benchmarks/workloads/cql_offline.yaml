policy:
  type: cql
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
    num_actions: 3
    alpha: 1.0
    min_q_weight: 1.0
    penalty_temperature: 1.0
    bounded_penalty: false
    bc_weight: 0.0
