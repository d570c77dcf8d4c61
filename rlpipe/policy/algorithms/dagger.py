"""Dataset aggregation (DAgger; Ross et al., 2011): clone an expert on the states that the clone itself reaches."""

from typing import Annotated

from pydantic import Field

from rlpipe.compute.settings import LrSchedule
from rlpipe.model import VACSettings
from rlpipe.policy.algorithms.bc import BCPolicy
from rlpipe.policy.settings import CollectSettings, ExpertName, OffPolicySettings, ReplayLearnSettings, SequenceSettings
from rlpipe.utils.defaults import IfBudget, IfRecurrent
from rlpipe.utils.settings import Positive, PositiveCount, Rule


class DAggerLearnSettings(ReplayLearnSettings, SequenceSettings):
    batch_size: Annotated[PositiveCount, IfRecurrent(16)] = 128
    learning_rate: Positive = 2e-3
    lr_schedule: Annotated[LrSchedule, IfBudget("linear")] = "constant"
    update_per_collect: Annotated[PositiveCount, IfRecurrent(16)] = 64


class DAggerCollectSettings(CollectSettings):
    n_sample: PositiveCount = 128


class DAggerSettings(OffPolicySettings):
    expert: Annotated[ExpertName, Rule.AT_START, Rule.TRAINING_ONLY] = None
    """The expert: `module:function` from an observation to an action, or a run's folder or weights file."""
    model: VACSettings = Field(default_factory=VACSettings)
    learn: DAggerLearnSettings = Field(default_factory=DAggerLearnSettings)
    collect: DAggerCollectSettings = Field(default_factory=DAggerCollectSettings)


class DAggerPolicy(BCPolicy):
    """DAgger (Ross et al., 2011). It is behaviour cloning, in a recipe that labels the learner's own steps."""

    names = ("dagger",)
    Settings = DAggerSettings
    recipe = "dagger"
    static_graph = True
