"""Rollouts of multi-agent envs: one copy of the global state, and rewards that come after an agent has left."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch, expanded, to_arrays, tree_map
from rlpipe.data.columns import Rollout, Rows, like, zeros
from rlpipe.data.repeated import Repeated


class LateRewards:
    """Adds what an agent is paid after it has left, until it returns or the episode ends, to its last step's reward.

    That may outlast the rollout. Once the env has been seen to pay so, such a step is held back: it is marked as not
    `valid`, and delivered with its whole reward in a later rollout, in a row from which the agent is absent.
    """

    def __init__(self) -> None:
        self._pays_late = False
        self._open: dict[int, tuple[Batch, bool]] = {}  # by column: a last step, and whether it is to be delivered
        self._due: list[tuple[int, Batch]] = []  # an agent's index, and a step whose reward is whole

    def state_dict(self) -> dict[str, Any]:
        """The steps that wait for a reward or for delivery."""
        return {"pays_late": self._pays_late, "open": self._open, "due": self._due}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._pays_late, self._open, self._due = state["pays_late"], state["open"], state["due"]

    def credit(self, rollout: Batch, ended: Sequence[Iterable[int]], agents: int) -> None:
        """Change a `[steps, envs * agents]` rollout in place. `ended` has each step's envs whose episode ended."""
        by_env = np.zeros((len(ended), rollout.reward.shape[1] // agents), bool)
        for step, envs in enumerate(ended):
            by_env[step, list(envs)] = True
        over = by_env.repeat(agents, 1)
        names = "reward", "terminated", "truncated", "valid", "stream"
        steps = to_arrays(rollout.select(*names)).map(np.copy)
        steps.over, steps.late = over, np.where(steps.valid, 0, steps.reward)
        steps.reward[~steps.valid] = 0
        self._pays_late |= bool(steps.late.any())
        self._follow_open_steps(steps, agents)
        unsettled = []
        for step, column in np.argwhere(steps.valid & (steps.terminated | steps.truncated) & ~over).tolist():
            paid, is_settled = _absence(steps[step + 1 :, column], steps.stream[step, column])
            steps.reward[step, column] += paid
            if not is_settled:
                unsettled.append((step, column))
        for step, column in unsettled:
            row = to_arrays(expanded(rollout[[step], [column]]))
            row.reward = steps.reward[[step], [column]]
            self._open[column] = row, self._pays_late
            if self._pays_late:
                _hold_back(steps, step, column)
        for name in names:
            rollout[name] = like(rollout[name], steps[name])
        self._deliver(rollout, ~steps.valid, agents)

    def _follow_open_steps(self, steps: Batch, agents: int) -> None:
        earlier, self._open = self._open, {}
        for column, (row, is_owed) in earlier.items():
            paid, is_settled = 0.0, True
            if column < steps.reward.shape[1]:  # or the run was resumed with fewer envs
                paid, is_settled = _absence(steps[:, column], row.stream[0])
            row, is_owed = Batch(row, reward=row.reward + np.float32(paid)), is_owed or paid != 0
            if not is_settled:
                self._open[column] = row, is_owed
            elif is_owed:
                self._due.append((column % agents, row))

    def _deliver(self, rollout: Batch, is_free: NDArray[np.bool_], agents: int) -> None:
        """Write the steps that are due into free rows of their agents. Each ends a trajectory, so any row will do."""
        due, self._due, places, rows = self._due, [], [], []
        for agent, row in due:
            free = np.argwhere(is_free[:, agent::agents])
            if not len(free):
                self._due.append((agent, row))
                continue
            place = free[0, 0], free[0, 1] * agents + agent
            is_free[place] = False
            places.append(place)
            rows.append(row)
        if rows:
            steps, columns = np.transpose(places)
            joined = Batch.concatenate(rows)
            joined.stream = to_arrays(rollout.stream)[steps, columns]
            tree_map(lambda field, values: _write(field, steps, columns, values), rollout, joined)


class TeamRollout(Rollout):
    """The rollout of envs with `agents` streams each. `obs.state` is stored once for each env, not for each agent."""

    def __init__(self, steps: int, agents: int) -> None:
        super().__init__(steps)
        self._agents = agents

    @property
    def batch(self) -> Batch:
        """The steps so far, as `[steps, envs * agents, ...]`."""
        rollout = super().batch
        for name in ("obs", "next_obs"):
            if "state" in rollout[name]:
                rollout[name] = Batch(rollout[name], state=tree_map(self._for_each_agent, rollout[name].state))
        return rollout

    def add(self, step: Mapping[str, Any]) -> None:
        """Write one step of whole teams."""
        step = dict(step)
        for name in ("obs", "next_obs"):
            if "state" in step[name]:
                step[name] = Batch(step[name], state=step[name].state[:: self._agents])
        super().add(step)

    def _for_each_agent(self, by_env: Any) -> Repeated:
        steps, envs, *shape = by_env.shape
        index = np.arange(steps * envs).reshape(steps, envs).repeat(self._agents, 1)
        return Repeated(by_env.reshape(steps * envs, *shape), like(by_env, index))


def _absence(following: Batch, stream: int) -> tuple[float, bool]:
    """What an agent that has left is paid in the steps that follow, and whether its absence ends in them."""
    is_later = following.valid | (following.stream != stream)  # it is back, or its env was restarted
    is_later[1:] |= following.over[:-1]
    length = int(np.argmax(is_later)) if is_later.any() else len(is_later)
    return float(following.late[:length].sum()), bool(is_later.any() or following.over.any())


def _hold_back(steps: Batch, step: int, column: int) -> None:
    """Make a row like that of an absent agent. The step before it then bootstraps, as at a rollout's end."""
    steps.valid[step, column] = steps.terminated[step, column] = False
    steps.reward[step, column], steps.truncated[step, column] = 0, True
    if step and not steps.terminated[step - 1, column]:
        steps.truncated[step - 1, column] = True


def _write(field: Any, steps: Rows, columns: Rows, rows: Any) -> None:
    if type(field) is Repeated:
        count = len(field.values)
        grown = zeros(count + len(rows), field.values[0])
        grown[:count], grown[count:] = field.values, like(grown, rows)
        field.values = grown
        field, rows = field.index, count + np.arange(len(rows))
    field[like(field, steps), like(field, columns)] = like(field, rows)
