"""Losses of policies and value functions."""

import torch
from torch import Tensor


def clipped_surrogate_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip: Tensor | float
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's policy loss (Schulman et al., 2017), with the metrics `policy_loss`, `approx_kl` and `clip_fraction`.

        ratio = exp(log_prob - old_log_prob)
        loss = -mean(min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage))

    The inputs are `[batch]`, and the results are scalars.
    """
    log_ratio = log_prob - old_log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
    approx_kl = (ratio - 1 - log_ratio).mean()  # unbiased and never negative (Schulman, 2020)
    return loss, {"policy_loss": loss, "approx_kl": approx_kl, "clip_fraction": (clipped != ratio).float().mean()}


def value_loss(value: Tensor, target: Tensor) -> Tensor:
    """The value loss: half the mean squared error (Mnih et al., 2016). The inputs are `[batch]`; it is a scalar."""
    if value.shape != target.shape:  # [batch, 1] against [batch] would broadcast, and learn the mean
        raise ValueError(f"value has shape {list(value.shape)} and target {list(target.shape)}; make them the same")
    error = value - target
    return 0.5 * (error * error).mean()


def huber_loss(error: Tensor) -> Tensor:
    """The elementwise Huber loss: `error^2 / 2` up to an error of 1, and `|error| - 1/2` beyond (Huber, 1964)."""
    return torch.nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")


def quantile_huber_loss(quantiles: Tensor, target: Tensor, tau: Tensor | None = None) -> Tensor:
    """The quantile regression loss of QR-DQN (Dabney et al., 2018).

        error[i, j] = target[j] - quantiles[i]        tau[i] = (i + 1/2) / n
        loss = sum over i of the mean over j of |tau[i] - (error[i, j] < 0)| * huber_loss(error[i, j])

    `quantiles` is `[batch, n]`, `target` is `[batch, m]`, and the result is `[batch]`. IQN gives its own `tau`, as
    `[batch, n]`.
    """
    error, count = target[:, None, :] - quantiles[:, :, None], quantiles.shape[1]
    tau = (torch.arange(count, device=error.device)[:, None] + 0.5) / count if tau is None else tau[:, :, None]
    return (torch.where(error < 0, 1 - tau, tau) * huber_loss(error)).mean(2).sum(1)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """IQL's expectile loss (Kostrikov et al., 2022): `|expectile - (error < 0)| * error^2`, for target minus value."""
    return torch.where(error < 0, 1 - expectile, expectile) * error * error


def conservative_penalty(q: Tensor, recorded_q: Tensor) -> Tensor:
    """CQL's penalty (Kumar et al., 2020): `log sum over a of exp Q(s, a) - Q(s, recorded action)`.

    `q` is `[..., actions]`; `recorded_q` and the result lack that last axis. Mask an action with `mask_scores`.
    """
    return q.logsumexp(-1) - recorded_q


def distillation_error(prediction: Tensor, target: Tensor) -> Tensor:
    """RND's measure of novelty (Burda et al., 2019): the mean squared error of `[batch, n]` features, as `[batch]`."""
    return (prediction - target.detach()).square().mean(1)
