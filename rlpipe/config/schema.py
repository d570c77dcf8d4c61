"""The top level of a config. The `env` and `policy` sections have their schemas beside their code."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from rlpipe.envs.settings import EnvSettings
from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.imports import as_name
from rlpipe.utils.settings import Count, NonNegative, Positive, PositiveCount, Settings


class CheckpointSettings(Settings):
    train_freq: Count = 1000
    """Gradient updates between saved weights. 0 saves only `best` and `last`."""
    keep: PositiveCount = 3
    """How many of these periodic files stay."""


class MetricsSettings(Settings):
    every_steps: PositiveCount = 1000
    """Env steps between rows of training metrics. Offline, updates."""


class SnapshotSettings(Settings):
    enabled: bool = True
    """Save all that resuming needs, the replay buffer included."""
    every_seconds: NonNegative | None = None
    """The time between snapshots. Left out, it is 60 s, or more if they would take over 2% of the time."""


class RunSettings(Settings):
    exp_name: str = Field(default="run", min_length=1, coerce_numbers_to_str=True)
    """The run folder of a script; the start of its name under `runs/` for `rlpipe train`."""
    seed: Count = 0
    """The root of every random stream."""
    max_env_step: PositiveCount | None = None
    """The run's budget of env steps."""
    async_mode: bool = False
    """Collect the next rollout on a second thread while the learner trains, with weights that are one iteration old."""
    rank_timeout: Positive = 600.0
    """Seconds without progress on any DDP rank after which the job ends; also the wait for a job's last evaluation."""
    trackers: list[Annotated[str | dict[str, Any], BeforeValidator(as_name)]] = Field(default_factory=list)
    """Where else metrics go: `wandb`, `mlflow` or `module:Class`, alone or mapped to keyword arguments."""
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)
    snapshot: SnapshotSettings = Field(default_factory=SnapshotSettings)
    env: EnvSettings = Field(default_factory=EnvSettings)


TOP_LEVEL_KEYS = frozenset({"policy", *RunSettings.model_fields})


@cache
def schema_for(policy: type[PolicySettings]) -> type[RunSettings]:
    """The schema of a whole config around that of one algorithm's `policy` section."""
    return create_model("Config", __base__=RunSettings, policy=(policy, ...))


def budget_of(config: Mapping[str, Any]) -> int | None:
    """A run's budget on its clock: in updates if it is offline, and else in env steps."""
    budget: int | None = (config.get("policy") or {}).get("max_updates") or config.get("max_env_step")
    return budget
