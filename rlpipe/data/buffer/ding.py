"""DI-engine's name and arguments for prioritised replay."""

from rlpipe.data.buffer.priority import PriorityReplay
from rlpipe.data.buffer.replay import ReplayBuffer


def PriorityExperienceReplay(
    buffer: ReplayBuffer,
    IS_weight: bool = True,
    priority_power_factor: float = 0.6,
    IS_weight_power_factor: float = 0.4,
    IS_weight_anneal_train_iter: int = 100_000,
) -> PriorityReplay:
    """Make a `PriorityReplay` (prioritised experience replay) from DI-engine's argument names.

    `priority_power_factor` is alpha, and `IS_weight_power_factor` is beta. Without `IS_weight`, every
    importance-sampling weight is 1.
    """
    if not IS_weight:
        return PriorityReplay(buffer, priority_power_factor, beta=0)
    return PriorityReplay(buffer, priority_power_factor, IS_weight_power_factor, IS_weight_anneal_train_iter)
