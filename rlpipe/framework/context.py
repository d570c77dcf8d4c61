"""The context, through which middleware pass data to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np

from rlpipe.data.batch import Batch
from rlpipe.envs.episode import Episode, mean_info, metric_name
from rlpipe.utils.arrays import register

__all__ = ["Context", "OnlineRLContext"]  # DI-engine's scripts import them from here


def _input(writer: str, **default: Any) -> Any:
    """Declare a field that a middleware must write. `writer` names that middleware in the error when none does."""
    return field(metadata={"writer": writer}, **(default or {"default": None}))


@dataclass
class Context:
    """The data that middleware share in one iteration.

    Each iteration gets a new context. Middleware may add fields; only the counters and those named in `keep` persist.
    """

    counters: ClassVar[tuple[str, ...]] = ("total_step",)
    """Names of the fields that always carry over to the next iteration."""

    total_step: int = 0
    """Number of pipeline iterations finished."""
    _kept: tuple[str, ...] = field(default=(), repr=False)

    def keep(self, *names: str) -> None:
        """Carry these fields into all later iterations, and into snapshots."""
        self._kept = tuple(dict.fromkeys((*self._kept, *names)))

    def renew(self) -> Self:
        """Return the next iteration's context, with only the counters and the kept fields."""
        fresh = type(self)()
        vars(fresh).update(self.state_dict())
        return fresh

    def state_dict(self) -> dict[str, Any]:
        """Return the counters and the kept fields, for a snapshot."""
        values = vars(self)
        return {name: values[name] for name in (*self.counters, "_kept", *self._kept) if name in values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the fields that `state_dict` returned."""
        vars(self).update(state)

    def missing(self, name: str) -> str | None:
        """Return which middleware must write the field `name` before it is read, or None if none has to."""
        for each in fields(self):
            if each.name == name and name not in self._kept:
                return each.metadata.get("writer")
        return None if hasattr(self, name) else "a middleware that writes it"


@dataclass
class Evaluation:
    """The result of one evaluation, with a copy of the evaluated weights."""

    returns: list[float]
    lengths: list[int]
    env_step: int
    train_iter: int
    weights: dict[str, Any] = field(repr=False)
    info: dict[str, float] = field(default_factory=dict)
    """The mean over its episodes of each of `env.info_keys`, and of `is_success`."""

    @classmethod
    def of(cls, episodes: Sequence[Episode], weights: dict[str, Any], env_step: int, train_iter: int) -> Self:
        """Summarise the episodes that `policy.weights()` played at these counters."""
        returns, lengths = [each.score for each in episodes], [each.length for each in episodes]
        return cls(returns, lengths, env_step, train_iter, weights, mean_info(episodes))

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return sum(self.returns) / len(self.returns)

    @property
    def metrics(self) -> dict[str, float]:
        """Its row of metrics, such as `eval_return` and `eval_info/cost`."""
        row = {
            "eval_return": self.mean_return,
            "eval_return_std": float(np.std(self.returns)),
            "eval_length": float(np.mean(self.lengths)),
        }
        return row | {metric_name("eval", key): value for key, value in self.info.items()}


register(Evaluation, "Evaluation", vars, lambda values: Evaluation(**values))


@dataclass
class OnlineRLContext(Context):
    """The context of an RL pipeline: step counters, and this iteration's rollout, training batch and results."""

    counters = (*Context.counters, "env_step", "env_episode", "train_iter")
    """Names of the fields that always carry over to the next iteration."""

    env_step: int = 0
    """Total env steps collected, over all processes."""
    env_episode: int = 0
    """Total training episodes finished, over all processes."""
    train_iter: int = 0
    """Total gradient updates."""

    collect_kwargs: dict[str, Any] = _input("eps_greedy_handler", default_factory=dict)
    """Arguments for the policy's exploration, such as `eps`."""
    trajectories: Batch | None = _input("StepCollector or EpisodeCollector")
    """The transitions collected in this iteration, as `[steps, envs, ...]`."""
    finished_episodes: list[Episode] = field(default_factory=list)
    """The `score`, `length` and `info` of each episode that ended in `trajectories`."""
    policy_lag: int | None = None
    """Gradient updates since the weights that collected `trajectories`. None unless collection is asynchronous."""
    train_data: Batch | None = _input("gae_estimator or offpolicy_data_fetcher")
    """The batch for the trainer: a rollout, or a sample from the replay buffer."""
    train_output: dict[str, float] | None = None
    """Mean losses and other metrics of this iteration's updates, or None without any. They are logged."""
    eval_value: float | None = None
    """Mean return of this iteration's evaluation, or None without one."""
    eval_output: Evaluation | None = None
    """This iteration's full evaluation: episode returns, lengths, info and weights. None without one."""
