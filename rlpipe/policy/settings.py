"""The parts of the config's `policy` section that several algorithms share. An algorithm's schema extends these."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WrapValidator, model_validator
from torch import Tensor

from rlpipe.compute.settings import Compiles, Device, GradClipType, Precision, UpdateSettings
from rlpipe.data.datasets.columns import Layout, our_name
from rlpipe.data.datasets.naming import dataset_name
from rlpipe.model.base import ModelSettings
from rlpipe.utils.clock import ENV_STEPS, UPDATES, Clock
from rlpipe.utils.defaults import ShareOfBudget
from rlpipe.utils.imports import as_function_name, as_name
from rlpipe.utils.settings import Copies, Count, Fraction, NonNegative, Positive, PositiveCount, Rule, Settings, Size


class LearnSettings(UpdateSettings):
    """`policy.learn`: the training settings that every algorithm has."""

    ignore_done: bool = False
    """Treat termination as truncation, so that targets always bootstrap."""


class ReplayLearnSettings(LearnSettings):
    """`policy.learn` of an algorithm that learns from replay."""

    update_per_collect: PositiveCount = 1
    """Gradient updates after each collection."""


class SequenceSettings(Settings):
    """The keys of `policy.learn` with which a recurrent policy samples replay. `batch_size` then counts sequences."""

    sequence_length: Annotated[Size, Rule.AT_START] = 16
    """For a recurrent model: the steps in a sequence that have a loss, which is as far as gradients reach."""
    burn_in: Annotated[Count, Rule.AT_START] = 4
    """For a recurrent model: the steps before those, which only refresh the state that was recorded when acting."""


class WarmUpSettings(Settings):
    """The key of `policy.learn` with which the bundled recipes train a clone's critic first."""

    critic_warmup: Annotated[Count, Rule.AT_START] = 0
    """Env steps at the start in which only the critic learns, and the actor stays as it is."""


class QLearnSettings(ReplayLearnSettings):
    """`policy.learn` of a Q-learning algorithm with a target network."""

    update_per_collect: PositiveCount = 4
    target_update_freq: PositiveCount = 100
    """Gradient updates between copies to the target network."""
    double: bool = True
    """Double DQN: the online network chooses the next action, and the target network values it."""


class ClippedLearnSettings(LearnSettings):
    """`policy.learn` of an algorithm with PPO's clipped surrogate loss."""

    learning_rate: Positive = 3e-4
    adam_eps: Positive = 1e-5
    grad_clip_value: Positive = 0.5
    clip_ratio: Positive = 0.2
    """PPO's clip range (epsilon): the probability ratio is clipped to 1 plus or minus this."""
    value_weight: NonNegative = 0.5
    """The weight of the value loss, which is half the squared error."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus."""


class TwinCriticLearnSettings(ReplayLearnSettings):
    """`policy.learn` of an algorithm with an actor and two Q-functions."""

    batch_size: PositiveCount = 256
    update_per_collect: PositiveCount = 8
    grad_clip_type: GradClipType = None
    learning_rate_q: Annotated[Positive | None, Rule.TRAINING_ONLY] = None
    """The critics' learning rate. Left out, it is `learning_rate`."""
    learning_rate_policy: Annotated[Positive | None, Rule.TRAINING_ONLY] = None
    """The actor's learning rate. Left out, it is `learning_rate`."""
    target_theta: Fraction = 0.005
    """The Polyak averaging rate (tau) of soft target updates: the fraction moved towards the online network."""


class DelayedLearnSettings(TwinCriticLearnSettings):
    """`policy.learn` of an algorithm with TD3's delayed actor and smoothed targets."""

    actor_update_freq: PositiveCount = 2
    """The policy delay: critic updates for each update of the actor and the target networks."""
    noise_sigma: NonNegative = 0.2
    """The standard deviation of the target policy's smoothing noise, for actions that range from -1 to 1."""
    noise_clip: NonNegative = 0.5
    """The target policy's smoothing noise is clipped to plus or minus this."""

    def smoothed(self, action: Tensor, noise: Tensor) -> Tensor:
        """Target policy smoothing: add scaled, clipped standard normal `noise` to `action`, and clamp to [-1, 1]."""
        return (action + (self.noise_sigma * noise).clamp(-self.noise_clip, self.noise_clip)).clamp(-1, 1)


