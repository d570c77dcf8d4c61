max_env_step: 300_000
env: {env_id: CartPole-v1, collector_env_num: 16, stop_value: 475}
policy:
  type: pqn
  model: {normalize_obs: false}
  reward_norm: false
  learn: {learning_rate: 1.0e-3, lr_schedule: linear}
  collect: {gae_lambda: 0.9}
  eval: {evaluator: {eval_freq: 160}}
  other: {eps: {decay: 30_000}}
