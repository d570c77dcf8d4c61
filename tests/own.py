"""What a user might write: algorithms and an encoder, from public names only."""

import torch
from torch import nn

from rlpipe.data import Batch
from rlpipe.model import DQN, DQNModelSettings, uniform_like
from rlpipe.policy import (
    EpsilonSettings,
    OffPolicySettings,
    OtherSettings,
    Policy,
    ReplayLearnSettings,
    TargetNetwork,
    UpdateStep,
    network_input,
    replay_loss,
)


class Features(nn.Sequential):
    def __init__(self, obs_shape, width=6):
        super().__init__(nn.Flatten(), nn.Linear(torch.Size(obs_shape).numel(), width), nn.LayerNorm(width))


class Members(nn.ModuleList):
    def __init__(self, **options):
        super().__init__([DQN(**options), DQN(**options)])


class Learn(ReplayLearnSettings):
    target_update_freq: int = 5


class Other(OtherSettings):
    eps: EpsilonSettings = EpsilonSettings()


class EnsembleSettings(OffPolicySettings):
    model: DQNModelSettings = DQNModelSettings()
    learn: Learn = Learn()
    other: Other = Other()


class Ensemble(Policy):
    """Two Q-networks, with their parts in a list and a dict, and a running mean in a bare tensor."""

    Settings, Model = EnsembleSettings, Members
    action_kinds, explores_with = ("discrete",), ("eps",)

    def build(self):
        self.updates = [UpdateStep(member, self.settings.learn) for member in self.model]
        self.targets = {index: TargetNetwork(member) for index, member in enumerate(self.model)}
        self.mean_q = torch.zeros(())

    def greedy(self, inputs):
        return {"action": sum(member(network_input(inputs.obs)) for member in self.model).argmax(1)}

    def explore(self, inputs, generator):
        q = self.model[0](network_input(inputs.obs))
        explores = uniform_like(q[:, :1], generator) < inputs.eps
        return {"action": torch.where(explores, uniform_like(q, generator), q).argmax(1)}

    def loss(self, batch, index):
        q = self.model[index](network_input(batch.obs)).gather(1, batch.action[:, None]).squeeze(1)
        error = self.bootstrap(batch, self.targets[index](network_input(batch.next_obs)).amax(1)) - q
        loss, priorities = replay_loss(batch, error.square() + 0.01 * (q - self.mean_q).square(), error)
        return loss, {"loss": loss, "q_value": q.mean(), **priorities}

    def learn(self, data: Batch, rng):
        for index, update in enumerate(self.updates):
            metrics = update(lambda batch, index=index: self.loss(batch, index), data)
            self.targets[index].follow(period=self.settings.learn.target_update_freq)
        self.mean_q.lerp_(metrics["q_value"], 0.1)
        yield metrics


class Decaying(Ensemble):
    """Its loss and its exploration read a Python number that changes at every update."""

    def build(self):
        super().build()
        self.weight = 1.0

    def explore(self, inputs, generator):
        return super().explore(Batch(inputs, eps=inputs.eps * self.weight), generator)

    def loss(self, batch, index):
        loss, metrics = super().loss(batch, index)
        return self.weight * loss, {**metrics, "weight": torch.tensor(self.weight)}

    def learn(self, data, rng):
        self.weight *= 0.9
        yield from super().learn(data, rng)
