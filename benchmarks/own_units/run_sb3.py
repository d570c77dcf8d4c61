"""Print the score of Stable-Baselines3's default settings on one task. Usage: ALGO TASK STEPS SEED [--normalize]"""

import sys

import scoring
import stable_baselines3
import tasks
import torch
from gymnasium.spaces import Dict
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

if __name__ == "__main__":
    algo, name, steps, seed, *flags = sys.argv[1:]
    torch.set_num_threads(1)
    task, normalizes = getattr(tasks, name), "--normalize" in flags
    envs = VecNormalize(DummyVecEnv([task])) if normalizes else DummyVecEnv([task])
    network = "MultiInputPolicy" if isinstance(task.observation_space, Dict) else "MlpPolicy"
    agent = getattr(stable_baselines3, algo.upper())(network, envs, seed=int(seed)).learn(int(steps))

    def act(obs):
        return agent.predict(envs.normalize_obs(obs) if normalizes else obs, deterministic=True)[0]

    print(scoring.score(task, act))
