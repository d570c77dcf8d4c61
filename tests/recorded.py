"""Small datasets with D4RL's columns."""

import gymnasium
import numpy as np

from rlpipe.config import compile_config
from rlpipe.framework.middleware import dataset_loader
from rlpipe.policy.registry import algorithm
from tests.kit import run

NAMES = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"


def random_play(env_id, steps=200, limit=20, act=None):
    env, rows = gymnasium.make(env_id, max_episode_steps=limit), []
    obs = env.reset(seed=0)[0]
    env.action_space.seed(0)
    for _ in range(steps):
        action = act(obs) if act else env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated, next_obs))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))


def two_episodes(**changes):
    """Of the counter env: 3 steps and a time limit, then 2 steps and a termination. A change to None drops a column."""
    columns = {
        "observations": np.array([[0], [1], [2], [0], [1]], np.float32),
        "next_observations": np.array([[1], [2], [3], [1], [2]], np.float32),
        "actions": np.array([0, 1, 1, 0, 1]),
        "rewards": np.ones(5, np.float32),
        "terminals": np.array([False, False, False, False, True]),
        "timeouts": np.array([False, False, True, False, False]),
    }
    return {name: column for name, column in (columns | changes).items() if column is not None}


def loaded(dataset, env="tests.toys:Counter-v0", algo="bc", frame_stack=None, **policy):
    """The loader, once it has filled its buffer."""
    settings = {"type": algo, "dataset": dataset, "learn": {"batch_size": 1}, **policy}
    section = {key: value for key, value in {"env_id": env, "frame_stack": frame_stack}.items() if value}
    cfg = compile_config({"env": section, "policy": settings})
    loader = dataset_loader(cfg, algorithm(cfg.policy.type)(cfg.policy))
    run(loader)
    return loader


def rows_of(loader, **options):
    """Every row of its buffer, in order."""
    return loader.buffer.take(np.arange(len(loader.buffer)), **{"nstep": 1, "gamma": 1.0, **options})
