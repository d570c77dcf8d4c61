"""Small envs written as torch functions."""

import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from rlpipe.envs import TorchEnv


def uniform(generator, *shape):
    return torch.rand(*shape, generator=generator, device=generator.device)


class Clock(TorchEnv):
    """Counts to `end`. The reward is the action times `pay`, and the info has the time."""

    observation_space, action_space = Box(0, 100, (1,)), Box(10, 30, (1,))
    pay = torch.tensor(1.0)

    def __init__(self, end=3):
        self.end = end

    def initial(self, count, generator):
        return {"time": torch.zeros(count, device=generator.device)}

    def transition(self, state, action, generator):
        return {"time": state["time"] + 1}

    def observation(self, state):
        return state["time"][:, None]

    def reward(self, state, action, next_state):
        return self.pay * action[:, 0]

    def terminal(self, state):
        return state["time"] >= self.end

    def transition_info(self, state, action, next_state):
        return {"time": next_state["time"], "is_success": next_state["time"] == 3}


class Queues(TorchEnv):
    """Serve one of three queues that is not empty. It has a Dict, a mask, indexing and three kinds of noise."""

    observation_space = Dict(lengths=MultiDiscrete([5] * 3), load=Box(-9, 9, (1,)), action_mask=Box(0, 1, (4,), int))
    action_space, max_episode_steps = Discrete(4), 9
    worth = torch.tensor([1.0, 2.0, 4.0, 0.0])

    def initial(self, count, generator):
        lengths = torch.randint(3, (count, 3), generator=generator, device=generator.device)
        return {"lengths": lengths, "load": torch.zeros(count, 1, device=generator.device)}

    def transition(self, state, action, generator):
        arrivals = uniform(generator, len(action), 3) < 0.4
        served = action[:, None] == torch.arange(3, device=action.device)
        load = torch.randn(len(action), 1, generator=generator, device=generator.device)
        return {"lengths": (state["lengths"] + arrivals - served.long()).clamp(0, 4), "load": load}

    def observation(self, state):
        mask = torch.cat([state["lengths"] > 0, torch.ones_like(state["load"], dtype=torch.bool)], 1)
        return {**state, "action_mask": mask}

    def reward(self, state, action, next_state):
        return self.worth.to(action.device)[action]

    def terminal(self, state):
        return (state["lengths"] == 4).any(1)

    def transition_info(self, state, action, next_state):
        return {"waiting": next_state["lengths"].sum(1)}
