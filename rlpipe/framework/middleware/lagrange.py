"""Keeping costs within limits, by Lagrange multipliers under PID control (Stooke et al., 2020)."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch, to_arrays
from rlpipe.data.buffer.replay import BufferMiddleware, ReplayBuffer
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.constraints import LagrangeSettings
from rlpipe.utils.distributed import totals
from rlpipe.utils.errors import UsageError

_SMALL, _LARGEST = 0.05, 50.0  # weights of a cost, when costs and rewards each have a standard deviation of 1
_EPISODES = 4  # that count as much as the mean cost so far
_FURTHEST = 10.0  # the factor by which greedy costs are taken to differ from those of training, at most
_MARGIN = 0.03  # of the limit; aiming at the limit itself would leave half of all evaluations over it
_UPDATES, _SHARE_OF_BUDGET = 1000, 0.05  # the integral's unit of time is the shorter of these
_IMPATIENCE = 3.0  # how much an error's weight grows in each unit of time that it lasts
_LONGEST = 0.5  # the most time that one episode's error is integrated over


@dataclass
class _Controller:
    """A PID controller of `log(1 + weight / _SMALL)`. On that scale, one set of gains suits weights of any size."""

    cost: float | None = None
    integral: float = 0.0
    weight: float = 0.0
    waited: float = 0.0
    """The time for which the error has kept its sign. A small error that lasts is integrated as a large one."""
    greedy_share: float = 1.0
    """The cost in evaluations over that in training, whose episodes explore."""
    share_age: float = 0.0
    """The time since that was measured. The older it is, the less it counts beside a new measurement."""

    def calibrate(self, greedy_cost: float) -> None:
        if self.cost and self.cost > 0 and greedy_cost >= 0:
            share = min(max(greedy_cost / self.cost, 1 / _FURTHEST), _FURTHEST)
            kept, self.share_age = 0.5 ** max(self.share_age, 1), 0.0
            self.greedy_share = self.greedy_share**kept * share ** (1 - kept)

    def follow(self, cost: float, episodes: float, limit: float, time: float, gains: LagrangeSettings) -> None:
        """Take the mean `cost` of some new episodes."""
        before = cost if self.cost is None else self.cost
        self.cost = before + (cost - before) * episodes / (episodes + _EPISODES)
        earlier, error = (_error(self.greedy_share * each, limit) for each in (before, self.cost))
        rise = max(0.0, error - earlier)
        top = math.log1p(_LARGEST / _SMALL)
        self.share_age += time
        time = min(time, _LONGEST)
        self.waited = self.waited + time if error * earlier > 0 else 0.0
        urgent = min(max(error * (1 + _IMPATIENCE * self.waited), -1.0), 1.0)
        self.integral = min(max(self.integral + gains.ki * urgent * time, 0.0), top)
        self.weight = _SMALL * math.expm1(min(max(self.integral + gains.kp * error + gains.kd * rise, 0.0), top))


@dataclass
class _Spread:
    """The count, the sum and the sum of squares of all ranks' values so far."""

    powers: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])

    def add(self, values: Any) -> None:
        values = values.astype(np.float64)
        new = totals(len(values), float(values.sum()), float(values @ values))
        self.powers = [old + more for old, more in zip(self.powers, new, strict=True)]

    @property
    def size(self) -> float:
        """The standard deviation, or the size of a constant, or 1 for zeros."""
        count, total, squares = self.powers
        mean_square = squares / max(count, 1)
        variance = mean_square - (total / max(count, 1)) ** 2
        return math.sqrt(variance if variance > 1e-9 * mean_square else mean_square) or 1.0


