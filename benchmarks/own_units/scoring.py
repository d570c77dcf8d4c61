"""A task's score: 0 for the better of random and idle play, and 1 for its heuristic."""

from functools import cache

import numpy as np

EPISODES = 50


def mean_return(task, act):
    """The mean return of `act`, a function from an observation to an action. Every policy gets the same seeds."""
    env, total = task(), 0.0
    for seed in range(EPISODES):
        obs, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total += reward
            is_over = terminated or truncated
    return total / EPISODES


@cache
def bounds(task):
    """The returns that score 0 and 1."""
    space = task().action_space
    space.seed(0)
    idle = np.clip(np.zeros(space.shape, space.dtype), space.low, space.high) if space.shape else 0
    floor = max(mean_return(task, lambda obs: space.sample()), mean_return(task, lambda obs: idle))
    return floor, mean_return(task, task.heuristic)


def score(task, act):
    floor, top = bounds(task)
    return (mean_return(task, act) - floor) / (top - floor)
