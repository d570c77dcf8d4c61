"""Learning-rate schedules."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from rlpipe.compute.settings import UpdateSettings
from rlpipe.utils.distributed import totals
from rlpipe.utils.errors import UsageError

_KL_STEP = 1.5
_KL_FACTOR_RANGE = 0.01, 10.0


class Schedule:
    """The factor on a policy's learning rates, from the run's progress and the last metrics."""

    def __init__(self) -> None:
        self.remaining = 1.0
        """The fraction of the step budget that is left."""
        self.kl_factor = 1.0
        self._latest = 1.0

    def factor(self, settings: UpdateSettings, update: int) -> float:
        """The learning-rate multiplier for update number `update`, counted from 1."""
        kind, warmup, progress = settings.lr_schedule, settings.lr_warmup, 1 - self.remaining
        if kind == "cosine":
            factor = (1 + math.cos(math.pi * progress)) / 2
        else:
            factor = self.remaining if kind == "linear" else self.kl_factor if kind == "kl" else 1.0
        if warmup:
            factor *= min(1.0, (update if warmup >= 1 else progress) / warmup)
        self._latest = factor
        return factor

    def metrics(self, settings: UpdateSettings) -> dict[str, float]:
        """The `learning_rate` of the latest update, if it can change."""
        changes = settings.lr_schedule != "constant" or settings.lr_warmup
        return {"learning_rate": settings.learning_rate * self._latest} if changes else {}

    def follow_kl(self, settings: UpdateSettings, updates: Sequence[Mapping[str, Tensor]]) -> None:
        """Lower the learning rate above twice the target KL divergence; raise it below half (Rudin et al., 2022)."""
        divergences = [float(metrics["approx_kl"]) for metrics in updates if "approx_kl" in metrics]
        if not divergences:
            raise UsageError(
                "policy.learn.lr_schedule is kl, but this algorithm's updates report no metric approx_kl; "
                "choose constant, linear or cosine"
            )
        total, count = totals(sum(divergences), len(divergences))
        if total / count > 2 * settings.lr_target_kl:
            self.kl_factor = max(self.kl_factor / _KL_STEP, _KL_FACTOR_RANGE[0])
        elif total / count < settings.lr_target_kl / 2:
            self.kl_factor = min(self.kl_factor * _KL_STEP, _KL_FACTOR_RANGE[1])
