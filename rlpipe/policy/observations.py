"""Keeping a model's observation normalisers up to date."""

from math import gcd
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.backend import Compute
from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.data.batch import Batch
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.utils.distributed import on_any_rank

_ROWS_AT_ONCE = 256  # since an update of the statistics costs as much for one row as for hundreds


class ObservationStatistics:
    """Passes experience to each `ObservationNormalizer` in a policy's model."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._rows_seen = 0
        self._waiting: list[Batch] = []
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
        self._waiting.append(trajectories.select("obs").flatten())
        count = sum(map(len, self._waiting))
        if on_any_rank(count >= min(_ROWS_AT_ONCE, self._rows_seen // 8)):
            envs = len(self._waiting[-1]) // len(trajectories)
            self._update(self._waiting[0] if len(self._waiting) == 1 else Batch.concatenate(self._waiting), envs)
            self._rows_seen, self._waiting = self._rows_seen + count, []

    def observe_training_data(self, data: Batch) -> None:
        """Take the statistics from what is about to be learned, until a rollout is observed. Trained ones stay."""
        if self._rows_seen or "obs" not in data or not self._normalizers():
            return
        if not self._is_provisional and any(layer.count.any() for layer in self._normalizers()):
            return
        self._is_provisional = True
        rows, is_rollout = data.select("obs"), "reward" in data and data.reward.ndim == 2
        self._update(rows.flatten() if is_rollout else rows, data.reward.shape[1] if is_rollout else 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows_seen": self._rows_seen,
            "waiting": list(self._waiting),
            "is_provisional": self._is_provisional,
            "fixed": list(self._fixed.values()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows_seen, self._waiting = state["rows_seen"], list(state["waiting"])
        self._is_provisional = state["is_provisional"]
        self._fixed = {i: features.to(self._compute.device) for i, features in enumerate(state["fixed"])}

    def _normalizers(self) -> list[ObservationNormalizer]:
        return [layer for layer in self._compute.layers if isinstance(layer, ObservationNormalizer)]

    def _update(self, rows: Batch, envs: int) -> None:
        for index, layer in enumerate(self._normalizers()):
            before = [(each, each.clone()) for each in layer.buffers()] if index in self._fixed else []
            stride = max(1, len(rows) // layer.sample_size) if layer.sample_size else 1
            while gcd(stride, envs) > 1:  # a coprime stride samples every env
                stride += 1
            layer.observe(network_input(to_tensors(rows[::stride].obs, self._compute.device)))
            for statistic, old in before:
                statistic.copy_(torch.where(self._fixed[index], old, statistic))
