"""Frame stacking for a dataset's transitions."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.spaces.stacking import FrameStack, map_stacked
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


def stacked_transitions(chunks: Iterable[Batch], stack: FrameStack, name: str) -> Iterator[Batch]:
    """Stack `obs` and `next_obs` within episodes, which may span chunks. `name` is the dataset's."""
    earlier: list[Batch] = []  # the last rows before this chunk
    links = gaps = 0
    for rows in chunks:
        known = Batch.concatenate([*earlier, rows.select("obs", "next_obs", "stream")])
        earlier, new = [known[1 - stack.count :]], slice(-len(rows), None)
        in_episode = np.append(False, known.stream[1:] == known.stream[:-1])
        follows = in_episode & _follows(known)
        links += int(in_episode[new].sum())
        gaps += int((in_episode & ~follows)[new].sum())
        places = np.arange(len(known))
        starts = np.maximum.accumulate(np.where(follows, 0, places))
        frames = np.maximum(places[:, None] + np.arange(1 - stack.count, 1), starts[:, None])
        obs = map_stacked(partial(_gathered, frames), known.obs)[new]
        yield Batch(rows, obs=obs, next_obs=stack.push(obs, rows.next_obs))
    found = f"In {gaps:,} rows of the dataset {name}, the observation is not the next observation of the row before"
    if gaps > links / 2:
        raise UsageError(f"{found}, so env.frame_stack cannot stack them; store each episode's steps in order")
    if gaps:
        log.warning("%s, so a new stack starts there", found)


def _follows(rows: Batch) -> Array:
    """Whether each row's `obs` is the `next_obs` of the row before."""
    same = np.ones(len(rows), bool)
    for (_, obs), (_, before) in zip(leaves(rows.obs), leaves(rows.next_obs), strict=True):
        same[1:] &= (obs[1:] == before[:-1]).all(tuple(range(1, obs.ndim)))
    return same


def _gathered(frames: Array, part: Array) -> Array:
    return part[frames].reshape(len(frames), -1, *part.shape[2:])
