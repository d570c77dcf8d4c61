"""More cases for diagnosis.py: small envs and mistakes of a new user, written without sight of the checks."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Tank(gymnasium.Env):
    """Pump up to 40 litres a step, to hold a leaking tank at the level that is asked for."""

    observation_space = Box(0, 1000, (2,))
    action_space = Box(0, 40, (1,))

    def __init__(self, mistake=None):
        self.mistake = mistake

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.level, self.target = 0, self.np_random.uniform(100, 400), self.np_random.uniform(100, 300)
        self.first = np.float32([self.level, self.target])
        return self.first, {}

    def step(self, action):
        self.time += 1
        pumped = int(action[0] / 41) * 41 if self.mistake == "rounded to 0" else action[0]
        self.level += pumped - 0.1 * self.level + self.np_random.normal(0, 2)
        obs = self.first if self.mistake == "stale" else np.float32([self.level, self.target])
        return obs, -abs(self.level - self.target), False, self.time == 40 and self.mistake != "no end", {}


class Crane(gymnasium.Env):
    """Push a trolley left or right, to stop it at 0."""

    action_space = Discrete(3)

    def __init__(self, sees_speed=True):
        self.size = 2 if sees_speed else 1
        self.observation_space = Box(-np.inf, np.inf, (self.size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, self.np_random.uniform([-10, -1], [10, 1])
        return np.float32(self.state[: self.size]), {}

    def step(self, action):
        self.time += 1
        self.state[1] += 0.3 * (action - 1)
        self.state[0] += self.state[1]
        return np.float32(self.state[: self.size]), -min(abs(self.state[0]), 20), False, self.time == 40, {}


class Courier(gymnasium.Env):
    """Walk to a parcel on a grid."""

    action_space = Discrete(4)
    moves = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def __init__(self, size=6, mistake=None):
        self.size, self.mistake = size, mistake
        self.observation_space = Dict({"me": Box(0, size, (2,)), "parcel": Box(0, size, (2,))})

    def observe(self):
        return {"me": np.float32(self.me), "parcel": np.float32(self.parcel)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.me, self.parcel = 0, *self.np_random.integers(0, self.size, (2, 2))
        if self.mistake == "far":
            self.me, self.parcel = np.array([0, 0]), np.array([self.size - 1, self.size - 1])
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.me = np.clip(self.me + self.moves[action], 0, self.size - 1)
        arrived = bool((self.me == self.parcel).all())
        paid = self.me is self.parcel if self.mistake == "never paid" else arrived
        return self.observe(), 5.0 * paid, arrived, self.time == (80 if self.mistake == "far" else 20), {}


class Orchard(gymnasium.Env):
    """Pick the fruit for a little now, or pay to water it for a large harvest after 12 days."""

    observation_space = Box(0, 60, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.growth = 0
        return np.float32([0, 0]), {}

    def step(self, action):
        self.day += 1
        self.growth += int(action)
        reward = -1.0 if action else 1.0
        if self.day % 12 == 0:
            reward, self.growth = reward + 5 * self.growth, 0
        return np.float32([self.day % 12, self.growth]), reward, False, self.day == 36, {}


class Battery(gymnasium.Env):
    """Buy power when it is cheap, and sell it when it is dear."""

    observation_space = Box(0, 500, (2,))
    action_space = Discrete(3)

    def __init__(self, mistake=None):
        self.mistake = mistake

    def observe(self):
        self.price = self.np_random.uniform(20, 200)
        return np.zeros(2, np.float32) if self.mistake == "zeros" else np.float32([self.price, self.charge])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = self.charge = 0
        return self.observe(), {}

    def step(self, action):
        self.hour += 1
        order = {"buy": 1, "sell": -1}.get(action, self.hour % 2 * 2 - 1) if self.mistake == "names" else action - 1
        bought = np.clip(self.charge + order, 0, 4) - self.charge
        self.charge += bought
        reward = float(-bought * self.price)
        return self.observe(), reward, False, self.hour == 48, {}


class Adverts(gymnasium.Env):
    """Show one of three adverts to a visitor, whose age says which they are likely to click."""

    observation_space = Box(18, 78, (1,))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = self.np_random.uniform(18, 78)
        return np.float32([self.age]), {}

    def step(self, action):
        clicked = self.np_random.random() < (0.6 if action == (self.age - 18) // 20 else 0.1)
        return np.float32([self.age]), 0.02 * clicked, True, False, {}


class Shower(gymnasium.Env):
    """Set the tap, whose water takes `delay` more steps to arrive, to reach the temperature that is asked for."""

    observation_space = Box(-100, 150, (2,))
    action_space = Box(-3, 3, (1,))

    def __init__(self, delay=0):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.pipe = 0, [0.0] * self.delay
        self.water, self.wanted = self.np_random.uniform(25, 45, 2)
        return np.float32([self.water, self.wanted]), {}

    def step(self, action):
        self.time += 1
        self.pipe.append(action[0])
        self.water += self.pipe.pop(0)
        return np.float32([self.water, self.wanted]), -abs(self.water - self.wanted), False, self.time == 30, {}


def kwargs(**arguments):
    return {"env.kwargs": arguments}


# name: the expected first finding, or None for a healthy run; the algorithm, the env, the steps, and other settings
USER_CASES = {
    "tank_stale": ("uninformative_observations", "ppo", Tank, 30_000, kwargs(mistake="stale")),
    "battery_zeros": ("uninformative_observations", "dqn", Battery, 10_000, kwargs(mistake="zeros")),
    "tank_rounded": ("actions_do_nothing", "sac", Tank, 2_000, kwargs(mistake="rounded to 0")),
    "battery_names": ("actions_do_nothing", "ppo", Battery, 30_000, kwargs(mistake="names")),
    "tank_no_end": (
        "endless_episodes",
        "ppo",
        Tank,
        20_000,
        kwargs(mistake="no end") | {"env.max_evaluator_steps": 500},
    ),
    "courier_unpaid": ("no_reward", "dqn", Courier, 8_000, kwargs(mistake="never paid")),
    "courier_far": ("no_reward", "ppo", Courier, 20_000, kwargs(size=30, mistake="far")),
    "crane_no_speed": ("hidden_state", "ppo", Crane, 40_000, kwargs(sees_speed=False)),
    "shower_delay": ("hidden_state", "td3", Shower, 2_500, kwargs(delay=3)),
    "orchard_myopic_dqn": ("short_horizon", "dqn", Orchard, 10_000, {"policy.discount_factor": 0.3}),
    "orchard_myopic_ppo": ("short_horizon", "ppo", Orchard, 30_000, {"policy.collect.discount_factor": 0.5}),
    "crane_fast_ppo": ("updates_too_large", "ppo", Crane, 30_000, {"policy.learn.learning_rate": 0.1}),
    "courier_fast_impala": ("updates_too_large", "impala", Courier, 30_000, {"policy.learn.learning_rate": 0.3}),
    "tank_fast_ddpg": (
        "diverged",
        "ddpg",
        Tank,
        2_500,
        {"policy.learn.learning_rate": 1.0, "policy.learn.target_theta": 1.0},
    ),
    "crane_slow_ppo": ("no_progress", "ppo", Crane, 30_000, {"policy.learn.learning_rate": 1e-8}),
    "tank_ppo": (None, "ppo", Tank, 40_000, {}),
    "tank_sac": (None, "sac", Tank, 2_500, {}),
    "crane_ppo": (None, "ppo", Crane, 40_000, {}),
    "crane_dqn": (None, "dqn", Crane, 12_000, {}),
    "courier_ppo": (None, "ppo", Courier, 30_000, {}),
    "orchard_dqn": (None, "dqn", Orchard, 10_000, {}),
    "battery_ppo": (None, "ppo", Battery, 40_000, {}),
    "battery_pqn": (None, "pqn", Battery, 40_000, {}),
    "adverts_ppo": (None, "ppo", Adverts, 15_000, {}),
    "shower_td3": (None, "td3", Shower, 2_500, {}),
}
