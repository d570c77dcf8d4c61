max_env_step: 1_000_000
env: {env_id: LunarLander-v3}
policy:
  type: ppo
  eval: {evaluator: {eval_every_steps: 100_000}}
