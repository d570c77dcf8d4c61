"""Find a dataset's observation and action spaces."""

from contextlib import closing

import numpy as np
from gymnasium import spaces

from rlpipe.data.datasets.base import MASKS, Columns, Dataset
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array, Space, is_composite, parts
from rlpipe.utils.errors import UsageError

_MOST_CATEGORIES = 2000


def describe_dataset(dataset: Dataset, settings: EnvSettings) -> EnvDescription:
    """The spaces that a dataset declares, or else the smallest that explain its values."""
    with closing(dataset.chunks()) as chunks:  # type: ignore[type-var]
        first = next(chunks)
    observations, actions = dataset.spaces or (_infer(dataset, first, name) for name in ("observations", "actions"))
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


def _infer(dataset: Dataset, first: Columns, path: str) -> Space:
    if path not in first:
        keys = dict.fromkeys(name[len(path) + 1 :].partition("/")[0] for name in first if name.startswith(f"{path}/"))
        return spaces.Dict({key: _infer(dataset, first, f"{path}/{key}") for key in keys})
    shape, dtype = first[path].shape[1:], first[path].dtype
    if dtype.kind not in "biuf":
        return spaces.Text(1000)
    if path.startswith("observations"):
        if dtype == np.uint8 and shape:
            return spaces.Box(0, 255, shape, np.uint8)
        if shape or dtype.kind == "f":
            return spaces.Box(-np.inf, np.inf, shape, np.float32)
        extents = [_extent(dataset, each) for each in (path, f"next_{path}") if each in first]
        lows, highs, _ = zip(*extents, strict=True)
        return spaces.Discrete(int(max(highs) - min(0, *lows)) + 1, start=int(min(0, *lows)))
    low, high, is_whole = _extent(dataset, path)
    if is_whole and (dtype.kind != "f" or (low.size == 1 and low.min() >= 0)):
        start, counts = np.minimum(low, 0).astype(int), (high - np.minimum(low, 0)).astype(int) + 1
        if low.size == 1:
            return spaces.Discrete(counts.item(), start=start.item())
        return spaces.MultiDiscrete(counts, start=start)
    if low.min() >= -1 and high.max() <= 1:  # as in D4RL's own files
        return spaces.Box(-1, 1, shape or (1,), np.float32)
    return spaces.Box(np.atleast_1d(low).astype(np.float32), np.atleast_1d(high).astype(np.float32))


def _extent(dataset: Dataset, path: str) -> tuple[Array, Array, bool]:
    """A column's elementwise minimum and maximum, and whether all values are integers. NaN is reported later."""
    lows, highs, is_whole = [], [], True
    for chunk in dataset.chunks(path):
        values = np.nan_to_num(chunk[path].astype(np.float64), posinf=0, neginf=0)
        lows.append(values.min(0))
        highs.append(values.max(0))
        is_whole &= bool((values % 1 == 0).all())
    return np.asarray(np.min(lows, 0)), np.asarray(np.max(highs, 0)), is_whole
