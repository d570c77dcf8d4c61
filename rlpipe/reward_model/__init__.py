"""Rewards that are learned or shaped."""

from rlpipe.reward_model.gail import GailRewardModel
from rlpipe.reward_model.rnd import RndRewardModel

__all__ = ["GailRewardModel", "RndRewardModel"]
