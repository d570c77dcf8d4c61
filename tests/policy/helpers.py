"""Models whose outputs are known, and short pipelines around the real collector."""

import numpy as np
import torch
from torch import nn

from rlpipe.config import compile_config
from rlpipe.data import Batch
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import Task
from rlpipe.framework.middleware import StepCollector, eps_greedy_handler
from rlpipe.model import Categorical


class ValueIsObs(nn.Module):
    """V(obs) = slope * obs, with a policy that ignores the observation."""

    def __init__(self, probabilities=(0.5, 0.5)):
        super().__init__()
        self.logits, self.slope = nn.Parameter(torch.tensor(probabilities).log()), nn.Parameter(torch.ones(()))

    def forward(self, obs):
        return Categorical(self.logits.expand(len(obs), -1)), self.slope * obs[:, 0]


class Critic(ValueIsObs):
    def forward(self, obs):
        return super().forward(obs)[1]


class Phasic(nn.Module):
    """The value network says obs; the auxiliary head says 3 * obs."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = ValueIsObs(), Critic()
        self.actor.slope.data.fill_(3)


class FixedQ(nn.Module):
    def __init__(self, *q):
        super().__init__()
        self.q = nn.Parameter(torch.tensor(q, dtype=torch.float32))

    def forward(self, obs):
        return self.q.expand(len(obs), -1)


def config(algorithm, **policy):
    """Rewards are not scaled, so that values can be worked out by hand."""
    return compile_config({"policy": {"type": algorithm, "reward_norm": False, **policy}})


def tensors(**fields):
    return Batch({name: torch.tensor(value) for name, value in fields.items()})


def rng(seed=0):
    return np.random.default_rng(seed)


def run(cfg, policy, env_fn, *later, iterations=1):
    """Collect, run the `later` middleware, and return the context of each iteration."""
    contexts = []
    with Task().start() as task:
        if policy.explores_with:
            task.use(eps_greedy_handler(cfg))
        task.use(StepCollector(cfg, policy.collect_mode, SerialEnvManager(env_fn)))
        for middleware in (*later, lambda ctx: contexts.append(ctx)):
            task.use(middleware)
        task.run(max_step=iterations)
    return contexts


def record_updates(policy, *names):
    """A list that receives the name and the batch of each call to one of the named losses."""
    calls = []
    for name in names:

        def recording(batch, name=name, loss=getattr(policy, name)):  # noqa: B008
            calls.append((name, batch))
            return loss(batch)

        setattr(policy, name, recording)
    return calls
