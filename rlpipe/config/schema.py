"""The top level of a config. The `env` and `policy` sections have their schemas beside their code."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, create_model, field_validator

from rlpipe.envs.settings import EnvSettings
from rlpipe.policy.registry import algorithm
from rlpipe.policy.settings import PolicySettings, as_function_or_run
from rlpipe.utils.dotted import lookup
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import as_function_name, as_name
from rlpipe.utils.settings import Count, Fraction, NonNegative, Positive, PositiveCount, Rule, Settings, declared_keys


class CheckpointSettings(Settings):
    train_freq: Count = 1000
    """Gradient updates between periodic checkpoints. 0 saves only `best` and `last`."""
    keep: PositiveCount = 3
    """Number of periodic checkpoints to keep; older ones are deleted."""
    best_by: str | None = None
    """The metric whose highest value chooses `best`; `-NAME` is lowest. Left out, the return, or a game's rating."""


class MetricsSettings(Settings):
    every_steps: PositiveCount = 1000
    """Env steps between rows of training metrics, or gradient updates in an offline run."""


class SnapshotSettings(Settings):
    enabled: bool = True
    """Save snapshots of the full training state, including the replay buffer, so that the run can resume."""
    every_seconds: NonNegative | None = None
    """Seconds between snapshots. By default 60, or more if snapshots would take over 2% of the run's time."""


def as_opponent(value: Any) -> Any:
    if not (isinstance(getattr(value, "path", value), str | os.PathLike) or callable(value)):
        raise UsageError(f"An opponent is self, random, a run or a function, and not {value!r:.80}")
    return value if value in ("self", "random") else as_function_or_run(value)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Opponents = Annotated[
    list[Annotated[str, BeforeValidator(as_opponent)]], BeforeValidator(_as_list), Field(min_length=1)
]


class GameSettings(Settings):
    competitive: Annotated[bool | Literal["auto"], Rule.TASK] = "auto"
    """Whether the sides of a multi-agent env play against each other. `auto` judges by the returns of random play."""
    opponents: Opponents | None = None
    """Whom to train against, in equal shares: `self`, `random`, a run or `module:function`. Left out, `self`."""
    evaluate_against: Annotated[Opponents | None, Rule.TASK] = None
    """Whom evaluations play, named likewise. Left out, `random` if the players compete, and otherwise `self`."""
    pool_share: Fraction = 0.2
    """The share of competitive games against `self` in which the opponent has earlier weights, from the pool."""
    pool_size: PositiveCount = 10
    """The most earlier weights that the pool holds. The oldest leave first."""
    pool_every: PositiveCount = 10_000
    """Env steps between additions to the pool."""

    @field_validator("evaluate_against")
    @classmethod
    def _self_is_alone(cls, names: list[str] | None) -> list[str] | None:
        if names and "self" in names and len(names) > 1:
            raise ValueError("self puts the policy in every seat, so list it alone or not at all")
        return names


ExperimentName = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Tracker = Annotated[str | dict[str, Any], BeforeValidator(as_name)]


class Config(Settings):
    """The settings of a run, as `compile_config` returns them. Read a key as `cfg.policy.learn.batch_size`.

    `policy` is an instance of the algorithm's `Settings`. A policy that is built from it keeps that very object.
    """

    exp_name: Annotated[ExperimentName, Rule.AT_START, Rule.PER_RUN] = "run"
    """Experiment name: a script's run folder, or for `rlpipe train` the start of the folder's name in `runs/`."""
    seed: Annotated[Count, Rule.FIXED, Rule.PER_RUN] = 0
    """Random seed of the run, from which the seeds of the model, the envs and sampling are derived."""
    max_env_step: Annotated[PositiveCount | None, Rule.AT_START] = None
    """Total env steps to train for."""
    recipe: Annotated[str | None, BeforeValidator(as_name), Rule.FIXED] = None
    """The training loop: `on_policy`, `off_policy`, `offline` or `module:function`. Left out, the algorithm's own."""
    baseline: Annotated[str | None, BeforeValidator(as_function_name), Rule.AT_START, Rule.PER_RUN] = None
    """A function from an observation to an action, as `module:function`, to score beside the run when it ends."""
    async_mode: Annotated[bool, Rule.AT_START] = False
    """Collect the next rollout on a second thread while the learner trains, with weights that are one iteration old."""
    rank_timeout: Annotated[Positive, Rule.AT_START] = 600.0
    """Seconds without progress on any DDP rank after which the job ends; also the wait for a job's last evaluation."""
    nodes_may_differ: Annotated[list[str], Rule.AT_START] = Field(default_factory=list)
    """Keys or sections, such as `env.kwargs`, in which the other nodes of a job may differ from this learner."""
    trackers: Annotated[list[Tracker], Rule.AT_START, Rule.PER_RUN] = Field(default_factory=list)
    """Experiment trackers: `wandb`, `mlflow` or `module:Class`, each alone or mapped to keyword arguments."""
    checkpoint: Annotated[CheckpointSettings, Rule.AT_START] = Field(default_factory=CheckpointSettings)
    metrics: Annotated[MetricsSettings, Rule.AT_START] = Field(default_factory=MetricsSettings)
    snapshot: Annotated[SnapshotSettings, Rule.AT_START] = Field(default_factory=SnapshotSettings)
    games: Annotated[GameSettings, Rule.AT_START] = Field(default_factory=GameSettings)
    env: EnvSettings = Field(default_factory=EnvSettings)
    policy: SerializeAsAny[PolicySettings] = Field(default_factory=PolicySettings)
    _is_trusted: bool = False

    @field_validator("policy", mode="before")
    @classmethod
    def _with_its_algorithms_schema(cls, section: Any) -> Any:
        name = as_name(lookup(section, "type"))
        if name is None or isinstance(section, PolicySettings):
            return section
        return algorithm(name).Settings.model_validate(section)

    @property
    def is_trusted(self) -> bool:
        """Whether it was compiled with `trust`, so that the runs that it names may name any code."""
        return self._is_trusted

    def mark_as_trusted(self) -> None:
        self._is_trusted = True

    # Unlike those of a section, these two need an instance: which keys there are depends on its algorithm.

    def has_rule(self, key: str, rule: Rule) -> bool:  # type: ignore[override]
        """Whether a dotted key, such as `policy.learn.optimizer`, or a section or mapping that it is in, has `rule`."""
        if key.startswith("policy."):
            return self.policy.has_rule(key.removeprefix("policy."), rule)
        return super().has_rule(key, rule)

    def keys_with(self, rule: Rule) -> list[str]:  # type: ignore[override]
        """The dotted keys that have `rule`, including the algorithm's own."""
        return [key for key in declared_keys(schema_for(type(self.policy))) if self.has_rule(key, rule)]


TOP_LEVEL_KEYS = frozenset(Config.model_fields)


@cache
def schema_for(policy: type[PolicySettings]) -> type[Config]:
    """A class that declares every key of one algorithm's config, for listing and checking keys."""
    return create_model("Config", __base__=Config, policy=(policy, ...))


def budget_of(config: Mapping[str, Any]) -> int | None:
    """The limit that a raw or compiled config sets on its run, in the unit of its algorithm's `clock`."""
    schema = algorithm(as_name(lookup(config, "policy.type"))).Settings
    budget: int | None = lookup(config, schema.clock.key)
    return budget