class OfflineLearnSettings(ReplayLearnSettings):
    """`policy.learn` of an offline RL algorithm."""

    batch_size: PositiveCount = 256
    update_per_collect: PositiveCount = 100
    """Gradient updates in one iteration."""
    grad_clip_type: GradClipType = None


class CollectSettings(Settings):
    """`policy.collect`: how much experience each iteration collects."""

    n_sample: PositiveCount = 8
    """Transitions in one collection, over all envs of a rank. It rounds up to a multiple of the env count."""
    n_episode: PositiveCount = 8
    """Episodes in one collection of `EpisodeCollector`."""
    whole_episodes: Annotated[bool, Rule.AT_START] = False
    """Make `rlpipe train` collect `n_episode` whole episodes at a time, rather than `n_sample` transitions."""


class NoisyCollectSettings(CollectSettings):
    """`policy.collect` of an algorithm with a deterministic actor."""

    noise_sigma: NonNegative = 0.1
    """The standard deviation of the exploration noise, for actions that range from -1 to 1."""


class RolloutSettings(CollectSettings):
    """`policy.collect` of an algorithm that estimates advantages."""

    n_sample: PositiveCount = 2048
    discount_factor: Fraction = 0.99
    """The discount factor (gamma)."""
    gae_lambda: Fraction = 0.95
    """The lambda of generalised advantage estimation (GAE)."""


class EvaluatorSettings(Settings):
    eval_freq: Count = 1000
    """Gradient updates between evaluations. 0 turns evaluation off."""
    eval_every_steps: PositiveCount | None = None
    """Env steps between evaluations, or gradient updates in an offline run. It overrides `eval_freq`."""
    confirm_episodes: Count = 100
    """Fresh episodes whose mean must reach `env.stop_value` too, before a run counts as solved. 0 plays none."""


class EvalSettings(Settings):
    evaluator: EvaluatorSettings = Field(default_factory=EvaluatorSettings)


class EpsilonSettings(Settings):
    """`policy.other.eps`: the schedule of epsilon-greedy exploration."""

    type: Literal["linear", "exp"] = "linear"
    """Epsilon's decay: `linear` to `end` in `decay` env steps, or `exp`, `end + (start - end) * exp(-step / decay)`."""
    start: Fraction = 1.0
    """Epsilon, the probability of a random action, at the start of the run."""
    end: Fraction = 0.05
    """Epsilon at the end of its schedule."""
    decay: Annotated[PositiveCount, ShareOfBudget(0.2)] = 10_000
    """The length of epsilon's schedule, in env steps."""

    def at(self, env_step: int) -> float:
        """Epsilon after `env_step` env steps."""
        elapsed = env_step / self.decay
        left = math.exp(-elapsed) if self.type == "exp" else max(0.0, 1 - elapsed)
        return self.end + (self.start - self.end) * left


class ReplaySettings(Settings):
    """The settings of a replay buffer, or of one view of it."""

    replay_buffer_size: PositiveCount = 100_000
    """The capacity of the replay buffer, in transitions."""
    max_use: PositiveCount | None = None
    """The most times that a transition may be sampled. Left out, there is no limit."""


class PriorityReplaySettings(ReplaySettings):
    alpha: NonNegative = Field(default=0.6, le=2)
    """With `priority`: a transition's probability is proportional to its priority to this power."""
    beta: Fraction = 0.4
    """With `priority`: the initial exponent of the importance-sampling weights, where 1 corrects the bias fully."""
    anneal_step: Count = 100_000
    """With `priority`: the updates over which `beta` rises to 1. 0 keeps it constant."""


HINDSIGHT_ALONE = (
    "works with neither nstep above 1 nor priority, since a transition's later actions and priority belong to "
    "its original goal; set nstep to 1 and priority to false"
)


