"""The user's algorithm behind a stored run: A2C, with an entropy weight that it anneals in a plain attribute."""

import torch

from rlpipe.functional import value_loss
from rlpipe.model import VAC, VACSettings
from rlpipe.policy import OnPolicySettings, Policy, UpdateStep, actor_critic_outputs
from rlpipe.utils.settings import Fraction


class AnnealedSettings(OnPolicySettings):
    model: VACSettings = VACSettings()
    entropy_decay: Fraction = 0.9


class Annealed(Policy):
    Settings = AnnealedSettings
    Model = VAC
    on_policy = True

    def build(self):
        self.update = UpdateStep(self.model, self.settings.learn)
        self.rollouts = 0
        self.entropy_weight = torch.tensor(1.0)

    def explore(self, inputs, generator):
        distribution, value, _ = actor_critic_outputs(self.model, inputs)
        return {"action": distribution.sample(generator), "value": value}

    def greedy(self, inputs):
        return {"action": actor_critic_outputs(self.model, inputs)[0].mode()}

    def state_value(self, inputs):
        return actor_critic_outputs(self.model, inputs)[1]

    def loss(self, batch):
        distribution, value, _ = actor_critic_outputs(self.model, batch)
        policy_loss = -(distribution.log_prob(batch.action) * batch.advantage).mean()
        entropy = distribution.entropy().mean()
        return policy_loss + value_loss(value, batch.value_target) - self.entropy_weight * entropy, {"entropy": entropy}

    def learn(self, data, rng):
        self.rollouts += 1
        self.entropy_weight.fill_(self.settings.entropy_decay**self.rollouts)
        yield self.update(self.loss, data.flatten())
