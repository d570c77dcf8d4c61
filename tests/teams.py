"""Tiny multi-agent envs with PettingZoo's parallel API."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Roster(ParallelEnv):
    """Each agent is there between two steps, observes the step number, and is paid its wage for each action."""

    metadata = {"name": "roster"}  # noqa: RUF012

    def __init__(self, spans=((0, 5), (0, 5)), wages=(0.8, 1.6), shuffles=False):
        self.possible_agents = [f"agent_{index}" for index in range(len(spans))]
        self.spans, self.wages = (dict(zip(self.possible_agents, each, strict=True)) for each in (spans, wages))
        self.length, self.shuffles, self.shuffler = max(stop for _, stop in spans), shuffles, np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.count, self.rng = 0, np.random.default_rng(seed)
        self.agents = self.present()
        return self.each(self.agents, self.observe), self.each(self.agents, self.info)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        rewards = self.each(self.agents, lambda agent: self.pay(agent, actions[agent]))
        self.count += 1
        before, self.agents = self.agents, self.present()
        everyone, is_over = sorted({*before, *self.agents}), self.count == self.length
        terminated = self.each(everyone, lambda agent: agent not in self.agents and not is_over)
        truncated = self.each(everyone, lambda agent: is_over)
        return self.each(everyone, self.observe), rewards, terminated, truncated, self.each(everyone, self.info)

    def present(self):
        return list(self.each([x for x, (start, stop) in self.spans.items() if start <= self.count < stop], str))

    def each(self, agents, function):
        values = {agent: function(agent) for agent in sorted(agents)}
        return {str(x): values[x] for x in self.shuffler.permutation(list(values))} if self.shuffles else values

    def observe(self, agent):
        return np.array([self.count], np.float32)

    def pay(self, agent, action):
        return self.wages[agent]

    def info(self, agent):
        return {"wage": self.wages[agent]}


class Motley(Roster):
    """Four kinds of agent, of which one leaves early and one joins late. Two have masks, in different places."""

    OBSERVATIONS = (
        spaces.Box(0, 99, (1,)),
        spaces.Dict(observation=spaces.Discrete(9, start=1), action_mask=spaces.MultiBinary(4)),
        spaces.Box(0, 99, (1,)),
        spaces.Box(0, 255, (6, 6, 3), np.uint8),
        spaces.Box(0, 99, (2,)),
    )
    ACTIONS = (
        spaces.Discrete(3),
        spaces.Discrete(4, start=2),
        spaces.Discrete(3),
        spaces.Box(0, 5, (2,)),
        spaces.MultiDiscrete([2, 3]),
    )

    def __init__(self, shuffles=False):
        super().__init__([(0, 6), (0, 3), (2, 6), (0, 6), (0, 6)], [1, 2, 3, 4, 5], shuffles)

    def observation_space(self, agent):
        return self.OBSERVATIONS[int(agent[-1])]

    def action_space(self, agent):
        return self.ACTIONS[int(agent[-1])]

    def observe(self, agent):
        if agent == "agent_1":
            return {"observation": self.count + 1, "action_mask": np.array([0, 1, 1, 0], np.int8) * (self.count < 3)}
        space = self.observation_space(agent)
        return self.rng.integers(9, size=space.shape).astype(space.dtype)

    def info(self, agent):
        return {"action_mask": np.arange(3) != self.count % 3} if agent in ("agent_0", "agent_2") else {}

    def pay(self, agent, action):
        assert agent != "agent_1" or action in (3, 4)
        assert not self.info(agent) or self.info(agent)["action_mask"][action]
        return self.wages[agent] + float(np.sum(action))


class Secret(Roster):
    """One step, whose reward is a number that only `state()` shows."""

    state_space = spaces.Box(-1, 1, (1,))

    def __init__(self):
        super().__init__([(0, 1)] * 2)
        self.length = 2

    def reset(self, seed=None, options=None):
        self.secret = np.random.default_rng(seed).choice([-1.0, 1.0])
        return super().reset(seed)

    def state(self):
        return np.array([self.secret], np.float32)

    def pay(self, agent, action):
        return self.secret


class Roles(Roster):
    """Each agent is paid for taking the action of its own number, and all see the same."""

    def pay(self, agent, action):
        return float(action == int(agent[-1]))


class Comings(Roles):
    def __init__(self):
        super().__init__([(0, 7), (0, 3), (2, 7)], [1, 1, 1])

    def observe(self, agent):
        return self.rng.random(1, np.float32)


parallel_env = Motley