class HindsightSettings(Settings):
    """`policy.other.hindsight`: the settings of hindsight experience replay (HER)."""

    strategy: Literal["future", "final"] = "future"
    """With `her`: relabel with the goal achieved at a random later step (`future`) or the last step (`final`)."""
    ratio: Fraction = 0.8
    """With `her`: the fraction of each batch that is relabelled with a new goal."""


class OtherSettings(Settings):
    """`policy.other` of an off-policy algorithm."""

    replay_buffer: PriorityReplaySettings = Field(default_factory=PriorityReplaySettings)
    hindsight: HindsightSettings = Field(default_factory=HindsightSettings)


class EpsilonGreedySettings(OtherSettings):
    """`policy.other` of an off-policy algorithm with epsilon-greedy exploration."""

    eps: EpsilonSettings = Field(default_factory=EpsilonSettings)


class RNDSettings(Settings):
    """`policy.rnd_exploration`: an exploration bonus by random network distillation (RND)."""

    weight: NonNegative = 0.0
    """The mean size of the RND exploration bonus, in the env's units of reward. 0 turns it off."""
    learning_rate: Positive = 1e-3
    """The learning rate of RND's predictor."""
    batch_size: PositiveCount = 256
    """The largest batch size for an update of RND's predictor."""
    update_per_collect: PositiveCount = 1
    """Gradient updates of RND's predictor after each collection."""
    hidden_size_list: Annotated[list[Size], Rule.FIXED] = Field(default=[64, 64], min_length=1)
    """The layer widths of RND's predictor and of its random target network."""


def _as_path(source: Any) -> Any:
    """Convert a `Run` or a path to an absolute path as text, so that it still holds in another folder."""
    path = getattr(source, "path", source)
    if isinstance(path, str | os.PathLike) and path != "":
        return str(Path(path).expanduser().absolute())
    return source or None


def as_function_or_run(source: Any) -> Any:
    """A function becomes its `module:name`, and a run its absolute path."""
    name = as_function_name(source)
    return name if isinstance(name, str) and ":" in name and not Path(name).exists() else _as_path(name)


ExpertName = Annotated[str | None, BeforeValidator(as_function_or_run)]
DatasetName = Annotated[
    str | None, WrapValidator(lambda source, _: dataset_name(source)), PlainSerializer(lambda name: name)
]
ColumnNames = dict[Annotated[str, AfterValidator(our_name)], str | Annotated[list[str], Field(min_length=1)] | None]


class PolicySettings(Settings):
    """The `policy` section, with what every algorithm has."""

    clock: ClassVar[Clock] = ENV_STEPS
    """What a run of this algorithm counts."""
    collects: ClassVar[bool] = True
    """Whether the algorithm collects experience. If not, a run needs an env only to evaluate."""

    type: Annotated[str | None, Rule.FIXED] = None
    """The algorithm: a bundled one by name, or your own as `module:Class`."""
    init_from: Annotated[str | None, BeforeValidator(_as_path), Rule.AT_START, Rule.LOCAL] = None
    """A run or a weights file to initialise a new run's weights from. A resumed run uses its own weights."""
    cuda: Annotated[bool, Rule.AT_START, Rule.LOCAL] = False
    """Learn on a GPU if there is one. `device` overrides it."""
    device: Annotated[Device, Rule.AT_START, Rule.LOCAL] = None
    """Where to train: `cpu`, `cuda`, `cuda:1`, or `auto` for a GPU if there is one. Left out, `policy.cuda` decides."""
    precision: Annotated[Precision, Rule.AT_START] = "fp32"
    """Numeric precision of the hidden layers. `auto` is `bf16` for a large model on hardware that supports it."""
    storage: Annotated[Literal["auto", "host", "device"], Rule.AT_START, Rule.LOCAL] = "auto"
    """Where experience is kept: `host` (NumPy) or `device` (tensors). `auto` follows what the env gives."""
    num_threads: Annotated[Copies | None, Rule.AT_START, Rule.LOCAL] = None
    """Torch's CPU threads. Left out, a small model gets one, and a large one torch's default."""
    tape: Annotated[bool, Rule.AT_START, Rule.LOCAL] = True
    """Speed up by replaying recorded kernels (a tape on a CPU, a CUDA graph on a GPU). Turn it off to debug."""
    compile: Annotated[Compiles, Rule.AT_START, Rule.LOCAL] = "auto"
    """Compile tapes to native code on a CPU. `auto` does so once a run is long enough, if there is a C++ compiler."""
    reward_norm: bool = True
    """Learn from rewards divided by the running standard deviation of the discounted return, so units do not matter."""
    rnd_exploration: Annotated[RNDSettings, Rule.AT_START] = Field(default_factory=RNDSettings)
    reward_model: Annotated[str | None, BeforeValidator(as_name), Rule.FIXED, Rule.TRAINING_ONLY] = None
    """A learned or shaped reward: `gail`, or `module:Class`, built as `Class(cfg, policy, **reward_model_kwargs)`."""
    reward_model_kwargs: Annotated[dict[str, Any], Rule.AT_START, Rule.TRAINING_ONLY] = Field(default_factory=dict)
    """Keyword arguments for `reward_model`."""
    model: Annotated[ModelSettings, Rule.ARCHITECTURE] = Field(default_factory=ModelSettings)
    learn: LearnSettings = Field(default_factory=LearnSettings)
    collect: CollectSettings = Field(default_factory=CollectSettings)
    eval: Annotated[EvalSettings, Rule.AT_START] = Field(default_factory=EvalSettings)

    @property
    def gamma(self) -> float:
        """The discount factor, from `collect.discount_factor` or `discount_factor`."""
        if isinstance(self.collect, RolloutSettings):
            return self.collect.discount_factor
        return float(getattr(self, "discount_factor", 1))


