"""Score the offline algorithms on a heuristic's episodes, alone and with as many random ones."""

import argparse
import logging
import tempfile

import gymnasium
import numpy as np
import tasks
from scoring import bounds, score

import rlpipe

EPISODES = 50
FIRST_SEED = 1000  # beyond those that `score` plays
COLUMNS = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"


class Pendulum(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))

    @staticmethod
    def heuristic(obs):
        """Pump energy, and balance near the top."""
        cos, sin, speed = obs
        torque = -10 * np.arctan2(sin, cos) - 2 * speed if cos > 0.85 else -(speed**2 / 2 + 15 * (cos - 1)) * speed
        return np.float32([np.clip(torque, -2, 2)])


TASKS = {task.__name__: task for task in (Pendulum, *tasks.CONTINUOUS, tasks.BatterySwitch, tasks.Maintenance)}


def record(env, act, first_seed):
    rows = []
    for seed in range(first_seed, first_seed + EPISODES):
        obs, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            action = act(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, terminated, truncated, next_obs))
            obs, is_over = next_obs, terminated or truncated
    return rows


def datasets(task):
    env = task()
    env.action_space.seed(0)
    expert = record(env, task.heuristic, FIRST_SEED)
    random = record(env, lambda obs: env.action_space.sample(), FIRST_SEED + EPISODES)
    for name, rows in (("expert", expert), ("mixed", expert + random)):
        yield name, dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def train_and_score(task, algo, dataset, seed, options):
    model = {"encoder_hidden_size_list": options.layers} if options.layers else {}
    policy = {"type": algo, "model": model, "compile": True, "num_threads": 1, "eval": {"evaluator": {"eval_freq": 0}}}
    config = {"seed": seed, "policy": policy}
    with tempfile.TemporaryDirectory() as folder:
        run = rlpipe.train(config, env=task, dataset=dataset, updates=options.updates, out=folder)
        return score(task, rlpipe.load_policy(run, checkpoint="last").act)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--layers", type=int, nargs="+", help="the networks' widths; left out, the defaults")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    for task in map(TASKS.get, options.tasks):
        print("{} scores 0 at a return of {:.4g}, and 1 at {:.4g}".format(task.__name__, *bounds(task)))
        algorithms = ("bc", "cql", "iql", "td3bc") if task().action_space.shape else ("bc", "cql")
        for name, dataset in datasets(task):
            for algo in algorithms:
                scores = [train_and_score(task, algo, dataset, seed, options) for seed in range(options.seeds)]
                print(task.__name__, name, algo, *(f"{each:.2f}" for each in scores), flush=True)


if __name__ == "__main__":
    main()
