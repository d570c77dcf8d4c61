# PPO with an exploration bonus. Without it, every step costs 1 wherever it leads, so nothing points to the flag.
max_env_step: 400_000
env: {env_id: MountainCar-v0, collector_env_num: 8}
policy:
  type: ppo
  reward_norm: false
  recompute_adv: false
  rnd_exploration: {weight: 0.1, update_per_collect: 2}
  model: {normalize_obs: false}
  learn: {epoch_per_collect: 5, batch_size: 128, learning_rate: 1.0e-3, lr_schedule: linear, entropy_weight: 0.0}
  collect: {n_sample: 1024}
