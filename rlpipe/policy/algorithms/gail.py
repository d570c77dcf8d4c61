"""Generative adversarial imitation learning (GAIL; Ho and Ermon, 2016): PPO on a discriminator's reward."""

from pydantic import Field

from rlpipe.policy.algorithms.ppo import PPOPolicy, PPOSettings
from rlpipe.policy.settings import DatasetSettings, RolloutSettings
from rlpipe.utils.settings import Fraction


class GAILCollectSettings(RolloutSettings):
    discount_factor: Fraction = 0.95  # every step has a reward, so a short horizon is enough


class GAILSettings(PPOSettings, DatasetSettings):
    reward_model: str | None = "gail"
    collect: GAILCollectSettings = Field(default_factory=GAILCollectSettings)


class GAILPolicy(PPOPolicy):
    """GAIL (Ho and Ermon, 2016). The discriminator is its reward model, `rlpipe.reward_model.GailRewardModel`."""

    names = ("gail",)
    Settings = GAILSettings
    static_graph = True
