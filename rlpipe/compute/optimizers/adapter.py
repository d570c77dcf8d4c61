"""Any `torch.optim.Optimizer` class, as the optimiser of an update step."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.flat import FlatParameters
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import import_name


class TorchOptimizer:
    """Adapts a torch optimiser. Parameters keep their shapes, for Adafactor and Muon. Its step is never taped."""

    def __init__(self, name: str, options: dict[str, Any], learning_rate: float) -> None:
        self._name, self._options, self._learning_rate = name, options, learning_rate
        self._kind = import_name(name, "policy.learn.optimizer")
        if not (isinstance(self._kind, type) and issubclass(self._kind, torch.optim.Optimizer)):
            raise UsageError(f"policy.learn.optimizer is {name}, which is not a subclass of torch.optim.Optimizer")
        closure = inspect.signature(self._kind.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._optimizer: torch.optim.Optimizer | None = None
        self._names: list[str] = []  # in the optimiser's order
        self._groups: list[int] = []
        self._grads: list[tuple[Tensor, Tensor]] = []
        self._saved: dict[str, Any] = {"state": {}, "groups": {}}

    def arrange(self, flat: FlatParameters, groups: dict[str, int], forget: set[str]) -> None:
        """Work on `flat` from now on. The parameters named in `forget` are new, and start with no state."""
        self._saved = saved = self.state_dict()
        saved["state"] = {name: state for name, state in saved["state"].items() if name not in forget}
        self._names, self._groups = sorted(flat.named, key=groups.__getitem__), sorted(set(groups.values()))
        self._grads, self._optimizer = list(zip(flat.tensors, flat.grad_views, strict=True)), None
        if not self._names:
            return
        members = [[flat.named[name] for name in self._names if groups[name] == group] for group in self._groups]
        try:
            optimizer = self._kind([{"params": each} for each in members], lr=self._learning_rate, **self._options)
        except (TypeError, ValueError) as error:
            raise self._refusal(error) from None
        state = optimizer.state_dict()
        state["state"] |= {index: saved["state"][n] for index, n in enumerate(self._names) if n in saved["state"]}
        for group, values in zip(self._groups, state["param_groups"], strict=True):
            values.update(saved["groups"].get(group, {}))
        optimizer.load_state_dict(copy.deepcopy(state))
        self._optimizer, self._defaults = optimizer, copy.deepcopy(optimizer.defaults)

    def prepare(self, groups: Sequence[tuple[float, float]]) -> None:
        """Set the learning rate and the weight decay of each group."""
        assert self._optimizer is not None
        for group, values in zip(self._groups, self._optimizer.param_groups, strict=True):
            values["lr"], weight_decay = groups[group]
            if "weight_decay" in values:
                values["weight_decay"] = weight_decay
            elif weight_decay:
                raise UsageError(f"{self._name} has no weight decay; set policy.learn.weight_decay to 0")

    def step(self, evaluate: Callable[[], Tensor]) -> None:
        """`evaluate` computes the loss and the gradient again, for an optimiser such as LBFGS."""
        assert self._optimizer is not None
        for parameter, grad in self._grads:
            parameter.grad = grad
        try:
            self._optimizer.step(evaluate) if self._needs_closure else self._optimizer.step()  # type: ignore[arg-type]
        except RuntimeError as error:
            if any(self._optimizer.state.values()):
                raise
            raise self._refusal(error) from None
        for parameter, _ in self._grads:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        if self._optimizer is None:
            return dict(self._saved)
        state = self._optimizer.state_dict()
        by_name = {self._names[index]: values for index, values in state["state"].items()}
        groups = dict(zip(self._groups, map(self._learned, state["param_groups"]), strict=True))
        return {"state": self._saved["state"] | by_name, "groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state, which takes effect at the next `arrange`."""
        self._saved, self._optimizer = {"state": state["state"], "groups": state["groups"]}, None

    def _learned(self, group: dict[str, Any]) -> dict[str, Any]:
        """The state that an optimiser stores in a parameter group beside its arguments, such as a step count."""
        unchanged = {name for name, value in self._defaults.items() if repr(group.get(name)) == repr(value)}
        return {name: value for name, value in group.items() if name not in {"params", "lr", *unchanged}}

    def _refusal(self, error: Exception) -> UsageError:
        return UsageError(
            f"policy.learn.optimizer is {self._name}, which refuses this model or optimizer_kwargs {self._options}: "
            f"{error}"
        )
