"""The actions of a team's agents, in one array with a row for each."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from rlpipe.envs.spaces.actions import ActionCodec
from rlpipe.envs.spaces.records import Array, Space, record_type


class TeamActions:
    """Stands in for `ActionCodec`. Rows come in whole teams, and are padded to the widest group's action and mask."""

    kind = "team"

    def __init__(self, spaces: Sequence[Space], sizes: Sequence[int]) -> None:
        self._codecs, self._team = [ActionCodec(space) for space in spaces], sum(sizes)
        self._slices = [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]
        pairs = enumerate(zip(spaces, sizes, strict=True))
        self.record_type = np.dtype([(str(group), record_type(space), (size,)) for group, (space, size) in pairs])
        widest = max(sum(codec.choices) for codec in self._codecs)
        self.choices = [widest] if widest else []
        self._widths = [len(codec.choices) + codec.dimensions for codec in self._codecs]

    def decode(self, actions: Array) -> Array:
        """A record for each team, with a field for each group."""
        teams = actions.reshape(len(actions) // self._team, self._team, -1)
        records = np.empty(len(teams), self.record_type)
        for group, (codec, agents, width) in enumerate(zip(self._codecs, self._slices, self._widths, strict=True)):
            own, column = teams[:, agents, :width].reshape(-1, width), records[str(group)]
            column[...] = codec.decode(own[:, 0] if codec.kind == "discrete" else own).reshape(column.shape)
        return records

    def sample(self, count: int, rng: np.random.Generator, mask: Array | None = None) -> Array:
        dtype = np.float32 if any(codec.dimensions for codec in self._codecs) else np.int64
        teams = np.zeros((count // self._team, self._team, max(self._widths)), dtype)
        masks = None if mask is None else mask.reshape(len(teams), self._team, -1)
        for codec, agents, width in zip(self._codecs, self._slices, self._widths, strict=True):
            own, rows = teams[:, agents, :width], len(teams) * (agents.stop - agents.start)
            allowed = None if masks is None else masks[:, agents].reshape(rows, -1)[:, : sum(codec.choices)]
            own[...] = codec.sample(rows, rng, allowed).reshape(own.shape)
        if all(codec.kind == "discrete" for codec in self._codecs):
            return teams.reshape(count)
        return teams.reshape(count, -1)
