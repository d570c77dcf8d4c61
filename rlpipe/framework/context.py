"""What middleware pass to each other."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from rlpipe.data.batch import Batch
from rlpipe.envs.episode import Episode
from rlpipe.utils.arrays import register

__all__ = ["Context", "OnlineRLContext"]  # DI-engine's scripts import them from here


def _input(writer: str, **default: Any) -> Any:
    """A field that is empty until a middleware writes it. `writer` is the scheduler's advice when none does."""
    return field(metadata={"writer": writer}, **(default or {"default": None}))


@dataclass
class Context:
    """Renewed for each iteration. Middleware may add fields, and `keep` makes those survive."""

    counters: ClassVar[tuple[str, ...]] = ("total_step",)

    total_step: int = 0
    """Iterations finished."""
    _kept: tuple[str, ...] = field(default=(), repr=False)

    def keep(self, *names: str) -> None:
        """Carry these fields into all later iterations, and into snapshots."""
        self._kept = tuple(dict.fromkeys((*self._kept, *names)))

    def renew(self) -> Self:
        fresh = type(self)()
        vars(fresh).update(self.state_dict())
        return fresh

    def state_dict(self) -> dict[str, Any]:
        values = vars(self)
        return {name: values[name] for name in (*self.counters, "_kept", *self._kept) if name in values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def missing(self, name: str) -> str | None:
        """None if `name` can be read before any middleware has run; else what kind of middleware writes it."""
        for each in fields(self):
            if each.name == name and name not in self._kept:
                return each.metadata.get("writer")
        return None if hasattr(self, name) else "a middleware that writes it"


@dataclass
class Evaluation:
    """The result of one evaluation, with a copy of the weights that earned it."""

    returns: list[float]
    lengths: list[int]
    env_step: int
    train_iter: int
    weights: dict[str, Any] = field(repr=False)
    info: dict[str, float] = field(default_factory=dict)
    """The mean over its episodes of each of `env.info_keys`, and of `is_success`."""

    @property
    def mean_return(self) -> float:
        return sum(self.returns) / len(self.returns)


register(Evaluation, "Evaluation", vars, lambda values: Evaluation(**values))


@dataclass
class OnlineRLContext(Context):
    counters = (*Context.counters, "env_step", "env_episode", "train_iter")

    env_step: int = 0
    """Transitions collected, by the whole job."""
    env_episode: int = 0
    """Episodes finished, by the whole job."""
    train_iter: int = 0
    """Gradient updates."""

    collect_kwargs: dict[str, Any] = _input("eps_greedy_handler", default_factory=dict)
    """Arguments for the policy's exploration, such as `eps`."""
    trajectories: Batch | None = _input("StepCollector or EpisodeCollector")
    """This iteration's experience, `[steps, envs, ...]`."""
    finished_episodes: list[Episode] = field(default_factory=list)
    """The `score`, `length` and `info` of each episode that ended in `trajectories`."""
    policy_lag: int | None = None
    """The updates made since the weights that collected `trajectories`, where another process or thread did."""
    train_data: Batch | None = _input("gae_estimator or offpolicy_data_fetcher")
    """What the trainer is to learn from."""
    train_output: dict[str, float] | None = None
    """Metrics of this iteration's updates, as means, if there were any. They go to the run's metrics."""
    eval_value: float | None = None
    """The mean return, in an iteration that evaluated."""
    eval_output: Evaluation | None = None
    """All of that evaluation."""
