"""Train CartPole-v1 with the RL Baselines3 Zoo's PPO settings, under `cartpole_ppo`'s stopping rule. Usage: SEED"""

import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

if __name__ == "__main__":
    seed = int(sys.argv[1])
    torch.set_num_threads(1)
    solved = StopTrainingOnRewardThreshold(475)
    envs = make_vec_env("CartPole-v1", 5, seed=1000 + seed)
    evaluation = EvalCallback(envs, solved, n_eval_episodes=10, eval_freq=2048 // 8, verbose=0)
    agent = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=seed,
    )
    agent.learn(100_000, evaluation)
    print("Solved" if evaluation.best_mean_reward >= 475 else "Finished", f"after {agent.num_timesteps:,} env steps")
