"""What DQN, SAC and TD3 share: learning values from replay, by bootstrapping."""

from typing import TypeVar

from pydantic import Field
from torch import Tensor

from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch
from rlpipe.policy.base import Policy
from rlpipe.policy.settings import PolicySettings, ReplayLearnSettings, ReplaySettings
from rlpipe.utils.settings import Count, Fraction, PositiveCount, Settings


class PriorityReplaySettings(ReplaySettings):
    alpha: Fraction = 0.6
    """With `priority`: a row's chance goes with its priority to this power."""
    beta: Fraction = 0.4
    """With `priority`: how fully the loss's weights make up for those chances, at first."""
    anneal_step: Count = 100_000
    """With `priority`: the updates over which `beta` rises to 1. 0 keeps it constant."""


class TDOtherSettings(Settings):
    replay_buffer: PriorityReplaySettings = Field(default_factory=PriorityReplaySettings)


class TDSettings(PolicySettings):
    discount_factor: Fraction = 0.99
    """Gamma."""
    nstep: PositiveCount = 1
    """Rewards summed before the target bootstraps."""
    random_collect_size: Count = 0
    """Env steps of random actions before learning starts."""
    priority: bool = False
    """Replay rows with a large TD error more often (Schaul et al., 2016)."""
    learn: ReplayLearnSettings = Field(default_factory=ReplayLearnSettings)
    other: TDOtherSettings = Field(default_factory=TDOtherSettings)


S = TypeVar("S", bound=TDSettings)


class TDPolicy(Policy[S]):
    def bootstrap(self, batch: Batch, next_value: Tensor) -> Tensor:
        """reward + gamma^n * next_value, or the reward alone after termination. Values are `[batch, n]`."""
        discount = batch.get("discount", self.settings.discount_factor)
        if not self.settings.learn.ignore_done:
            discount = discount * ~batch.terminated
        reward = self.reward_scale(batch.reward)
        return (reward + discount * next_value.T).T  # type: ignore[no-any-return]


def weighted_loss(batch: Batch, losses: Tensor, error: Tensor) -> tuple[Tensor, Metrics]:
    """The mean of each row's loss. Prioritised replay gives the rows a `weight`, and gets their TD errors back."""
    if "weight" not in batch:
        return losses.mean(), {}
    return (batch.weight * losses).mean(), {"td_error": error.detach().mean(1).abs()}