class lagrange_penalty(Bundled):
    """Subtracts each cost in `policy.constraints`, times its multiplier, from the rewards that are learned from.

    Those are the rewards of `ctx.trajectories`, or, given a buffer, of each batch that is sampled from it.
    It logs `KEY_limit` and `KEY_multiplier`, which is in units of reward for each unit of cost.
    """

    reads = ("trajectories",)

    def __init__(self, cfg: Config, buffer_: ReplayBuffer | None = None) -> None:
        self.uses, self._cfg, self._buffer = Uses(cfg=cfg), cfg, buffer_
        self._limits: dict[str, float] = cfg.policy["constraints"]
        self._controllers = {key: _Controller() for key in self._limits}
        self._costs, self._rewards = {key: _Spread() for key in self._limits}, _Spread()
        self._last = [0, 0]  # the updates and the env steps when the controllers last followed
        if buffer_ is not None and (cfg.policy.get("nstep", 1) > 1 or cfg.policy.get("dataset")):
            raise UsageError(
                "policy.constraints needs each step's own cost, so it works with neither nstep above 1 nor a dataset "
                "in replay; set nstep to 1, and learn from a dataset with bc and --init-from"
            )

    @property
    def multipliers(self) -> dict[str, float]:
        """The reward that each unit of a cost takes away."""
        return {
            key: each.weight * self._rewards.size / self._costs[key].size for key, each in self._controllers.items()
        }

    def on_start(self, task: Task) -> None:
        if self._buffer is not None:
            self._buffer.use(_Penalized(self))

    def __call__(self, ctx: OnlineRLContext) -> None:
        rollout = self.trajectories(ctx)
        steps = to_arrays(rollout.select("reward", "info", "valid").flatten())
        steps = steps[steps.valid] if "valid" in steps else steps
        self._rewards.add(steps.reward)
        for key, spread in self._costs.items():
            spread.add(steps.info[key])
        self._control(ctx)
        for key, multiplier in self.multipliers.items():
            current_task().log(f"{key}_limit", self._limits[key])
            current_task().log(f"{key}_multiplier", multiplier)
        if self._buffer is None:
            self.penalize(rollout)

    def on_evaluation(self, result: Evaluation) -> None:
        """The limit is for the greedy policy, since that is what is shipped."""
        for key, controller in self._controllers.items():
            controller.calibrate(result.info[key])

    def penalize(self, batch: Batch) -> None:
        """Subtract the penalties from `batch.reward`."""
        for key, multiplier in self.multipliers.items():
            batch.reward = batch.reward - multiplier * batch.info[key]

    def state_dict(self) -> dict[str, Any]:
        by_key = {key: (asdict(self._controllers[key]), self._costs[key].powers) for key in self._limits}
        return {"costs": by_key, "rewards": self._rewards.powers, "last": self._last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rewards.powers, self._last = state["rewards"], state["last"]
        for key in state["costs"].keys() & self._limits.keys():
            controller, self._costs[key].powers = state["costs"][key]
            self._controllers[key] = _Controller(**controller)

    def _control(self, ctx: OnlineRLContext) -> None:
        episodes = ctx.finished_episodes
        count, *sums = totals(len(episodes), *(sum(each.info[key] for each in episodes) for key in self._limits))
        if count:
            budget = current_task().setup.clock.budget or math.inf
            updates, steps = ctx.train_iter - self._last[0], ctx.env_step - self._last[1]
            time = max(updates / _UPDATES, steps / budget / _SHARE_OF_BUDGET if updates else 0)
            self._last = [ctx.train_iter, ctx.env_step]
            for (key, limit), total in zip(self._limits.items(), sums, strict=True):
                self._controllers[key].follow(total / count, count, limit, time, self._cfg.policy["lagrange"])


class _Penalized(BufferMiddleware):
    def __init__(self, penalty: lagrange_penalty) -> None:
        self._penalty = penalty

    def sampled(self, batch: Batch) -> None:
        self._penalty.penalize(batch)


def _error(cost: float, limit: float) -> float:
    """The excess as a share of the limit, from -1 to 1. Against a limit of 0, only its sign is known."""
    return min(max((cost - limit) / abs(limit) + _MARGIN, -1.0), 1.0) if limit else float(np.sign(cost))
