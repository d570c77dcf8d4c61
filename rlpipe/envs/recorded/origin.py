"""Find a dataset's observation and action spaces."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from rlpipe.data.datasets.base import MASKS, Columns, Dataset
from rlpipe.envs.options import options_of
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array, Space, is_composite, parts
from rlpipe.utils.errors import UsageError

_MOST_CATEGORIES = 2000
_UNBOUNDED = 1e30  # the action codec takes a bound this large for none


def describe_dataset(dataset: Dataset, settings: EnvSettings, action_kinds: Collection[str]) -> EnvDescription:
    """The spaces that a dataset declares, or else the smallest that explain its values.

    Whole numbers may be discrete or continuous actions, so `action_kinds` are those that the policy can take.
    """
    with closing(dataset.chunks()) as chunks:  # type: ignore[type-var]
        first = next(chunks)
    inference = _Inference(dataset, first, action_kinds)
    observations, actions = dataset.spaces or (inference.space("observations"), inference.space("actions"))
    if settings.obs_keys is not None:
        observations = with_keys(observations, settings.obs_keys)
    if dataset.spaces is None:
        mask = first.get(f"observations/{masks.KEY}", first.get(MASKS))
        if mask is not None and isinstance(actions, spaces.Discrete):  # the last actions may never have been taken
            actions = spaces.Discrete(mask[0].size)
        _check_counts(dataset, "observations", observations)
        _check_counts(dataset, "actions", actions)
    observations = with_keys(observations, None)  # this builds codecs, so the counts are checked first
    found = EnvDescription(None, observations, actions, False, settings.channel_axis)
    found.set_frame_stack(options_of(settings).frame_stack)
    found.is_inferred = dataset.spaces is None
    found.mask_in_info = MASKS in first and found.may_have_mask_in_info
    return found


def _check_counts(dataset: Dataset, path: str, space: Space) -> None:
    if is_composite(space):
        for _, key, part in parts(space):
            _check_counts(dataset, f"{path}/{key}", part)
    if (count := np.max(getattr(space, "nvec", getattr(space, "n", 0)))) > _MOST_CATEGORIES:
        raise UsageError(
            f"The column {path} of the dataset {dataset.name} holds integers, which would be {count:,} categories; "
            "store it as floats, leave it out with env.obs_keys, or give the spaces with --env"
        )


@dataclass
class _Extent:
    """A column's elementwise minimum and maximum, and whether all of its values are whole."""

    low: Array
    high: Array
    is_whole: bool
    distinct: int
    """The number of distinct whole values. Counting stops once they are too many for categories."""


class _Inference:
    """Infers spaces from a dataset's values. `first` is its first chunk."""

    def __init__(self, dataset: Dataset, first: Columns, action_kinds: Collection[str]) -> None:
        self._dataset, self._first, self._kinds = dataset, first, set(action_kinds)

    def space(self, path: str) -> Space:
        if path not in self._first:
            below = (name.removeprefix(f"{path}/") for name in self._first if name.startswith(f"{path}/"))
            keys = dict.fromkeys(name.partition("/")[0] for name in below)
            return spaces.Dict({key: self.space(f"{path}/{key}") for key in keys})
        if self._first[path].dtype.kind not in "biuf":
            if path.startswith("observations/"):  # `env.obs_keys` may leave this part out
                return spaces.Text(1000)
            self._dataset.fail(path, 0, f"{self._first[path][:1].tolist()[0]!r:.60}; store numbers")
        return self._observations(path) if path.startswith("observations") else self._actions(path)

    def _observations(self, path: str) -> Space:
        shape, dtype = self._shape(path), self._first[path].dtype
        if dtype == np.uint8 and shape:
            return spaces.Box(0, 255, shape, np.uint8)
        if shape or dtype.kind == "f":
            return spaces.Box(-np.inf, np.inf, shape, np.float32)
        extents = [self._extent(each) for each in (path, f"next_{path}") if each in self._first]
        low, high = min(0, *(int(each.low) for each in extents)), max(int(each.high) for each in extents)
        return spaces.Discrete(high - low + 1, start=low)

    def _actions(self, path: str) -> Space:
        extent = self._extent(path)
        low, high = extent.low, extent.high
        if (largest := max(-low.min(), high.max())) >= _UNBOUNDED:
            raise UsageError(
                f"The column {path} of the dataset {self._dataset.name} reaches {largest:g}, which is too large "
                "for an action; correct it, or scale it down"
            )
        if self._are_choices(path, extent):
            start = np.minimum(low, 0)
            counts = (high - start).clip(max=2.0**62).astype(int) + 1
            if low.size == 1:
                return spaces.Discrete(counts.item(), start=int(start.item()))
            return spaces.MultiDiscrete(counts, start=start.astype(int))
        if low.min() >= -1 and high.max() <= 1:  # as in D4RL's own files
            return spaces.Box(-1, 1, low.shape or (1,), np.float32)
        return spaces.Box(np.atleast_1d(low).astype(np.float32), np.atleast_1d(high).astype(np.float32))

    def _are_choices(self, path: str, extent: _Extent) -> bool:
        """Whether actions are discrete. Floats are if they look like indices, as 0, 1 and 2 do and 20 and 50 do not."""
        is_float = self._first[path].dtype.kind == "f"
        if not is_float and self._dataset.has_dtypes:
            return True
        if not extent.is_whole or self._kinds == {"continuous"}:
            return False
        has_mask = MASKS in self._first or f"observations/{masks.KEY}" in self._first
        if has_mask or self._kinds <= {"discrete", "multi_discrete"}:
            return True
        if is_float and (extent.low.size > 1 or extent.low.min() < 0):
            return False
        options = extent.high.max() - min(0, extent.low.min()) + 1
        return bool(options <= min(2 * extent.distinct, _MOST_CATEGORIES))

    def _shape(self, path: str) -> tuple[int, ...]:
        """The shape of a column's rows, without the axes of length 1 that are no part of a value."""
        column, actions = self._first[path], self._first.get("actions")
        shape = column.shape[1:]
        if self._dataset.has_exact_shapes or len(shape) < 2:
            return shape
        if actions is not None and actions.ndim > 2 and actions.shape[1] == shape[0] == 1:  # a vector env of one
            shape = shape[1:]
            if shape == (1,) and column.dtype.kind == "i":  # Stable-Baselines3 stores a Discrete so
                return ()
        longer = tuple(size for size in shape if size != 1)
        if len(longer) == 2 and len(shape) > 2:  # an image with one channel
            return (*longer, 1) if shape[-1] == 1 else (1, *longer)
        return longer or (1,)

    def _extent(self, path: str) -> _Extent:
        """NaN and infinity are passed over here, and reported when the rows are loaded."""
        lows, highs, is_whole, distinct = [], [], True, set[float]()
        for chunk in self._dataset.chunks(path):
            values = np.nan_to_num(chunk[path].astype(np.float64), posinf=0, neginf=0)
            lows.append(values.min(0))
            highs.append(values.max(0))
            is_whole &= bool((values % 1 == 0).all())
            if is_whole and len(distinct) <= _MOST_CATEGORIES:
                distinct.update(np.unique(values).tolist())
        shape = self._shape(path)
        return _Extent(np.min(lows, 0).reshape(shape), np.max(highs, 0).reshape(shape), is_whole, len(distinct))
