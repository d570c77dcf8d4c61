"""Targets for critics that learn a distribution of returns."""

from torch import Tensor


def categorical_projection(probabilities: Tensor, returns: Tensor, atoms: Tensor) -> Tensor:
    """C51's projection of a distribution onto evenly spaced atoms (Bellemare et al., 2017, equation 7).

        projected[j] = sum over i of probabilities[i] * max(0, 1 - |clamp(returns[i]) - atoms[j]| / spacing)

    `probabilities` and `returns` are `[batch, m]`, `atoms` is `[n]`, and the result is `[batch, n]`.
    """
    distance = (returns.maximum(atoms[:1]).minimum(atoms[-1:])[:, :, None] - atoms).abs()
    return (probabilities[:, :, None] * (1 - distance / (atoms[1:2] - atoms[:1])).clamp(min=0)).sum(1)


def truncated_quantiles(quantiles: Tensor, dropped: int) -> Tensor:
    """TQC's truncation (Kuznetsov et al., 2020): pool all critics' quantiles, and drop the highest of the pool.

    `quantiles` is `[batch, critics, n]`, and the result is `[batch, critics * (n - dropped)]`, in rising order.
    """
    _, critics, count = quantiles.shape
    return quantiles.flatten(1).sort(1).values[:, : critics * (count - dropped)]
