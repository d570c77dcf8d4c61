"""How each run under `0.1/` and `0.2/` was made, and what is measured on it. `make.py` and the tests share this."""

import importlib
import os
import shutil
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np

import rlpipe
from rlpipe.config import load_config
from rlpipe.run import Run
from rlpipe.run.snapshot import slots
from tests.run.format1 import user_code

HERE = Path(__file__).parent
DATASET = HERE / "pendulum.npz"
STEPS, MORE_STEPS = 128, 224
UPDATES, MORE_UPDATES = 24, 40

_COMMON = {
    "checkpoint": {"train_freq": 0},
    "metrics": {"every_steps": 40},
    "env": {"env_id": "CartPole-v1", "collector_env_num": 2, "evaluator_env_num": 1, "n_evaluator_episode": 2},
    "policy": {
        "num_threads": 1,
        "model": {"encoder_hidden_size_list": [8]},
        "learn": {"batch_size": 8, "learning_rate": 0.01},
        "collect": {"n_sample": 16},
        "eval": {"evaluator": {"eval_freq": 6}},
    },
}
_PENDULUM = {"env.env_id": "Pendulum-v1", "env.kwargs": {"max_episode_steps": 30}}
_PPO = {"policy.type": "ppo", "policy.learn.epoch_per_collect": 1}
_REPLAY = {"policy.random_collect_size": 32, "policy.learn.update_per_collect": 2}
_REPLAY |= {"policy.other.replay_buffer.replay_buffer_size": 150}
_DQN = {"policy.type": "dqn", **_REPLAY, "policy.learn.target_update_freq": 5, "policy.other.eps.decay": 300}
_RND = {"policy.rnd_exploration": {"weight": 0.5, "hidden_size_list": [8], "batch_size": 8, "update_per_collect": 1}}
_STALL = {"env.env_id": f"{__package__}.user_code:Stall", "env.info_keys": {"cost": "sum"}}
_PRIORITIES = {"policy.priority": True, "policy.nstep": 3, "policy.other.replay_buffer.max_use": 4}

CASES = {
    "ppo": _PPO | _PENDULUM | {"policy.model.normalize_obs": True, "policy.reward_norm": True},
    "priorities": _DQN | _PRIORITIES,
    "script": _DQN | {"env.env_id": None, "policy.model.obs_shape": 4, "policy.model.action_shape": 2},
    "collectors": _DQN,
    "begun_in_0_1": _DQN | _PRIORITIES,
    "offline": _PENDULUM | {"policy.type": "iql", "policy.eval.evaluator.eval_freq": 10},
    "mappo": {
        "policy.type": "mappo",
        "policy.learn.epoch_per_collect": 1,
        "env.env_id": f"{__package__}.user_team:Pair",
    },
    "overlapped": _PPO | {"async_mode": True},
    "overlapped_sac": _PENDULUM | _REPLAY | {"policy.type": "sac", "async_mode": True},
    "hindsight": _DQN | {"policy.her": True, "env.env_id": f"{__package__}.user_code:Bits"},
    "own_algorithm": {"policy.type": f"{__package__}.user_algorithm:Annealed", "policy.eval.evaluator.eval_freq": 3},
    "rnd_ppo": _PPO | _RND,
    "rnd_dqn": _DQN | _RND,
    "episodes": _DQN | {"policy.collect.whole_episodes": True, "policy.collect.n_episode": 2},
    "curriculum": _PPO | _STALL,
    "overlapped_infos": _PPO | _STALL | {"async_mode": True},  # its snapshot holds episodes with their infos
}
RELEASES = {"0.1": ["priorities", "script", "collectors"], "0.2": list(CASES)}


def config(name):
    return load_config(_COMMON, {"exp_name": name, **CASES[name]})


def arguments(name, further=False):
    """The budget, and the other arguments that both `train` and `resume` take."""
    if name == "offline":
        return {"dataset": DATASET, "updates": MORE_UPDATES if further else UPDATES}
    budget = {"steps": MORE_STEPS if further else STEPS}
    return budget | {"middleware": [user_code.curriculum]} if name == "curriculum" else budget


def train(name):
    """Make the run in the folder `name`."""
    if name == "script":
        user_code.script({**config(name), "max_env_step": STEPS})
    elif name == "begun_in_0_1":  # so that its folder has files of both releases
        shutil.copytree(HERE / "0.1" / "priorities", name, ignore=shutil.ignore_patterns("expected.json"))
        rlpipe.resume(name, steps=STEPS + 16)
    else:
        rlpipe.train(config(name), out=name, collectors=int(name == "collectors"), **arguments(name))


def resume(name):
    if name == "script":
        with mock.patch.dict(os.environ, RLPIPE_RESUME=name):
            user_code.script({**config(name), "max_env_step": MORE_STEPS})
    else:
        rlpipe.resume(name, **arguments(name, further=True))


def observations(name):
    """Six fixed observations, or dicts of them by agent."""
    module, _, kind = (config(name).env.env_id or "CartPole-v1").rpartition(":")
    env = getattr(importlib.import_module(module), kind)() if module else gymnasium.make(kind)
    found = [env.reset(seed=seed)[0] for seed in range(6)]
    return [30 * each for each in found] if kind == "CartPole-v1" else found  # its first ones are all near 0


def weight_sum(policy):
    """Of the tensors that format 1 had. A normaliser's shift and scale came later, and show in the actions."""
    weights = policy.policy.weights()
    return sum(x.double().abs().sum().item() for name, x in weights.items() if not name.endswith((".shift", ".scale")))


def behaviour(name):
    """What the stored weights do."""
    found = {}
    if hasattr(rlpipe, "evaluate"):  # 0.1 had only the command
        found["returns"] = rlpipe.evaluate(name, episodes=3, checkpoint="last").returns
    for checkpoint in ("best", "last"):
        policy = rlpipe.load_policy(name, checkpoint=checkpoint)
        actions = [policy.act(each) for each in observations(name)]
        found[f"{checkpoint} actions"] = numbers(actions)
        found[f"{checkpoint} weights"] = weight_sum(policy)
    return found


def progress(name):
    """How far the run has come, by its summary, its metrics and its newest snapshot."""
    run = Run.open(name)
    found = {key: run.summary[key] for key in ("env_step", "train_iter", "best_eval_return")}
    for metric in ("episode_return", "eval_return", "episode_info/cost"):
        found[metric] = [row[metric] for row in run.metrics if metric in row]
    newest = max((slot for slot in slots(run.path, 0) if slot.path.exists()), key=lambda slot: slot.label()["serial"])
    states = list(dicts(newest.read()))
    found["optimiser steps"] = sorted(each["steps"] for each in states if {"steps", "mean"} <= each.keys())
    found["replay rows"] = [each["stop"] for each in states if {"stop", "capacity"} <= each.keys()]
    return found


def numbers(value):
    """The numbers in nested lists, dicts and arrays."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return [number for each in value for number in numbers(each)]
    return np.ravel(value).tolist()


def dicts(state):
    if isinstance(state, dict):
        yield state
        for each in state.values():
            yield from dicts(each)
