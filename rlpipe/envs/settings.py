"""The `env` section of the config."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, WrapValidator, field_validator

from rlpipe.envs.callables import FactoryId, as_env_id
from rlpipe.envs.infos import Reduction
from rlpipe.envs.spaces.observations import ChannelAxis
from rlpipe.envs.teams.ids import PREFIX, module_of
from rlpipe.utils.errors import UsageError
from rlpipe.utils.plain import with_types
from rlpipe.utils.settings import Copies, Count, EnvCount, Number, Positive, PositiveCount, Rule, Settings

_RESET_TIMEOUT = 300.0


def _keep_factory(value: Any, as_text: Callable[[Any], str | None]) -> str | None:
    named = as_env_id(value)
    return named if isinstance(named, FactoryId) else as_text(value)


EnvId = Annotated[str | None, WrapValidator(_keep_factory), PlainSerializer(lambda env_id: env_id)]


class ManagerSettings(Settings):
    type: Literal["auto", "base", "subprocess", "vector"] = "auto"
    """Where envs run: this process (`base`), workers (`subprocess`) or a native `vector` env. `auto` picks one."""
    workers: Copies | None = None
    """The number of worker processes of the `subprocess` manager. Left out, one per core."""
    step_timeout: Positive | None = 60.0
    """Timeout in seconds for an env's step, under the `subprocess` manager."""
    reset_timeout: Positive | None = _RESET_TIMEOUT
    """Timeout in seconds for making an env and for its first reset. The default applies only in worker processes."""
    max_restarts: Count = 0
    """How many times the `subprocess` manager may restart a crashed or hung worker before the run fails."""

    @property
    def timeout_in_process(self) -> float | None:
        """The timeout for envs in this process. It needs SIGALRM, so it applies only if the user has changed it."""
        return None if self.reset_timeout == _RESET_TIMEOUT else self.reset_timeout

    @property
    def asks_for_workers(self) -> bool:
        """Whether the envs are to run in worker processes, whichever envs they are."""
        return self.type == "subprocess" or self.max_restarts > 0

    def refuse_restarts(self) -> None:
        if self.max_restarts:
            raise UsageError("env.manager.max_restarts needs envs in workers; set env.manager.type to subprocess")


class EnvSettings(Settings):
    env_id: Annotated[EnvId, Rule.FIXED, Rule.TASK, Rule.RECORDED] = None
    """The env: a Gymnasium id, `module:Id` to import it first, `module:Name` of a factory, or `pettingzoo:ID`."""
    kwargs: Annotated[dict[str, Any], Rule.TASK, Rule.RECORDED] = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`, or for the class or function."""
    eval_env_id: Annotated[EnvId, Rule.TASK, Rule.TRAINING_ONLY] = None
    """A separate env for evaluation, with the same spaces and named like `env_id`. `kwargs` do not apply to it."""
    info_keys: dict[str, Reduction] = Field(default_factory=dict)
    """Numbers in `info` to log, each as its `sum`, `mean`, `max`, `min` or `last` over an episode: `{cost: sum}`."""
    obs_keys: Annotated[list[str], Field(min_length=1), Rule.FIXED, Rule.RECORDED] | None = None
    """The keys of a Dict observation that the policy sees. Left out, all of them."""
    mask_method: Annotated[bool, Rule.FIXED] = True
    """Take action masks from the env's `action_masks()`, if it has that method."""
    wrappers: Annotated[list[str | dict[str, Any]], Rule.TASK, Rule.RECORDED] = Field(default_factory=list)
    """Env wrappers, in order: `Name` in `gymnasium.wrappers` or `module:Name`, alone or mapped to keyword arguments."""
    channel_axis: Annotated[ChannelAxis, Rule.FIXED, Rule.RECORDED] = "auto"
    """An image's channel axis. `shorter` is the shorter end, `auto` first looks for a square, and `none` flattens."""
    frame_stack: Annotated[Copies | None, Rule.FIXED, Rule.TASK, Rule.RECORDED] = None
    """How many of an episode's latest observations the policy sees at once. Left out, 1, or 4 for Atari."""
    is_train: Annotated[bool, Rule.TRAINING_ONLY] = False
    """Atari: reward clipping and episodic life. `rlpipe train` sets it for the collector's envs."""
    noop_max: Annotated[Count, Rule.TASK, Rule.RECORDED] = 30
    """Atari: each game starts with a random number of no-op frames, up to this many."""
    auto_fire: Annotated[bool, Rule.TASK, Rule.RECORDED] = False
    """Atari: press FIRE at the start of each life, for games such as Breakout that wait for it."""
    collector_env_num: Annotated[EnvCount, Rule.LOCAL, Rule.TRAINING_ONLY] = 8
    """The number of parallel envs that collect experience."""
    evaluator_env_num: Annotated[EnvCount, Rule.LOCAL] = 5
    """The number of parallel envs that play evaluation episodes."""
    n_evaluator_episode: Annotated[PositiveCount, Rule.TRAINING_ONLY] = 10
    """Episodes in one evaluation."""
    max_evaluator_steps: Annotated[PositiveCount, Rule.TASK] = 100_000
    """The step limit of an evaluation episode. A longer one is truncated, with a warning."""
    stop_value: Annotated[Number | None, Rule.TRAINING_ONLY] = None
    """The run ends when an evaluation's mean return reaches this."""
    allow_running_statistics: bool = False
    """Only warn of `NormalizeObservation` and `NormalizeReward` wrappers, whose statistics no checkpoint holds."""
    manager: Annotated[ManagerSettings, Rule.LOCAL] = Field(default_factory=ManagerSettings)

    @field_validator("kwargs", "wrappers", mode="before")
    @classmethod
    def _restore_types(cls, value: Any) -> Any:
        return with_types(value)

    @field_validator("info_keys", mode="before")
    @classmethod
    def _each_with_its_reduction(cls, value: Any) -> Any:
        if isinstance(value, list | tuple | str):
            raise ValueError("Input should map each key to sum, mean, max, min or last, as in {cost: sum}")
        return value

    @property
    def named_code(self) -> list[str]:
        """The envs and wrappers that this section names. Those in a user's module have the form `module:Name`."""
        names = []
        for env_id in filter(None, (self.env_id, self.eval_env_id)):
            names.append(f"{module_of(env_id)}:parallel_env" if env_id.startswith(PREFIX) else env_id)
        return names + [entry if isinstance(entry, str) else next(iter(entry), "") for entry in self.wrappers]


Section = EnvSettings | Mapping[str, Any]
"""The config's `env` section, or the same keys as a user wrote them."""


def evaluation_env(section: Section) -> EnvSettings:
    """The settings with which to make the envs of an evaluation."""
    settings = EnvSettings.parse(section, "env")
    if settings.eval_env_id is None:
        return settings
    return settings.model_copy(update={"env_id": settings.eval_env_id, "kwargs": {}, "eval_env_id": None})
