max_env_step: 800_000
env: {env_id: "pettingzoo:mpe2.simple_spread_v4", collector_env_num: 32, evaluator_env_num: 20, n_evaluator_episode: 100}
policy:
  type: mappo
  model: {normalize_obs: false}
  learn: {batch_size: 400, learning_rate: 3.0e-3, lr_schedule: linear, entropy_weight: 0.02, kl_guard: null}
  collect: {n_sample: 1600, discount_factor: 0.9, gae_lambda: 0.7}
  eval: {evaluator: {eval_every_steps: 100_000}}
