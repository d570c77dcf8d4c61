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
    """Gradient updates between periodic checkpoints. 0 saves only `best` and `last`."""
    keep: PositiveCount = 3
    """Number of periodic checkpoints to keep; older ones are deleted."""


class MetricsSettings(Settings):
    every_steps: PositiveCount = 1000
    """Env steps between rows of training metrics, or gradient updates in an offline run."""


class SnapshotSettings(Settings):
    enabled: bool = True
    """Save snapshots of the full training state, including the replay buffer, so that the run can resume."""
    every_seconds: NonNegative | None = None
    """Seconds between snapshots. By default 60, or more if snapshots would take over 2% of the run's time."""


class RunSettings(Settings):
    exp_name: str = Field(default="run", min_length=1, coerce_numbers_to_str=True)
    """Experiment name: a script's run folder, or for `rlpipe train` the start of the folder's name in `runs/`."""
    seed: Count = 0
    """Random seed of the run, from which the seeds of the model, the envs and sampling are derived."""
    max_env_step: PositiveCount | None = None
    """Total env steps to train for."""
    recipe: Annotated[str | None, BeforeValidator(as_name)] = None
    """The training loop: `on_policy`, `off_policy`, `offline` or `module:function`. Left out, the algorithm's own."""
    async_mode: bool = False
    """Collect the next rollout on a second thread while the learner trains, with weights that are one iteration old."""
    rank_timeout: Positive = 600.0
    """Seconds without progress on any DDP rank after which the job ends; also the wait for a job's last evaluation."""
    trackers: list[Annotated[str | dict[str, Any], BeforeValidator(as_name)]] = Field(default_factory=list)
    """Experiment trackers: `wandb`, `mlflow` or `module:Class`, each alone or mapped to keyword arguments."""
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
    """A run's training budget: gradient updates if it is offline, else env steps."""
    budget: int | None = (config.get("policy") or {}).get("max_updates") or config.get("max_env_step")
    return budget
