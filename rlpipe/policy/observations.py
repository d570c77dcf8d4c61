"""Keeping a model's observation normalisers up to date."""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.backend import Compute
from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.data.batch import Batch, as_rows, concatenated, tree_map
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.utils.distributed import on_any_rank

_ROWS_AT_ONCE = 256  # since an update of the statistics costs as much for one row as for hundreds


class ObservationStatistics:
    """Passes experience to each `ObservationNormalizer` in a policy's model."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._rows_seen = 0
        self._waiting: list[Any] = []  # observations, as `[rows, ...]`
        self._rows_waiting = 0
        self._found_in: object = None  # the list of layers from which `_found` are
        self._found: list[ObservationNormalizer] = []
        self._is_provisional = False  # whether the statistics are only those of training data
        self._fixed: dict[int, Tensor] = {}  # by the normaliser's index, the features whose statistics stay

    def fix(self) -> None:
        """Keep the present statistics, since a trained network relies on them. Features that never varied go on."""
        self._fixed = {i: (layer.count > 0) & (layer.scale != 0) for i, layer in enumerate(self._normalizers())}

    def hide_until_observed(self) -> None:
        """Have each normaliser give zeros until it has statistics."""
        for layer in self._normalizers():
            layer.hide_until_observed()

    def observe(self, trajectories: Batch) -> None:
        """Add a `[steps, envs]` rollout. Later in a run, small ones wait until there are enough rows."""
        if not self._normalizers():
            return
        if self._is_provisional:  # or the first rollout would count twice
            self._is_provisional = False
            for layer in self._normalizers():
                layer.count.zero_()
        obs = trajectories["obs"]
        self._waiting.append(rows := tree_map(as_rows, obs))
        self._rows_waiting += len(rows)
        if on_any_rank(self._rows_waiting >= min(_ROWS_AT_ONCE, self._rows_seen // 8)):
            self._update(rows if len(self._waiting) == 1 else concatenated(self._waiting), len(rows) // len(obs))
            self._rows_seen += self._rows_waiting
            self._waiting, self._rows_waiting = [], 0

    def observe_training_data(self, data: Batch) -> None:
        """Take the statistics from what is about to be learned, until a rollout is observed. Trained ones stay."""
        if self._rows_seen or "obs" not in data or not self._normalizers():
            return
        if not self._is_provisional and any(layer.has_statistics() for layer in self._normalizers()):
            return
        self._is_provisional = True
        if "sequence" in data:
            self._update(data.obs[data.sequence.mask], 1)
        elif "reward" in data and data.reward.ndim == 2:
            self._update(tree_map(as_rows, data.obs), data.reward.shape[1])
        else:
            self._update(data.obs, 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows_seen": self._rows_seen,
            "waiting": [Batch(obs=rows) for rows in self._waiting],
            "is_provisional": self._is_provisional,
            "fixed": list(self._fixed.values()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows_seen, self._waiting = state["rows_seen"], [rows.obs for rows in state["waiting"]]
        self._rows_waiting = sum(map(len, self._waiting))
        self._is_provisional = state["is_provisional"]
        self._fixed = {i: features.to(self._compute.device) for i, features in enumerate(state["fixed"])}

    def _normalizers(self) -> list[ObservationNormalizer]:
        if (layers := self._compute.layers) is not self._found_in:  # a replaced layer gives a new list
            self._found_in, self._found = layers, [each for each in layers if isinstance(each, ObservationNormalizer)]
        return self._found

    def _update(self, rows: Any, envs: int) -> None:
        for index, layer in enumerate(self._normalizers()):
            before = [(each, each.clone()) for each in layer.buffers()] if index in self._fixed else []
            stride = max(1, len(rows) // layer.sample_size) if layer.sample_size else 1
            while gcd(stride, envs) > 1:  # a coprime stride samples every env
                stride += 1
            layer.observe(network_input(to_tensors(rows[::stride], self._compute.device)))
            for statistic, old in before:
                statistic.copy_(torch.where(self._fixed[index], old, statistic))
