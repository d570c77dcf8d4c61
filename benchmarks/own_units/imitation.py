"""Score DAgger, GAIL, fine-tuning from a clone, and a cost limit: `python benchmarks/own_units/imitation.py`.

Nothing is set but the budget. A score of 0 is random or idle play, and 1 is the task's heuristic, which is the expert.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import offline
import scoring
import tasks
from gymnasium import spaces

import rlpipe

UNEVALUATED = {"policy.eval.evaluator.eval_freq": 0}
FINE_TUNING = {"ppo": 100_000, "dqn": 30_000, "sac": 10_000}
EVALUATIONS = 10


class Docking(gymnasium.Env):
    """A boat must reach a berth slowly, in a current. In metres and newtons. The episode ends when it has docked."""

    THRUST, MASS = 2000.0, 1000.0
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-THRUST, THRUST, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.speed, self.place = 0, np.zeros(2), self.np_random.uniform(-100, 100, 2)
        return np.float32([*self.place, *self.speed]), {}

    def step(self, action):
        self.time += 1
        self.speed = 0.95 * self.speed + action / self.MASS + self.np_random.normal(0, 0.05, 2)
        self.place = self.place + self.speed
        docked = bool(np.hypot(*self.place) < 5 and np.hypot(*self.speed) < 2)
        return np.float32([*self.place, *self.speed]), -1.0, docked, self.time == 100, {}

    @classmethod
    def heuristic(cls, obs):
        """Proportional-derivative control."""
        return np.clip(-100 * obs[:2] - 500 * obs[2:], -cls.THRUST, cls.THRUST)


class WornBattery(tasks.Battery):
    """Each kWh that goes in or out wears the battery."""

    LIMIT = 15_000

    def step(self, action):
        before = self.charge
        *outcome, _ = super().step(action)
        return *outcome, {"cost": abs(self.charge - before)}


def demonstrations(task, episodes, seed):
    env, rows = task(), []
    for number in range(episodes):
        obs, is_over = env.reset(seed=1000 * (seed + 1) + number)[0], False
        while not is_over:
            action = task.heuristic(obs)
            next_obs, _, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, 0.0, terminated, truncated, next_obs))
            obs, is_over = next_obs, terminated or truncated
    names = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def train(algo, task, seed, folder, overrides, **options):
    return rlpipe.train(
        {"policy": {"type": algo}}, env=task, seed=seed, out=Path(folder, algo), overrides=overrides, **options
    )


def final_score(task, run):
    return scoring.score(task, rlpipe.load_policy(run, checkpoint="last").act)


def clone(task, seed, folder):
    return train("bc", task, seed, folder, UNEVALUATED, dataset=demonstrations(task, 10, seed), updates=4000)


def dagger(task, seed, folder, overrides):
    run = train("dagger", task, seed, folder, UNEVALUATED | {"policy.expert": task.heuristic} | overrides, steps=20_000)
    return f"{final_score(task, run):.2f} (bc {final_score(task, clone(task, seed, folder)):.2f})"


def gail(task, seed, folder, overrides):
    data = demonstrations(task, 10, seed)
    run = train("gail", task, seed, folder, UNEVALUATED | overrides, dataset=data, steps=300_000)
    return f"{final_score(task, run):.2f}"


def fine_tune(algo, task, seed, folder, overrides):
    """The clone's score, then the lowest and the last of `EVALUATIONS` during the run, all on the same episodes."""
    source, scores, steps = clone(task, seed, folder), [], FINE_TUNING[algo]

    def evaluate(ctx):
        if ctx.env_step >= len(scores) * steps / EVALUATIONS:
            setup = rlpipe.framework.current_task().setup
            scores.append(scoring.score(task, rlpipe.TrainedPolicy(setup.policies[0], setup.description).act))

    options = {"init_from": source, "steps": steps, "middleware": [evaluate]}
    scores.append(final_score(task, train(algo, task, seed, folder, UNEVALUATED | overrides, **options)))
    return f"{final_score(task, source):.2f}, {min(scores):.2f}, {scores[-1]:.2f}"


def limited(algo, steps, task, seed, folder, overrides):
    """The return and the cost of the default weights, on fresh episodes."""
    run = train(algo, task, seed, folder, {"policy.constraints": {"cost": task.LIMIT}} | overrides, steps=steps)
    result = rlpipe.evaluate(run, episodes=200, seed=1000)
    return f"{result.mean_return:,.6g} at a cost of {result.info['cost']:,.0f}"


MEASURES = {
    "dagger": dagger,
    "gail": gail,
    **{f"{algo}-from-bc": partial(fine_tune, algo) for algo in FINE_TUNING},
    "ppo-limited": partial(limited, "ppo", 300_000),
    "sac-limited": partial(limited, "sac", 20_000),
}
CASES = {
    "dagger": [offline.Pendulum, tasks.Crane, tasks.Maintenance],
    "gail": [tasks.Heating, tasks.Maintenance, Docking],
    "ppo-from-bc": [tasks.Battery],
    "sac-from-bc": [tasks.Battery],
    "dqn-from-bc": [tasks.BatterySwitch],
    "ppo-limited": [WornBattery],
    "sac-limited": [WornBattery],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int)
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    for name in args.measures:
        for task in CASES[name]:
            for seed in args.seeds:
                with tempfile.TemporaryDirectory() as scratch:
                    print(f"{name} {task.__name__} {seed}: {MEASURES[name](task, seed, scratch, {})}", flush=True)
