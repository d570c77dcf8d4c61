"""Small control problems in their own units, as people write them. Each has a simple `heuristic` to compare with."""

import math

import gymnasium
import numpy as np
from gymnasium import spaces


class Battery(gymnasium.Env):
    """A grid battery trades on an hourly market for four days. In kWh, dollars per MWh, and dollars.

    It shows the charge, the price and the hour. It takes the power, which is positive for charging.
    """

    CAPACITY, POWER, EFFICIENCY = 4000.0, 1000.0, 0.92
    observation_space = spaces.Box(np.float32([0, -500, 0]), np.float32([CAPACITY, 1000, 23]))
    action_space = spaces.Box(-POWER, POWER, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.shock = 0, self.np_random.uniform(0, self.CAPACITY / 2), 0.0
        return self.observe(), {}

    def observe(self):
        self.price = 80 - 40 * math.cos(2 * math.pi * (self.hour - 4) / 24) + self.shock
        return np.float32([self.charge, self.price, self.hour % 24])

    def step(self, action):
        stored = min(max(float(action[0]), -self.charge), self.CAPACITY - self.charge)
        bought = stored / self.EFFICIENCY if stored > 0 else stored * self.EFFICIENCY
        profit = -bought * self.price / 1000
        self.charge += stored
        self.hour += 1
        self.shock = 0.7 * self.shock + 8 * self.np_random.standard_normal()
        return self.observe(), profit, False, self.hour == 96, {}

    @classmethod
    def heuristic(cls, obs):
        """Buy below 55 dollars, and sell above 105."""
        return np.float32([cls.POWER if obs[1] < 55 else -cls.POWER if obs[1] > 105 else 0])


class Heating(gymnasium.Env):
    """A room is heated for two days, in steps of half an hour. In kelvin, watts and thousands of dollars.

    It shows the inside and outside temperatures and the wanted one, which is lower at night.
    """

    POWER = 6000.0
    observation_space = spaces.Box(230, 330, (3,))
    action_space = spaces.Box(0, POWER, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.inside, self.season = 0, self.np_random.uniform(287, 295), self.np_random.uniform(270, 283)
        return self.observe(), {}

    def observe(self):
        hour = self.time / 2 % 24
        self.outside = self.season - 4 * math.cos(2 * math.pi * (hour - 3) / 24)
        self.wanted = 294.0 if 7 <= hour < 22 else 290.0
        return np.float32([self.inside, self.outside, self.wanted])

    def step(self, action):
        power = float(action[0])
        self.inside += (power - 150 * (self.inside - self.outside)) / 2000 + 0.1 * self.np_random.standard_normal()
        cost = 1e-4 * power + 0.3 * abs(self.inside - self.wanted)
        self.time += 1
        return self.observe(), -cost / 1000, False, self.time == 96, {}

    @classmethod
    def heuristic(cls, obs):
        """Replace the heat that is lost, with proportional control on top."""
        inside, outside, wanted = obs
        return np.float32([np.clip(150 * (inside - outside) + 1500 * (wanted - inside), 0, cls.POWER)])


class Pricing(gymnasium.Env):
    """An airline prices 180 seats over the 60 days before a flight. In seats, days and dollars.

    It shows the seats left, the days left, and how many people ask each day.
    """

    observation_space = spaces.Box(0, np.float32([180, 60, 40]))
    action_space = spaces.Box(20, 900, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seats, self.days, self.interest = 180, 60, self.np_random.uniform(8, 40)
        return self.observe(), {}

    def observe(self):
        return np.float32([self.seats, self.days, self.interest])

    def step(self, action):
        price = float(action[0])
        sold = min(self.seats, self.np_random.poisson(self.interest * math.exp(-price / 150)))
        self.seats -= sold
        self.days -= 1
        return self.observe(), sold * price, self.seats == 0 or self.days == 0, False, {}

    @classmethod
    def heuristic(cls, obs):
        """Ask the price at which the seats are expected to last until the flight."""
        seats, days, interest = obs
        return np.float32([np.clip(150 * math.log(interest * days / seats), 150, 900)])


class Crane(gymnasium.Env):
    """A crane's trolley has 20 seconds to reach a mark, in steps of 0.2 s. In millimetres and newtons.

    It shows the position, the speed and the mark. Each step costs the distance, and running off the rail costs more.
    """

    FORCE, MASS, RAIL = 4000.0, 2000.0, 30_000.0
    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(-FORCE, FORCE, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.speed = 0, 0.0
        self.position, self.mark = self.np_random.uniform(0.2 * self.RAIL, 0.8 * self.RAIL, 2).tolist()
        return self.observe(), {}

    def observe(self):
        return np.float32([self.position, self.speed, self.mark])

    def step(self, action):
        self.speed += 0.2 * 1000 * float(action[0]) / self.MASS
        self.position += 0.2 * self.speed
        self.time += 1
        crashed = not 0 <= self.position <= self.RAIL
        cost = 50 * self.RAIL if crashed else abs(self.position - self.mark)
        return self.observe(), -cost, crashed, self.time == 100, {}

    @classmethod
    def heuristic(cls, obs):
        """Proportional-derivative control."""
        position, speed, mark = obs
        return np.float32([np.clip(2 * (mark - position) - 4 * speed, -cls.FORCE, cls.FORCE)])


class Autoscaler(gymnasium.Env):
    """A web service rents servers for a day, in steps of ten minutes. In requests and dollars.

    It shows a Dict of the load, the backlog and the servers. It keeps its servers, adds one, or gives one up.
    """

    RATE = 30_000.0  # requests that one server answers in a step
    observation_space = spaces.Dict(
        requests=spaces.Box(0, np.inf, (2,)), servers=spaces.Box(1, 30, (1,), dtype=np.int64)
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.servers, self.backlog, self.peak = 0, 6, 0.0, self.np_random.uniform(2e5, 5e5)
        return self.observe(), {}

    def observe(self):
        usual = self.peak * (0.6 - 0.4 * math.cos(2 * math.pi * self.time / 144))
        self.load = usual * self.np_random.uniform(0.9, 1.1)
        return {"requests": np.float32([self.load, self.backlog]), "servers": np.array([self.servers])}

    def step(self, action):
        self.servers = min(max(self.servers + (0, 1, -1)[action], 1), 30)
        self.backlog = min(max(self.backlog + self.load - self.servers * self.RATE, 0), 1e6)
        cost = 0.5 * self.servers + 3e-5 * self.backlog
        self.time += 1
        return self.observe(), -cost, False, self.time == 144, {}

    @classmethod
    def heuristic(cls, obs):
        """Keep the servers between 75% and 95% busy."""
        busy = obs["requests"].sum() / (obs["servers"][0] * cls.RATE)
        return 1 if busy > 0.95 else 2 if busy < 0.75 else 0


class Maintenance(gymnasium.Env):
    """A pump wears over 200 shifts, and now and then fails at great cost. In metres per second, hours and dollars.

    It shows a noisy vibration and the hours since the last overhaul. It runs on, or is overhauled.
    """

    observation_space = spaces.Box(np.float32([-1, 0]), np.float32([1, 1600]))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shift, self.wear, self.hours = 0, 0.0, 0
        return self.observe(), {}

    def observe(self):
        return np.float32([2e-3 + 5e-3 * self.wear + 2e-4 * self.np_random.standard_normal(), self.hours])

    def step(self, action):
        self.wear += self.np_random.exponential(0.04)
        self.hours += 8
        self.shift += 1
        failed = action == 0 and self.np_random.random() < 0.3 * self.wear**8
        profit = -40_000.0 if failed else -5000.0 if action == 1 else 1200.0
        if failed or action == 1:
            self.wear, self.hours = 0.0, 0
        return self.observe(), profit, False, self.shift == 200, {}

    @classmethod
    def heuristic(cls, obs):
        """Overhaul above a vibration of 5 mm/s."""
        return int(obs[0] > 5e-3)


class Reservoir(gymnasium.Env):
    """A hydroelectric dam releases water each week for two years. In cubic metres and dollars.

    It shows the volume, the inflow and the price of power. It opens 0 to 8 gates. A fuller lake gives more power for
    the same water, but an overflow is fined.
    """

    VOLUME, GATE = 4e8, 1e7
    observation_space = spaces.Box(0, np.float32([VOLUME, np.inf, 200]))
    action_space = spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.week, self.volume = 0, self.np_random.uniform(0.4, 0.8) * self.VOLUME
        return self.observe(), {}

    def observe(self):
        self.inflow = 3e7 * (1 + 0.6 * math.sin(2 * math.pi * self.week / 52)) * self.np_random.uniform(0.6, 1.4)
        self.price = self.np_random.uniform(20, 100)
        return np.float32([self.volume, self.inflow, self.price])

    def step(self, action):
        released = min(action * self.GATE, self.volume)
        income = 2e-4 * released * self.price * (0.5 + 0.5 * self.volume / self.VOLUME)
        self.volume += self.inflow - released
        overflow = max(self.volume - self.VOLUME, 0)
        self.volume -= overflow
        self.week += 1
        return self.observe(), float(income - 0.01 * overflow), False, self.week == 104, {}

    @classmethod
    def heuristic(cls, obs):
        """Open every gate when power is dear and the lake is over half full, and else only enough not to overflow."""
        volume, inflow, price = obs
        if price > 70 and volume > cls.VOLUME / 2:
            return 8
        return int(np.clip(math.ceil((volume + inflow - cls.VOLUME) / cls.GATE), 0, 8))


class BatterySwitch(Battery):
    """`Battery` with three actions: rest, charge or discharge."""

    action_space = spaces.Discrete(3)

    def step(self, action):
        return super().step([(0, self.POWER, -self.POWER)[action]])

    @classmethod
    def heuristic(cls, obs):
        return 1 if obs[1] < 55 else 2 if obs[1] > 105 else 0


CONTINUOUS = Battery, Heating, Pricing, Crane
DISCRETE = BatterySwitch, Autoscaler, Maintenance, Reservoir
