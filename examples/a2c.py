"""Advantage actor-critic (Mnih et al., 2016), as an algorithm of your own. From this folder:

rlpipe train --algo a2c:A2C --env CartPole-v1
"""

from rlpipe.model import VAC, VACSettings
from rlpipe.policy import (
    LearnSettings,
    OnPolicySettings,
    Policy,
    RolloutSettings,
    StochasticActor,
    UpdateStep,
    actor_critic_loss,
    actor_critic_outputs,
)
from rlpipe.utils.settings import Fraction, NonNegative, Positive, PositiveCount


class A2CLearnSettings(LearnSettings):
    learning_rate: Positive = 7e-4
    grad_clip_value: Positive = 0.5
    value_weight: NonNegative = 0.5
    entropy_weight: NonNegative = 0.0


class A2CCollectSettings(RolloutSettings):
    n_sample: PositiveCount = 64
    gae_lambda: Fraction = 1.0


class A2CSettings(OnPolicySettings):
    model: VACSettings = VACSettings(encoder_hidden_size_list=[64], activation="tanh", share_encoder=False)
    learn: A2CLearnSettings = A2CLearnSettings()
    collect: A2CCollectSettings = A2CCollectSettings()


class A2C(Policy):
    Settings = A2CSettings
    Model = VAC
    acting = StochasticActor("value")
    on_policy = True

    def build(self):
        self.update = UpdateStep(self.model, self.settings.learn)

    def state_value(self, inputs):
        """With this method, each rollout comes with `advantage` and `value_target`."""
        return actor_critic_outputs(self.model, inputs)[1]

    def loss(self, batch):
        distribution, value, _ = actor_critic_outputs(self.model, batch)
        policy_loss = -(distribution.log_prob(batch.action) * batch.advantage).mean()
        return actor_critic_loss(policy_loss, distribution, value, batch, self.settings.learn)

    def learn(self, data, rng):
        """One update on the whole rollout."""
        yield self.update(self.loss, data.flatten())
