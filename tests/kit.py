"""Configs and pipelines small enough to train in milliseconds."""

from functools import partial

import torch

from rlpipe.config import compile_config, load_config
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import Task
from rlpipe.policy.base import algorithm
from rlpipe.utils import set_pkg_seed
from tests.toys import Counter


def settings(algo="dqn", overrides=None):
    """Two counter envs, 8 transitions a collection, and one update after each."""
    policy = {
        "type": algo,
        "model": {"encoder_hidden_size_list": [8]},
        "collect": {"n_sample": 8},
        "learn": {"batch_size": 8, "epoch_per_collect" if algo == "ppo" else "update_per_collect": 1},
    }
    env = {"env_id": "tests.toys:Counter-v0", "collector_env_num": 2, "evaluator_env_num": 2, "n_evaluator_episode": 2}
    return load_config({"env": env, "policy": policy}, overrides)


def build(algo="dqn", overrides=None):
    cfg = compile_config(settings(algo, overrides))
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
