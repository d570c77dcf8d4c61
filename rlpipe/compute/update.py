"""The update step: the one place where a loss becomes a change of weights."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.compute.backend import Compute, refuse_lazy_layers
from rlpipe.compute.capture.guard import Guard
from rlpipe.compute.flat import FlatParameters
from rlpipe.compute.optimizers.adapter import TorchOptimizer
from rlpipe.compute.optimizers.builtin import FlatOptimizer
from rlpipe.compute.optimizers.rules import RULES
from rlpipe.compute.settings import UpdateSettings
from rlpipe.data.batch import Batch
from rlpipe.utils.distributed import get_world_size, sum_over_ranks
from rlpipe.utils.errors import UsageError
from rlpipe.utils.host import recording_host

Metrics = dict[str, Tensor]
Loss = Callable[[Batch], tuple[Tensor, Metrics]]


class UpdateStep:
    """One gradient update of `module`: backward pass, averaging across ranks, clipping and optimiser step.

    `settings` is the config's `policy.learn`. `learning_rate` takes the place of its rate: a number, or the name of
    another of its keys. With `decay=False` there is no weight decay, as suits a temperature or a multiplier.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: UpdateSettings,
        learning_rate: float | str | None = None,
        *,
        decay: bool = True,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"UpdateStep takes an nn.Module, not a {type(module).__name__}; "
                "put several modules in an nn.ModuleList, and bare parameters in an nn.ParameterDict"
            )
        refuse_lazy_layers(module)
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise UsageError(f"{type(module).__name__} needs trainable parameters, all of them float32")
        if isinstance(learning_rate, str) and not hasattr(settings, learning_rate):
            raise UsageError(
                f"UpdateStep names policy.learn.{learning_rate}, which is not a setting; add it to the schema"
            )
        self.module, self._settings, self._learning_rate, self._decays = module, settings, learning_rate, decay
        self.steps = 0
        """The number of gradient updates so far."""
        self.groups_used: set[int] = set()
        """The indices of the entries of `param_groups` that name some of its parameters."""
        self._optimizer = self._make_optimizer()
        self._known: dict[str, tuple[nn.Parameter, torch.Size]] = {}
        self._guard = Guard()
        self._trainable_at_first = {name: each.requires_grad for name, each in module.named_parameters()}
        self._join(Compute.active())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copying a policy separates views from their flat tensors, so the copy lays its parameters out anew."""
        vars(self).update(state, _flat=FlatParameters({}))

    def __call__(self, loss: Loss, batch: Batch) -> Metrics:
        """Take one optimiser step on `loss(batch)`, and return the loss's metrics with `grad_norm`."""
        if self._is_alone and (compute := Compute.active()).model is not None:
            self._join(compute)
        if (host := recording_host()) and isinstance(self._optimizer, FlatOptimizer) and self._flat.tensors:
            host.run(self._prepare, self._optimizer.prepared, self._unprepare)
            return self._step(loss, batch)
        self.follow_module()
        if not self._flat.tensors:  # all are frozen
            self.steps += 1
            return _detached(loss(batch)[1])
        self._prepare()

        run, rows = self._compute.update, self._settings.batch_size
        if isinstance(self._optimizer, FlatOptimizer) and get_world_size() == 1:
            return run(self._step, loss, batch, rows)
        metrics = run(self._differentiate, loss, batch, rows)
        _average(self._flat.grad)
        if isinstance(self._optimizer, FlatOptimizer):
            return metrics | run(self._descend, None, Batch(), rows)
        metrics["grad_norm"] = self._clip()
        self._optimizer.step(lambda: self._evaluate(loss, batch))
        return metrics

    def is_finite(self) -> bool:
        return self._flat.is_finite()

    def state_dict(self) -> dict[str, Any]:
        self.follow_module()
        trainable = {name: each.requires_grad for name, each in self.module.named_parameters()}
        toggled = {name: now for name, now in trainable.items() if now != self._trainable_at_first.get(name, now)}
        own = {"steps": self.steps, "optimizer": self._settings.optimizer, "requires_grad": toggled}
        return own | self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (saved := state["optimizer"]) != self._settings.optimizer:
            raise UsageError(f"it has the state of {saved}, but policy.learn.optimizer is {self._settings.optimizer}")
        for name, trainable in state["requires_grad"].items():
            self.module.get_parameter(name).requires_grad_(trainable)
        self.steps = state["steps"]
        self._optimizer.load_state_dict(state)
        self._known = {}
        self._arrange()

    # These methods are taped.

    def _step(self, loss: Loss, batch: Batch) -> Metrics:
        return self._differentiate(loss, batch) | self._descend(None, batch)

    def _differentiate(self, loss: Loss, batch: Batch) -> Metrics:
        return _detached(self._backward(loss, batch)[1])

    def _descend(self, loss: None, batch: Batch) -> Metrics:
        assert isinstance(self._optimizer, FlatOptimizer)
        norm = self._clip()
        self._optimizer.step(self._weight_decays())
        return {"grad_norm": norm}

    def _backward(self, loss: Loss, batch: Batch) -> tuple[Tensor, Metrics]:
        result = loss(batch)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError(f"A loss returns (loss, {{name: metric}}), but {loss} returned a {type(result).__name__}")
        grads = torch.autograd.grad(result[0], self._flat.tensors, allow_unused=True)
        for view, grad in zip(self._flat.grad_views, grads, strict=True):
            view.zero_() if grad is None else view.copy_(grad)
        self._flat.adopt()  # the loss may have moved parameters, as an RNN's `flatten_parameters` does on a GPU
        return result

    def _clip(self) -> Tensor:
        """Clip the gradient, and return the norm that it had."""
        settings, grad = self._settings, self._flat.grad
        norm = grad.dot(grad).sqrt()
        if settings.grad_clip_type == "clip_norm":
            grad.div_((norm / settings.grad_clip_value).clamp_(min=1))
        elif settings.grad_clip_type == "clip_value":
            grad.clamp_(-settings.grad_clip_value, settings.grad_clip_value)
        return norm

    def _weight_decays(self) -> list[float]:
        """The weight decay of each entry of `param_groups`, and last of all other parameters."""
        settings = self._settings
        decay = settings.optimizer_kwargs.get("weight_decay", settings.weight_decay)
        decays = [_or(group.weight_decay, decay) for group in settings.param_groups]
        return [each * self._decays for each in (*decays, decay)]

    # These methods are not taped.

    def _prepare(self) -> None:
        self.steps += 1
        self._optimizer.prepare(list(zip(self._learning_rates(), self._weight_decays(), strict=True)))

    def _unprepare(self) -> None:
        assert isinstance(self._optimizer, FlatOptimizer)
        self.steps -= 1
        self._optimizer.unprepare()

    def _evaluate(self, loss: Loss, batch: Batch) -> Tensor:
        value = self._backward(loss, batch)[0].detach().clone()
        _average(self._flat.grad)
        self._clip()
        return _average(value)

    def _learning_rates(self) -> list[float]:
        """The learning rate of each entry of `param_groups`, and last of all other parameters."""
        settings, own = self._settings, self._learning_rate
        rate = _or(getattr(settings, own) if isinstance(own, str) else own or None, settings.learning_rate)
        factor = self._compute.schedule.factor(settings, self.steps)
        rates = [_or(group.learning_rate, rate) for group in settings.param_groups]
        return [each * factor for each in (*rates, rate)]

    def _make_optimizer(self) -> FlatOptimizer | TorchOptimizer:
        settings, name = self._settings, self._settings.optimizer
        options = {key: value for key, value in settings.optimizer_kwargs.items() if key != "weight_decay"}
        if name not in RULES:
            return TorchOptimizer(name, options, settings.learning_rate)
        kind = RULES[name]
        if unknown := sorted(options.keys() - kind.model_fields.keys()):
            raise UsageError(
                f"policy.learn.optimizer_kwargs has {unknown[0]}, but {name} takes {', '.join(kind.model_fields)}; "
                f"for torch's other arguments, set policy.learn.optimizer to torch.optim:{kind.__name__}"
            )
        return FlatOptimizer(kind.parse(options, "policy.learn.optimizer_kwargs"), settings)

    def _join(self, compute: Compute) -> None:
        self._compute, self._is_alone = compute, compute.model is None
        compute.place(self.module)
        compute.steps.append(self)
        self._arrange()

    def follow_module(self) -> None:
        """Pick up layers that were frozen, unfrozen, replaced or moved since the last update."""
        if self._guard.changed(self._compute.period):
            if self._flat.holds(self._trainable()):
                self._flat.adopt()
                self._guard = Guard.on_layers(self.module, tensors=True)
            else:
                self._arrange()

    def _trainable(self) -> dict[str, nn.Parameter]:
        parameters = {name: each for name, each in self.module.named_parameters() if each.requires_grad}
        if any(each.dtype != torch.float32 for each in parameters.values()):
            raise UsageError(f"{type(self.module).__name__} needs trainable parameters, all of them float32")
        return parameters

    def _arrange(self) -> None:
        self._flat = flat = FlatParameters(self._trainable())
        known = {name: self._known.get(name, (each, each.shape)) for name, each in flat.named.items()}
        replaced = {name for name, (old, shape) in known.items() if old is not flat.named[name] or old.shape != shape}
        self._known |= {name: (each, each.shape) for name, each in flat.named.items()}
        groups = self._groups()
        self.groups_used = set(groups.values())
        self._optimizer.arrange(flat, {name: groups[name] for name in flat.named}, replaced)
        self._guard = Guard.on_layers(self.module, tensors=True)

    def _groups(self) -> dict[str, int]:
        """For each parameter, the first entry of `param_groups` that names it, or else the number of entries."""
        patterns = [*(group.params for group in self._settings.param_groups), "*"]
        in_model = self._compute.parameter_names()
        groups = {}
        for name, parameter in self.module.named_parameters():
            full = in_model.get(id(parameter), name)
            groups[name] = next(
                i for i, x in enumerate(patterns) if fnmatchcase(full, x) or fnmatchcase(full, f"{x}.*")
            )
        return groups


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


def _detached(metrics: Metrics) -> Metrics:
    return {name: torch.as_tensor(metric).detach() for name, metric in metrics.items()}


def _average(tensor: Tensor) -> Tensor:
    """Average a tensor over all ranks, in place."""
    ranks = get_world_size()
    return tensor if ranks == 1 else sum_over_ranks(tensor).div_(ranks)
