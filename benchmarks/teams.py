"""rlpipe's own time for each agent step under MAPPO and IPPO, as a multiple of single-agent PPO's.

Every run has 240 streams, the same networks and the same updates, on envs that do next to nothing. The time that the
bare envs take is subtracted.
"""

import logging
import tempfile
import time
from functools import partial
from statistics import median

import gymnasium
import numpy as np
from gymnasium import spaces

import rlpipe

STREAMS, STEPS, LENGTH = 240, 32, 25
OBSERVATIONS, ACTIONS, OBS = spaces.Box(-1, 1, (18,)), spaces.Discrete(5), np.zeros(18, np.float32)


class Single(gymnasium.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return OBS, {}

    def step(self, action):
        self.count += 1
        return OBS, float(action == 0), False, self.count == LENGTH, {}


class Team:
    def __init__(self, size):
        self.possible_agents = [f"agent_{index}" for index in range(size)]

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def state(self):
        return OBS

    def reset(self, seed=None, options=None):
        self.count, self.agents = 0, self.possible_agents
        return dict.fromkeys(self.agents, OBS), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.count += 1
        rewards = {agent: float(action == 0) for agent, action in actions.items()}
        terminated, truncated = dict.fromkeys(actions, False), dict.fromkeys(actions, self.count == LENGTH)
        self.agents = [] if self.count == LENGTH else self.agents
        return dict.fromkeys(actions, OBS), rewards, terminated, truncated, {agent: {} for agent in actions}


def bare_seconds(env, action):
    began = time.perf_counter()
    for _ in range(200):
        env.reset()
        for _ in range(LENGTH):
            env.step(action)
    return (time.perf_counter() - began) / (200 * LENGTH)


def microseconds(algo, size=1):
    """For each agent step, over the last 10 of 20 iterations."""
    make, envs, laps = Single if algo == "ppo" else partial(Team, size), STREAMS // size, []
    policy = {"type": algo, "compile": True, "reward_norm": True, "eval": {"evaluator": {"eval_freq": 0}}}
    policy |= {"collect": {"n_sample": envs * STEPS}, "learn": {"batch_size": 256, "epoch_per_collect": 5}}
    policy["model"] = {"encoder_hidden_size_list": [128, 128], "activation": "tanh"}
    if algo == "ppo":
        policy["model"] |= {"share_encoder": False, "actor_head_layer_num": 0, "critic_head_layer_num": 0}
        policy["recompute_adv"] = False
    config = {"env": {"collector_env_num": envs}, "policy": policy, "checkpoint": {"train_freq": 0}}
    with tempfile.TemporaryDirectory() as out:
        timer = [lambda ctx: laps.append(time.perf_counter())]
        rlpipe.train(config, env=make, steps=20 * envs * STEPS, out=out, middleware=timer)
    env, choice = make(), np.int64(1)
    bare = bare_seconds(env, choice if algo == "ppo" else dict.fromkeys(env.possible_agents, choice)) / size
    return 1e6 * (median(np.diff(laps[-11:])) / (STREAMS * STEPS) - bare)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    cases = [(algo, size) for algo in ("mappo", "ippo") for size in (3, 10, 30)]
    rounds = [[microseconds("ppo"), *(microseconds(*case) for case in cases)] for _ in range(3)]
    print(f"ppo: {median(each[0] for each in rounds):.1f} microseconds")
    for column, (algo, size) in enumerate(cases, 1):
        ratios = [each[column] / each[0] for each in rounds]
        print(f"{algo} with {size} agents: {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
