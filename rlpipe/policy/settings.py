"""The parts of the config's `policy` section that several algorithms share."""

from typing import Literal

from pydantic import Field

from rlpipe.model.base import ModelSettings
from rlpipe.utils.settings import Count, Fraction, NonNegative, Positive, PositiveCount, Settings

Schedule = Literal["constant", "linear"]
GradClipType = Literal["clip_norm", "clip_value"] | None


class LearnSettings(Settings):
    batch_size: PositiveCount = 64
    """Transitions in one gradient update, on each rank."""
    learning_rate: Positive = 1e-3
    """Adam's step size."""
    lr_schedule: Schedule = "constant"
    """`linear` takes the learning rate to zero at `max_env_step`."""
    adam_eps: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegative = 0.0
    """An L2 penalty, added to the gradient."""
    grad_clip_type: GradClipType = "clip_norm"
    """Limit the gradient's norm, each of its entries, or nothing."""
    grad_clip_value: Positive = 10.0
    """The limit."""
    ignore_done: bool = False
    """Treat every episode end as a truncation, and so always bootstrap."""


class ReplayLearnSettings(LearnSettings):
    update_per_collect: PositiveCount = 1
    """Gradient updates after each collection."""


class CollectSettings(Settings):
    n_sample: PositiveCount = 8
    """Transitions in one collection, over all envs of a rank. It rounds up to a multiple of the env count."""
    n_episode: PositiveCount = 8
    """Episodes in one collection of `EpisodeCollector`."""


class RolloutSettings(CollectSettings):
    n_sample: PositiveCount = 2048
    """Transitions in one collection, over all envs of a rank. It rounds up to a multiple of the env count."""
    discount_factor: Fraction = 0.99
    """Gamma."""
    gae_lambda: Fraction = 0.95
    """Lambda of generalised advantage estimation."""


class EvaluatorSettings(Settings):
    eval_freq: Count = 1000
    """Gradient updates between evaluations. 0 turns evaluation off."""


class EvalSettings(Settings):
    evaluator: EvaluatorSettings = Field(default_factory=EvaluatorSettings)


class ReplaySettings(Settings):
    replay_buffer_size: PositiveCount = 100_000
    """Transitions kept."""
    max_use: PositiveCount | None = None
    """How often a transition may be sampled. Left out, there is no limit."""


class PolicySettings(Settings):
    type: str | None = None
    """The algorithm."""
    cuda: bool = False
    """Learn on a GPU if there is one."""
    num_threads: PositiveCount | None = None
    """Torch's CPU threads. Left out, a small model gets one or two, and a large one torch's default."""
    tape: bool = True
    """Replay a small bundled model's recorded kernels, which is much faster. Turn it off for hooks or a debugger."""
    compile: bool = False
    """Build the update as native code, which needs a C++ compiler, or on a GPU as a CUDA graph."""
    reward_norm: bool = False
    """Learn from rewards divided by the running deviation of their discounted sum."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    learn: LearnSettings = Field(default_factory=LearnSettings)
    collect: CollectSettings = Field(default_factory=CollectSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)

    @property
    def gamma(self) -> float:
        """The discount, wherever the algorithm's schema keeps it."""
        return float(getattr(self.collect if isinstance(self.collect, RolloutSettings) else self, "discount_factor", 1))
