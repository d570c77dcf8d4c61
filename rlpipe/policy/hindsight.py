"""Hindsight experience replay (Andrychowicz et al., 2017), as buffer middleware."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch, to_arrays
from rlpipe.data.buffer.episodes import EpisodeIndex
from rlpipe.data.buffer.priority import PriorityReplay
from rlpipe.data.buffer.replay import BufferMiddleware, ReplayBuffer
from rlpipe.data.columns import Rows, put, take
from rlpipe.envs.factory import has_only_vector_form, make_env, with_callable
from rlpipe.envs.goals import ACHIEVED, DESIRED, SUCCESS_KEYS, GoalTask, Infos, refuse_changed_goals
from rlpipe.envs.settings import EnvSettings
from rlpipe.policy.settings import HINDSIGHT_ALONE, HindsightSettings
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_CHECK_EVERY = 200  # batches
_ROUNDING_ROWS, _ROUNDING_SHARE = 2, 0.001  # rewards that may differ, as float32 moves a goal across a threshold
_PATIENCE = 5000  # batches in a row without a finished episode, before a warning


class HindsightReplay(BufferMiddleware):
    """Hindsight experience replay (HER): relabels a fraction `ratio` of each batch with achieved goals.

    The new goal is one achieved later in the same episode, and the reward is recomputed for it.
    `env` has the goal spaces and `compute_reward`; it is never reset or stepped. The stored rows do not change,
    and those of an episode that is under way keep their own goal.
    """

    def __init__(self, buffer: ReplayBuffer, env: Any, strategy: str = "future", ratio: float = 0.8) -> None:
        self._settings = HindsightSettings.parse({"strategy": strategy, "ratio": ratio}, "HindsightReplay")
        self._buffer, self._task = buffer, GoalTask(env)
        self._episodes = EpisodeIndex(buffer.storage)
        self._rng = np.random.default_rng(0)
        self._batches = self._idle = 0
        self._compared, self._differing = 0, set[int]()

    @classmethod
    def for_env(cls, buffer: ReplayBuffer, settings: EnvSettings, strategy: str = "future", ratio: float = 0.8) -> Self:
        """Make one for the env that a config's `env` section names."""
        if settings.env_id is None or has_only_vector_form(with_callable(settings)):
            raise UsageError(
                "policy.her needs a single env to compute rewards, and the config names none; in a pipeline of your "
                "own, call buffer.use(HindsightReplay(buffer, env, **cfg.policy.other.hindsight))"
            )
        with closing(make_env(settings)) as env:
            replay = cls(buffer, env, strategy, ratio)
        with closing(make_env(settings)) as env:  # a second one, so that no reward depends on a stale episode
            refuse_changed_goals(env, replay._task.name)
        return replay

    def pushed(self, rows: Rows) -> None:
        """Index the new rows by episode."""
        self._episodes.add(rows)

    def choose(self, rows: Rows, offered: Callable[[Rows], NDArray[np.bool_]], rng: np.random.Generator) -> Rows:
        """Return `rows` unchanged, and keep `rng` for sampling goals."""
        self._rng = rng  # share the sampler's generator, which is seeded and saved in snapshots
        return rows

    def sampled(self, batch: Batch) -> None:
        """Relabel the batch's goals in place, and recompute its rewards and terminations."""
        if "discount" in batch or self._buffer.uses(PriorityReplay):
            raise UsageError(f"Hindsight replay {HINDSIGHT_ALONE}")
        if self._batches % _CHECK_EVERY == 0:
            self._compare_with_env(batch)
        self._batches += 1
        left = self._episodes.steps_left(batch.row)
        self._note_progress(bool(left.any()))
        chosen = np.flatnonzero((self._rng.random(len(left)) < self._settings.ratio) & (left > 0))
        if not len(chosen):
            return
        steps = self._rng.integers(left[chosen]) if self._settings.strategy == "future" else left[chosen] - 1
        goals = self._buffer.storage.next_obs_part(ACHIEVED, self._episodes.later(batch.row[chosen], steps))
        terminated = to_arrays(take(batch.terminated, chosen))
        if terminated.any():  # an ending that the old goal does not explain, such as a fall, holds for the new one too
            terminated[terminated] = ~self._task.terminations(*_arguments(batch, chosen[terminated]))
        put(batch.obs[DESIRED], chosen, goals)
        put(batch.next_obs[DESIRED], chosen, goals)
        arguments = _arguments(batch, chosen)
        put(batch.reward, chosen, self._task.rewards(*arguments))
        put(batch.terminated, chosen, terminated | self._task.terminations(*arguments))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rebuild the episode index from the restored buffer."""
        storage = self._buffer.storage
        self._episodes = EpisodeIndex(storage)
        if storage.stop:
            self.pushed(np.arange(storage.start, storage.stop))

    def _compare_with_env(self, batch: Batch) -> None:
        """Raise if `compute_reward` does not reproduce the recorded rewards for the original goals."""
        computed = self._task.rewards(*_arguments(batch, np.arange(len(batch.row))))
        recorded = to_arrays(batch.reward)
        wrong = ~np.isclose(computed, recorded, rtol=1e-3, atol=1e-4 * np.abs(recorded).max(initial=0))
        self._compared += len(wrong)
        self._differing.update(batch.row[wrong].tolist())
        if len(self._differing) > max(_ROUNDING_ROWS, _ROUNDING_SHARE * self._compared):
            raise UsageError(
                f"{self._task.name}'s compute_reward gives {computed[wrong][0]} for a step that recorded "
                f"{recorded[wrong][0]}, so hindsight replay would teach another task. Move what a wrapper or a "
                "middleware does to rewards into compute_reward, and pass it what a curriculum changes in env.info_keys"
            )

    def _note_progress(self, has_finished_episode: bool) -> None:
        self._idle = 0 if has_finished_episode else self._idle + 1
        if self._idle == _PATIENCE:
            log.warning(
                "Hindsight replay has changed no goal in %d batches, since it waits for an episode's end; "
                "give %s a time limit",
                _PATIENCE,
                self._task.name,
            )


def _arguments(batch: Batch, places: Rows) -> tuple[NDArray[Any], NDArray[Any], Infos]:
    """What the env's methods take for these rows of a batch."""
    achieved, desired = (to_arrays(take(batch.next_obs[key], places)) for key in (ACHIEVED, DESIRED))
    info = batch.get("info", {})
    columns = {key: to_arrays(take(x, places)).tolist() for key, x in info.items() if key not in SUCCESS_KEYS}
    return achieved, desired, [{key: values[row] for key, values in columns.items()} for row in range(len(places))]
