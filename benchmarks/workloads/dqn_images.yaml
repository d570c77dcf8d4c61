# Default DQN, and so a small convolutional model, on images of 40x60.
env: {env_id: "catch:Catch-v0"}
policy:
  type: dqn
  eval: {evaluator: {eval_freq: 0}}
