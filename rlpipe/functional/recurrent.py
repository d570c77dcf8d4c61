"""R2D2's additions to Q-learning (Kapturowski et al., 2019)."""

from torch import Tensor


def rescale_value(x: Tensor, eps: float = 1e-3) -> Tensor:
    """Compress values (Pohlen et al., 2018): `h(x) = sign(x) * (sqrt(|x| + 1) - 1) + eps * x`."""
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + eps * x


def unscale_value(h: Tensor, eps: float = 1e-3) -> Tensor:
    """The inverse of `rescale_value`. It solves a quadratic for `sqrt(|x| + 1)`, in the form that does not cancel."""
    constant = h.abs() + 1 + eps
    root = 2 * constant / (1 + (1 + 4 * eps * constant).sqrt())
    return h.sign() * (root.square() - 1)


def sequence_priority(errors: Tensor, mask: Tensor, eta: float = 0.9) -> Tensor:
    """`eta * max + (1 - eta) * mean` of the absolute TD errors where `mask` is true. Both are `[sequences, steps]`."""
    sizes = errors.abs() * mask
    return eta * sizes.amax(1) + (1 - eta) * sizes.sum(1) / mask.float().sum(1)