class OnPolicySettings(PolicySettings):
    """The `policy` section of an on-policy algorithm."""

    collect: RolloutSettings = Field(default_factory=RolloutSettings)


class DatasetSettings(PolicySettings):
    """The `policy` section of an algorithm that can read a dataset."""

    dataset: Annotated[DatasetName, Rule.AT_START] = None
    """Recorded experience: a Minari id, or a CSV, Parquet, .npz or HDF5 file."""
    dataset_columns: Annotated[ColumnNames, Rule.AT_START] = Field(default_factory=dict)
    """The dataset's own names for its columns, such as `{observations: [temp, flow], actions: valve}`."""
    dataset_layout: Annotated[Layout, Rule.AT_START] = "auto"
    """`auto` reads the usual column names and drops axes of length 1. `d4rl` reads only D4RL's, and keeps the axes."""


class OffPolicySettings(DatasetSettings):
    """The `policy` section of an off-policy algorithm, which learns from a replay buffer."""

    discount_factor: Fraction = 0.99
    """The discount factor (gamma)."""
    nstep: Size = 1
    """The n of n-step returns: the rewards that are summed before the target bootstraps."""
    random_collect_size: Annotated[Count, Rule.AT_START] = 0
    """Env steps of random actions before learning starts."""
    priority: Annotated[bool, Rule.AT_START] = False
    """Prioritised experience replay: sample transitions with a large TD error more often (Schaul et al., 2016)."""
    her: Annotated[bool, Rule.AT_START] = False
    """Hindsight experience replay (HER), for a goal-conditioned env: relabel transitions with achieved goals."""
    learn: ReplayLearnSettings = Field(default_factory=ReplayLearnSettings)
    other: Annotated[OtherSettings, Rule.AT_START] = Field(default_factory=OtherSettings)

    @model_validator(mode="after")
    def _hindsight_is_alone(self) -> Self:
        if self.her and (self.nstep > 1 or self.priority):
            raise ValueError(f"her {HINDSIGHT_ALONE}")
        return self


class OfflineSettings(OffPolicySettings):
    """The `policy` section of an offline RL algorithm, which learns from `dataset`. Runs count gradient updates."""

    clock: ClassVar[Clock] = UPDATES
    collects: ClassVar[bool] = False

    max_updates: Annotated[PositiveCount | None, Rule.AT_START] = None
    """The run's budget of gradient updates."""
    learn: OfflineLearnSettings = Field(default_factory=OfflineLearnSettings)
