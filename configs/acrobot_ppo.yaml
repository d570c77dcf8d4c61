max_env_step: 200_000
env: {env_id: Acrobot-v1}
policy:
  type: ppo
  eval: {evaluator: {eval_every_steps: 40_000}}
