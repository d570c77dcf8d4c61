"""Convert a dataset's rows to checked transitions, encoded as a collector's are."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import NoReturn

import numpy as np
from gymnasium import spaces

from rlpipe.data.batch import Batch, leaves
from rlpipe.data.datasets.base import MASKS, NEXT_MASKS, Columns, Dataset, listed
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array, Space, is_composite, parts, record_type
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_REWARDS, _FLAGS = spaces.Box(-np.inf, np.inf, (), np.float32), spaces.Discrete(2)
_ROUNDING = 1e-5  # the relative tolerance for a recorded action outside its bounds


def transitions(dataset: Dataset, env: EnvDescription, needs_final_obs: str = "") -> Iterator[Batch]:
    """Flat batches in the order of recording, with a stream for each episode.

    `needs_final_obs` names a setting that uses the observation after a termination.
    """
    dropped, has_warned = 0, False
    for rows in _with_next_obs(_encoded(dataset, env)):
        if "has_next_obs" in rows:
            if needs_final_obs:
                raise UsageError(
                    f"{needs_final_obs} needs each episode's final observation, but the dataset {dataset.name} lacks "
                    "the column next_observations; add it"
                )
            dropped += int(np.count_nonzero(~rows.has_next_obs))
            rows = rows[rows.has_next_obs]
            del rows["has_next_obs"]
        if env.masked and "action_mask" not in rows:
            rows.action_mask = rows.next_action_mask = np.ones((len(rows), sum(env.actions.choices)), bool)
            if not has_warned:
                has_warned = True
                log.warning("The dataset %s lacks %s, so every action counts as legal in it", dataset.name, MASKS)
        yield rows
    if dropped:
        log.info("Without next_observations, the last steps of %d episodes that were cut short are left out", dropped)


def _encoded(dataset: Dataset, env: EnvDescription) -> Iterator[Batch]:
    start = episodes = 0
    far_out = dict[str, str]()
    for columns in dataset.chunks():
        chunk = _Chunk(dataset, columns, start, env.name, far_out)
        terminated, truncated = chunk.ends()
        if not start and "terminals" not in columns and "dones" not in columns:
            log.warning("The dataset %s lacks terminals, so each of its episodes counts as cut short", dataset.name)
        elif not start and "terminals" not in columns and "timeouts" not in columns:
            log.info("Each done counts as a termination; a column truncated can mark those at a time limit")
        start += len(terminated)
        if start == dataset.rows:
            truncated[-1] |= ~terminated[-1]
        ended = terminated | truncated
        rows = Batch(chunk.inputs("observations", MASKS, env))
        rows.action = env.actions.encode(chunk.read("actions", env.action_space, is_action=True))
        if "action_mask" in rows:
            chunk.refuse_masked(rows.action, rows.action_mask, env)
        if any(name.startswith("next_observations") for name in columns):
            for name, value in chunk.inputs("next_observations", NEXT_MASKS, env, terminated).items():
                rows[f"next_{name}"] = value
        rows.reward = chunk.read("rewards", _REWARDS) if "rewards" in columns else np.zeros(len(ended), np.float32)
        rows.terminated, rows.truncated = terminated, truncated
        rows.stream = episodes + np.cumsum(ended) - ended
        episodes += int(np.count_nonzero(ended))
        if start == dataset.rows and (unread := [x for x in columns if x.startswith("obs") and x not in chunk.paths]):
            log.info("The dataset's %s are not among the policy's observations", listed(unread))
        yield rows
    for path, where in far_out.items():
        log.warning("In the dataset %s, %s; check the scale of %s", dataset.name, where, path)


def _with_next_obs(chunks: Iterable[Batch]) -> Iterator[Batch]:
    """Take what the rows lack of `next_obs` and `next_action_mask` from the row that follows."""
    last = None
    for rows in chunks:
        if all(f"next_{name}" in rows for name in ("obs", "action_mask") if name in rows):
            yield rows
            continue
        rows = rows if last is None else Batch.concatenate([last, rows])
        last = rows[-1:]
        yield _shifted(rows)
    if last is not None:
        yield _shifted(Batch.concatenate([last, last]))


def _shifted(rows: Batch) -> Batch:
    """Fill in next observations and masks from the following row. A truncated episode may lose its last step."""
    now: Batch = rows[:-1]
    ended = (rows.terminated | rows.truncated)[:-1]
    if "action_mask" in rows:
        unknown = ended.copy()
        if "next_obs" in rows:  # shuffled or thinned rows do not follow each other
            for (_, ours), (_, theirs) in zip(
                leaves(Batch(x=now.next_obs)), leaves(Batch(x=rows.obs[1:])), strict=True
            ):
                unknown |= (ours != theirs).any(tuple(range(1, ours.ndim)))
        now.next_action_mask = rows.action_mask[1:] | unknown[:, None]
    if "next_obs" not in rows:
        known = rows.terminated | ~rows.truncated
        now.next_obs = rows.obs[np.arange(len(ended)) + ~ended]  # nothing is bootstrapped after a termination
        now.truncated, now.has_next_obs = now.truncated | (~known[1:] & ~ended), known[:-1]
    return now


class _Chunk:
    """Reads columns as the rows of a space's `record_type`, and refuses values that do not fit it."""

    def __init__(self, dataset: Dataset, columns: Columns, start: int, env_name: str, far_out: dict[str, str]) -> None:
        self._dataset, self._columns, self._start, self._env_name = dataset, columns, start, env_name
        self._far_out = far_out  # gets the first observation of each column that is far outside its bounds
        self._rows = len(next(iter(columns.values())))
        self.paths = set[str]()
        """The columns that have been read."""

    def ends(self) -> tuple[Array, Array]:
        """`terminated` and `truncated`. An end that is not a termination is a truncation."""
        names = [name for name in ("terminals", "timeouts", "dones", "episodes") if name in self._columns]
        flags = {name: self.read(name, _FLAGS) == 1 for name in names}
        never = np.zeros(self._rows, bool)
        timeouts, dones = flags.get("timeouts", never), flags.get("dones", never)
        terminated = flags.get("terminals", dones & ~timeouts)
        return terminated, timeouts | ((dones | flags.get("episodes", never)) & ~terminated)

    def inputs(self, path: str, mask_path: str, env: EnvDescription, terminal: Array | None = None) -> dict[str, Array]:
        rows = self.read(path, env.observation_space, terminal=terminal)
        if not env.mask_in_info:
            return env.inputs(env.encode(rows))
        inputs = {"obs": env.frame.encode(rows)}
        if mask_path in self._columns:
            inputs["action_mask"] = self.read(mask_path, spaces.MultiBinary(sum(env.actions.choices))) != 0
        return inputs

    def read(self, path: str, space: Space, is_action: bool = False, terminal: Array | None = None) -> Array:
        if is_composite(space):
            rows = np.empty(self._rows, record_type(space))
            for field, key, part in parts(space):
                rows[field] = self.read(f"{path}/{key}", part, is_action, terminal)
            return rows
        values = self._shaped(path, space)
        self.paths.add(path)
        self._refuse(path, ~np.isfinite(values), "which is not a finite number")
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(space.dtype)
        if space is _FLAGS:
            self._refuse(path, (values != 0) & (values != 1), "but a flag is 0 or 1")
        elif isinstance(space, spaces.Box):
            changed = np.isinf(stored) if stored.dtype.kind == "f" else stored != values
            self._refuse(path, changed, f"which does not fit the {space.dtype} of {space!s:.200}")
            if is_action:
                low, high = (bound.astype(np.float64) for bound in (space.low, space.high))
                outside = (values < low - _ROUNDING * (1 + abs(low))) | (values > high + _ROUNDING * (1 + abs(high)))
                self._refuse(path, outside, f"which is outside the action space {space!s:.200}", "clip the actions")
            elif path.startswith("obs") and path not in self._far_out:
                self._note_far_out(path, values, space)
        else:
            first, count = getattr(space, "start", 0), getattr(space, "nvec", getattr(space, "n", 0))
            outside = (values < first) | (values >= first + (2 if isinstance(space, spaces.MultiBinary) else count))
            if terminal is not None:
                outside[terminal] = False
            self._refuse(path, outside | (stored != values), f"which is outside {space!s:.200}")
        return stored

    def refuse_masked(self, action: Array, mask: Array, env: EnvDescription) -> None:
        chosen = action.reshape(len(action), -1)[:, : len(env.actions.choices)].astype(int)
        allowed = np.take_along_axis(mask, chosen + [start for start, _ in env.actions.spans], 1).all(1)
        if not allowed.all():
            self._fail("actions", int(allowed.argmin()), "an action that its action mask forbids; correct one of them")

    def _note_far_out(self, path: str, values: Array, space: spaces.Box) -> None:
        """Many envs pass their bounds a little, but not by ten times the width."""
        low, high = (bound.astype(np.float64) for bound in (space.low, space.high))
        with np.errstate(over="ignore", invalid="ignore"):
            outside = (values < low - 10 * (high - low)) | (values > high + 10 * (high - low))
        if outside.any():
            place = int(outside.argmax())
            where = self._dataset.where(self._start + place // math.prod(values.shape[1:]))
            self._far_out[path] = f"{where} holds {values.flat[place]}, which is far outside {space!s:.200}"

    def _shaped(self, path: str, space: Space) -> Array:
        """Reshape a column to `space`, ignoring axes of length 1."""
        name, shape = self._dataset.name, space.shape or ()
        if path not in self._columns:
            raise UsageError(
                f"The dataset {name} lacks the column {path}, which {self._env_name} has in {space!s:.200}; it has "
                f"{listed(self._columns)}. Choose an env with the dataset's spaces"
            )
        values = self._columns[path]
        if values.dtype.kind not in "biuf":
            self._fail(path, 0, f"{values[:1].tolist()[0]!r:.60}; store numbers")
        if [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            needed = (
                "one number a row" if space is _REWARDS or space is _FLAGS else f"{space!s:.200} in {self._env_name}"
            )
            raise UsageError(
                f"The column {path} of the dataset {name} has rows of shape {values.shape[1:]}, which does not fit "
                f"{needed}; correct the column, or choose an env with the dataset's spaces"
            )
        return values.reshape(len(values), *shape)

    def _refuse(self, path: str, faults: Array, why: str, fix: str = "correct it") -> None:
        if faults.any():
            place = int(faults.argmax())
            value = self._columns[path].ravel()[place]
            self._fail(path, place // math.prod(faults.shape[1:]), f"{value}, {why}; {fix}, or remove its episode")

    def _fail(self, path: str, row: int, what: str) -> NoReturn:
        self._dataset.fail(path, self._start + row, what)
