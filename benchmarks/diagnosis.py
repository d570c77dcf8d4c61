"""How often the first finding of `rlpipe.diagnose` names a planted mistake, and how often a healthy run has a finding.

    python benchmarks/diagnosis.py FOLDER [--seed N] [--only NAME ...]

Runs that are already in FOLDER are diagnosed again without training.
"""

import argparse
import logging
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from diagnosis_user_envs import USER_CASES
from gymnasium import spaces
from own_units import tasks

import rlpipe


def keeping(env_id, entries):
    """An env that shows only some entries of its observation."""
    env = gymnasium.make(env_id)
    space = spaces.Box(-np.inf, np.inf, (len(entries),))
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[entries], space)


class StaleHeating(tasks.Heating):
    """`step` returns the array that `reset` filled."""

    def reset(self, **options):
        self.shown, info = super().reset(**options)
        return self.shown, info

    def step(self, action):
        return self.shown, *super().step(action)[1:]


class DeafReservoir(tasks.Reservoir):
    def step(self, action):
        return super().step(3)


class EndlessBattery(tasks.BatterySwitch):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, False, False, {}


def blind_cartpole():
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, np.zeros_like, env.observation_space)


class Bandit(gymnasium.Env):
    """One step with a noisy reward. With `context`, the observation says which arm is best."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)

    def __init__(self, context=True):
        self.context = context

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.means = np.float32(self.np_random.uniform(-1, 1, 3) if self.context else [0, 1, 0.3])
        return self.means * self.context, {}

    def step(self, action):
        return self.means * self.context, float(self.means[action] + self.np_random.normal()), True, False, {}


RATE, GAMMA, PPO_GAMMA = "policy.learn.learning_rate", "policy.discount_factor", "policy.collect.discount_factor"
RAW = {"policy.reward_norm": False, "policy.model.normalize_obs": False}

# name: the expected first finding, or None for a healthy run; the algorithm, the env, the steps, and other settings
CASES = {
    "huge_rate_ppo": ("updates_too_large", "ppo", "CartPole-v1", 12_000, {RATE: 0.1}),
    "huge_rate_crane": ("updates_too_large", "ppo", tasks.Crane, 12_000, {RATE: 0.03}),
    "no_target_network": (
        "diverged",
        "dqn",
        "CartPole-v1",
        8000,
        {"policy.learn.target_update_freq": 1, RATE: 0.01, "policy.learn.double": False},
    ),
    "no_discount": (
        "diverged",
        "dqn",
        tasks.Reservoir,
        8000,
        {GAMMA: 1.0, "policy.learn.target_update_freq": 2, **RAW},
    ),
    "tiny_rate": ("no_progress", "ppo", tasks.Autoscaler, 10_000, {RATE: 1e-7}),
    "sparse_car": ("no_reward", "dqn", "MountainCar-v0", 5000, {}),
    "ignored_action": ("actions_do_nothing", "ppo", DeafReservoir, 8000, {}),
    "stale_buffer": ("uninformative_observations", "ppo", StaleHeating, 10_000, {}),
    "zero_observation": ("uninformative_observations", "dqn", blind_cartpole, 4000, {}),
    "cartpole_no_velocity": ("hidden_state", "ppo", lambda: keeping("CartPole-v1", [0, 2]), 12_000, {}),
    "pendulum_no_velocity": ("hidden_state", "sac", lambda: keeping("Pendulum-v1", [0, 1]), 1600, {}),
    "myopic_battery": ("short_horizon", "dqn", tasks.BatterySwitch, 6000, {GAMMA: 0.3}),
    "myopic_crane": ("short_horizon", "ppo", tasks.Crane, 12_000, {PPO_GAMMA: 0.5}),
    "myopic_cartpole": ("short_horizon", "ppo", "CartPole-v1", 12_000, {PPO_GAMMA: 0.5}),
    "no_time_limit": ("endless_episodes", "ppo", EndlessBattery, 8000, {"env.max_evaluator_steps": 1000}),
    "cartpole_ppo": (None, "ppo", "CartPole-v1", 14_000, {}),
    "cartpole_dqn": (None, "dqn", "CartPole-v1", 10_000, {}),
    "frozen_lake": (None, "ppo", "FrozenLake-v1", 24_000, {}),
    "heating": (None, "ppo", tasks.Heating, 20_000, {}),
    "battery": (None, "dqn", tasks.BatterySwitch, 10_000, {}),
    "autoscaler": (None, "ppo", tasks.Autoscaler, 20_000, {}),
    "pricing": (None, "ppo", tasks.Pricing, 20_000, {}),
    "blackjack": (None, "ppo", "Blackjack-v1", 16_000, {}),
    "contextual_bandit": (None, "dqn", Bandit, 4000, {GAMMA: 0.0}),
    "plain_bandit": (None, "ppo", lambda: Bandit(context=False), 10_000, {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=[*CASES, *USER_CASES], default=[*CASES, *USER_CASES])
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    planted, healthy = [], []
    for name in args.only:
        expected, algorithm, env, steps, settings = (CASES | USER_CASES)[name]
        out = args.folder / f"{name}_{args.seed}"
        if not out.exists():
            overrides = {"policy.type": algorithm, **settings}
            if name in CASES:
                overrides["policy.eval.evaluator.eval_every_steps"] = steps // 3
            with suppress(rlpipe.RunError):  # a run that diverges is stopped
                rlpipe.train({}, env=env, steps=steps, seed=args.seed, out=out, overrides=overrides)
        began = time.process_time()
        codes = [finding.code for finding in rlpipe.diagnose(out, env=env).findings]
        is_right = codes[:1] == ([expected] if expected else [])
        (planted if expected else healthy).append(is_right)
        seconds = time.process_time() - began
        print(f"{name:22} {'right' if is_right else 'WRONG'} {seconds:4.1f} s  {', '.join(codes) or '-'}", flush=True)
    print(f"The first finding is right in {sum(planted)} of {len(planted)} runs with a planted mistake")
    print(f"{healthy.count(False)} of {len(healthy)} healthy runs have a finding")


if __name__ == "__main__":
    main()
