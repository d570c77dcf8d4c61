# The settings of RL Baselines3 Zoo. A smaller network with fewer updates is still hovering at this budget.
max_env_step: 100_000
env: {env_id: LunarLander-v3, collector_env_num: 1}
policy:
  type: dqn
  reward_norm: false
  compile: true
  random_collect_size: 1000
  model:
    encoder_hidden_size_list: [256, 256]
    head_layer_num: 0
    dueling: false
    activation: relu
    normalize_obs: false
  learn:
    update_per_collect: 16
    batch_size: 128
    learning_rate: 6.3e-4
    target_update_freq: 250
    double: false
    loss: huber
    lr_schedule: constant
  collect: {n_sample: 16}
  eval: {evaluator: {eval_freq: 20_000}}
  other:
    eps: {type: linear, start: 1.0, end: 0.1, decay: 12_000}
    replay_buffer: {replay_buffer_size: 50_000}
