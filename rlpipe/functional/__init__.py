"""RL formulas as pure functions. The return estimators take NumPy arrays or tensors; the rest take tensors."""

from typing import TYPE_CHECKING

from rlpipe.functional.returns import episode_continues, gae, lambda_return, n_step_return, td_target, vtrace
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:  # env workers import this package, and must not import torch
    from rlpipe.functional.distributional import categorical_projection, truncated_quantiles
    from rlpipe.functional.gaussian import gaussian_log_density, squashed_gaussian
    from rlpipe.functional.losses import (
        clipped_surrogate_loss,
        conservative_penalty,
        distillation_error,
        expectile_loss,
        huber_loss,
        quantile_huber_loss,
        value_loss,
    )

__all__ = [
    "categorical_projection",
    "clipped_surrogate_loss",
    "conservative_penalty",
    "distillation_error",
    "episode_continues",
    "expectile_loss",
    "gae",
    "gaussian_log_density",
    "huber_loss",
    "lambda_return",
    "n_step_return",
    "quantile_huber_loss",
    "squashed_gaussian",
    "td_target",
    "truncated_quantiles",
    "value_loss",
    "vtrace",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "rlpipe.functional.distributional": ["categorical_projection", "truncated_quantiles"],
        "rlpipe.functional.gaussian": ["gaussian_log_density", "squashed_gaussian"],
        "rlpipe.functional.losses": [
            "clipped_surrogate_loss",
            "conservative_penalty",
            "distillation_error",
            "expectile_loss",
            "huber_loss",
            "quantile_huber_loss",
            "value_loss",
        ],
    },
)
