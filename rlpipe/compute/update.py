"""The one place where a loss becomes a change of weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.compute.capture.tapes import Tapes
from rlpipe.data.batch import Batch
from rlpipe.policy.settings import LearnSettings
from rlpipe.utils.distributed import get_world_size, sum_over_ranks
from rlpipe.utils.errors import UsageError

Metrics = dict[str, Tensor]
Loss = Callable[[Batch], tuple[Tensor, Metrics]]

_BETA1, _BETA2 = 0.9, 0.999


class UpdateStep:
    """Backward, gradient averaging across ranks, clipping and Adam, for the parameters of one module.

    The parameters become views of one flat tensor, and so do their gradients. Each stage is then a handful
    of operations whatever the number of layers, and with small networks that count is what takes the time.
    """

    def __init__(self, module: nn.Module, settings: LearnSettings, learning_rate: float | None = None) -> None:
        self._settings, self._learning_rate = settings, learning_rate
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self._parameters or any(p.dtype != torch.float32 for p in self._parameters.values()):
            raise UsageError(f"{type(module).__name__} needs trainable parameters, all of them float32")
        self._inputs = tuple(self._parameters.values())
        size = sum(p.numel() for p in self._inputs)
        self._weights, self._grad, self._mean, self._square = (self._inputs[0].new_zeros(size) for _ in range(4))
        self._step_size, self._epsilon = self._weights.new_zeros(()), self._weights.new_zeros(())
        self.steps = 0
        self.lr_scale = 1.0
        """What a schedule has left of the learning rate."""
        self.tapes: Tapes | None = None
        """Set by a policy whose losses are safe to tape."""
        self._weight_views, self._grad_views = (tuple(self._views(x).values()) for x in (self._weights, self._grad))
        self._adopt()

    def __call__(self, loss: Loss, batch: Batch) -> Metrics:
        """Take one step down `loss(batch)`, and return its metrics."""
        self._adopt()
        self._count_step()
        if (ranks := get_world_size()) == 1:
            return self._run(partial(self._step, loss), batch, loss)
        metrics = self._run(partial(self._differentiate, loss), batch, loss)
        sum_over_ranks(self._grad).div_(ranks)
        return metrics | self._run(lambda _: self._descend(), Batch(), None)

    def is_finite(self) -> bool:
        return math.isfinite(self._weights.sum().item())

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "mean": self._views(self._mean), "square": self._views(self._square)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for moment, flat in (("mean", self._mean), ("square", self._square)):
            for name, view in self._views(flat).items():
                view.copy_(state[moment][name])

    def _adopt(self) -> None:
        """Make the parameters our views: at first, and after `to()` or another owner has moved them."""
        for parameter, weight in zip(self._inputs, self._weight_views, strict=True):
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter.data)

    def _run(self, function: Callable[[Batch], Metrics], batch: Batch, loss: Loss | None) -> Metrics:
        if self.tapes is None:
            return function(batch)
        key = id(self), getattr(loss, "__func__", loss), *vars(self._settings).values()
        return self.tapes.on_tensors(function, batch, key, self._settings.batch_size)

    def _step(self, loss: Loss, batch: Batch) -> Metrics:
        return self._differentiate(loss, batch) | self._descend()

    def _differentiate(self, loss: Loss, batch: Batch) -> Metrics:
        value, metrics = loss(batch)
        grads = torch.autograd.grad(value, self._inputs, allow_unused=True)
        for view, grad in zip(self._grad_views, grads, strict=True):
            view.zero_() if grad is None else view.copy_(grad)
        return {name: metric.detach() for name, metric in metrics.items()}

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of `flat`, in that parameter's memory layout."""
        views, offset = {}, 0
        for name, parameter in self._parameters.items():
            views[name] = flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride(), offset)
            offset += parameter.numel()
        return views

    def _count_step(self) -> None:
        """What changes from step to step is in tensors, so that one tape serves them all."""
        self.steps += 1
        correction = (1 - _BETA2**self.steps) ** 0.5
        learning_rate = (self._learning_rate or self._settings.learning_rate) * self.lr_scale
        self._step_size.fill_(learning_rate * correction / (1 - _BETA1**self.steps))
        self._epsilon.fill_(self._settings.adam_eps * correction)

    def _descend(self) -> Metrics:
        """Clip, then do as `torch.optim.Adam`, whose bookkeeping costs more than a small network's whole step."""
        settings, grad = self._settings, self._grad
        norm, limit = grad.dot(grad).sqrt(), settings.grad_clip_value
        if settings.grad_clip_type == "clip_norm":
            grad.div_((norm / limit).clamp_(min=1))
        elif settings.grad_clip_type == "clip_value":
            grad.clamp_(-limit, limit)
        if settings.weight_decay:
            grad.add_(self._weights, alpha=settings.weight_decay)
        self._mean.lerp_(grad, 1 - _BETA1)
        self._square.mul_(_BETA2).addcmul_(grad, grad, value=1 - _BETA2)
        deviation = self._square.clamp(min=1e-30).sqrt_().add_(self._epsilon)  # the root of 0 takes ten times as long
        self._weights.addcdiv_(self._mean, deviation.div_(self._step_size), value=-1)
        return {"grad_norm": norm}
