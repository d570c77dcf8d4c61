"""Configs and pipelines small enough to train in milliseconds."""

from functools import partial

import gymnasium
import torch

import rlpipe
from rlpipe.config import compile_config, load_config
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import Task
from rlpipe.policy.registry import algorithm
from rlpipe.utils import set_pkg_seed
from tests.toys import Counter

UNSCALED = {"policy.reward_norm": False, "policy.model.normalize_obs": False}


def settings(algo="dqn", overrides=None):
    """Two counter envs, 8 transitions a collection, and one update after each. The budget changes no schedule."""
    policy = {
        "type": algo,
        "model": {"encoder_hidden_size_list": [8]},
        "collect": {"n_sample": 8},
        "learn": {"batch_size": 8, "epoch_per_collect" if algo == "ppo" else "update_per_collect": 1},
    }
    policy["learn"]["lr_schedule"] = "constant"
    if algo in ("dqn", "c51", "iqn"):
        policy["other"] = {"eps": {"decay": 10_000}}
    env = {"env_id": "tests.toys:Counter-v0", "collector_env_num": 2, "evaluator_env_num": 2, "n_evaluator_episode": 2}
    return load_config({"env": env, "policy": policy}, overrides)


def build(algo="dqn", overrides=None):
    """A config and its policy, which learns in the env's own units, so that its numbers can be worked out by hand."""
    cfg = compile_config(settings(algo, UNSCALED | (overrides or {})))
    set_pkg_seed(cfg.seed)
    return cfg, algorithm(algo)(cfg.policy)


def counters(*lengths):
    return SerialEnvManager([partial(Counter, length) for length in lengths])


def run(*middleware, steps=1):
    """Run a pipeline in a task of its own, and return the context of each iteration."""
    contexts = []
    with Task().start() as task:
        for each in middleware:
            task.use(each)
        task.use(contexts.append)
        task.run(steps)
    return contexts


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def mean_return(run, checkpoint=None, episodes=5):
    """What `load_policy` scores on CartPole. Untrained weights get about 10, and random play 22."""
    policy, env, total = rlpipe.load_policy(run, checkpoint=checkpoint), gymnasium.make("CartPole-v1"), 0
    for seed in range(episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            total, ended = total + reward, terminated or truncated
    return total / episodes
