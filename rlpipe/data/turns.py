"""Turn a rollout of a turn-based game's moves into each player's transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch, leaves


class Turns:
    """Joins each move with all that its player is paid, and what it then sees, when it moves again or ends.

    A move whose outcome is not known when a rollout ends is delivered with a later one.
    """

    def __init__(self) -> None:
        self._open: Batch | None = None  # a step with each player's unfinished move, and its reward so far

    def state_dict(self) -> dict[str, Any]:
        """The moves that wait for their outcome."""
        return {"open": self._open}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._open = state["open"]

    def transitions(self, steps: Batch) -> Batch:
        """From `[steps, streams]` that are `valid` on a player's turn, each player's turns one after another.

        A column with fewer than the longest is padded with rows that are not `valid`.
        """
        if self._open is not None and _layout(self._open) == _layout(steps):  # a resume may change the envs
            steps = Batch.concatenate([self._open, steps])
        closed_at, reward, self._open = _follow(steps)
        is_closed = closed_at >= 0
        moves = np.argsort(~is_closed, 0, kind="stable")[: max(1, is_closed.sum(0).max())]
        columns = np.broadcast_to(np.arange(moves.shape[1]), moves.shape)
        valid = is_closed[moves, columns]
        if valid.any():  # padding repeats real rows, since observation statistics read it too
            real = np.resize(np.flatnonzero(valid), valid.size).reshape(valid.shape)
            moves, columns = (np.where(valid, each, each.ravel()[real]) for each in (moves, columns))
        rows: Batch = steps[moves, columns]
        outcomes = steps[closed_at[moves, columns], columns]
        for name in ("next_obs", "next_action_mask"):
            if name in rows:
                rows[name] = outcomes[name]
        rows.reward = reward[moves, columns] * valid
        rows.terminated, rows.truncated = outcomes.terminated & valid, outcomes.truncated | ~valid
        rows.valid, rows.stream = valid, np.where(valid, rows.stream, -1)
        return rows


def _follow(steps: Batch) -> tuple[NDArray[np.int64], NDArray[np.float32], Batch]:
    """For each move, the step whose `next_obs` is its outcome, or -1, and its whole reward. Then the open moves."""
    closed_at, total = np.full(steps.valid.shape, -1), np.zeros(steps.valid.shape, np.float32)
    valid, reward, stream, has_ended = steps.valid, steps.reward, steps.stream, steps.terminated | steps.truncated
    latest = np.full(valid.shape[1], -1)  # the step of each player's open move
    for step in range(len(valid)):
        if step:
            latest[stream[step] != stream[step - 1]] = -1  # its env was restarted, so the move has no outcome
        again = np.flatnonzero(valid[step] & (latest >= 0))
        closed_at[latest[again], again] = step - 1
        latest[valid[step]] = step
        waiting = np.flatnonzero(latest >= 0)
        total[latest[waiting], waiting] += reward[step, waiting]
        over = waiting[has_ended[step, waiting]]
        closed_at[latest[over], over] = step
        latest[over] = -1
    columns = np.arange(len(latest))
    still_open = steps[latest, columns]
    still_open.reward, still_open.valid = total[latest, columns], latest >= 0
    for name in ("next_obs", "next_action_mask", "terminated", "truncated"):  # in case the next step is its turn
        if name in steps:
            still_open[name] = steps[name][-1]
    return closed_at, total, Batch.stack([still_open])


def _layout(steps: Batch) -> list[tuple[str, tuple[int, ...]]]:
    return [(path, field.shape[1:]) for path, field in leaves(steps)]
