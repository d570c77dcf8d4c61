"""Update rules, each as in the `torch.optim` class of its name, whose arguments are its fields.

A rule works on a `Span` of the flat parameter vector. The numbers that change from step to step are put in tensors by
`prepare`, so that one tape of `step` serves every step.
"""

from abc import ABC, abstractmethod
from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import Tensor

from rlpipe.compute.settings import UpdateSettings
from rlpipe.utils.settings import Fraction, NonNegative, Settings

Decay = Annotated[Fraction, Field(lt=1)]


class Span:
    """Consecutive parameters that have the same learning rate, weight decay and number of steps."""

    def __init__(self, weights: Tensor, grad: Tensor, state: dict[str, Tensor], steps: int) -> None:
        self.weights, self.grad, self.steps = weights, grad, steps
        self.state = state
        """The optimiser's state, such as moment estimates, for each of the rule's `slots`."""
        self.numbers = weights.new_zeros(3)
        self.step_size, self.epsilon, self.scale = self.numbers.unbind()
        self._array = self.numbers.numpy() if weights.is_cpu else None

    def set(self, step_size: float, epsilon: float = 0.0, scale: float = 1.0) -> None:
        if self._array is None:  # a copy from the host would wait for the GPU
            for place, value in zip(self.numbers, (step_size, epsilon, scale), strict=True):
                place.fill_(value)
        else:  # which takes a fifth of the time
            self._array[:] = step_size, epsilon, scale


class Rule(Settings, ABC):
    @property
    @abstractmethod
    def slots(self) -> list[str]:
        """The names of the state that it keeps for each weight. Snapshots hold them."""

    def prepare(self, span: Span, learning_rate: float, weight_decay: float, settings: UpdateSettings) -> None:
        span.set(learning_rate)

    def decay(self, span: Span, weight_decay: float) -> None:
        span.grad.add_(span.weights, alpha=weight_decay)

    @abstractmethod
    def step(self, span: Span) -> None: ...


class Adam(Rule):
    """Adam (Kingma and Ba, 2015)."""

    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegative | None = None
    amsgrad: bool = False

    @property
    def slots(self) -> list[str]:
        return ["mean", "square", "max_square"] if self.amsgrad else ["mean", "square"]

    def prepare(self, span: Span, learning_rate: float, weight_decay: float, settings: UpdateSettings) -> None:
        correction = (1 - self.betas[1] ** span.steps) ** 0.5
        step_size = learning_rate * correction / (1 - self.betas[0] ** span.steps)
        epsilon = settings.adam_eps if self.eps is None else self.eps
        span.set(step_size, epsilon * correction, scale=1 - learning_rate * weight_decay)

    def step(self, span: Span) -> None:
        (beta1, beta2), grad, mean, square = self.betas, span.grad, span.state["mean"], span.state["square"]
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if self.amsgrad:
            square = span.state["max_square"].clamp_(min=square)
        span.weights.addcdiv_(mean, _root(square).add_(span.epsilon).div_(span.step_size), value=-1)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def decay(self, span: Span, weight_decay: float) -> None:
        span.weights.mul_(span.scale)


class RMSprop(Rule):
    """RMSprop (Tieleman and Hinton, 2012)."""

    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    momentum: NonNegative = 0.0
    centered: bool = False

    @property
    def slots(self) -> list[str]:
        return ["square"] + ["mean"] * self.centered + ["velocity"] * bool(self.momentum)

    def step(self, span: Span) -> None:
        grad, state = span.grad, span.state
        variance = state["square"].mul_(self.alpha).addcmul_(grad, grad, value=1 - self.alpha)
        if self.centered:
            variance = variance - state["mean"].lerp_(grad, 1 - self.alpha).square()
        direction = grad / _root(variance).add_(self.eps)
        if self.momentum:
            direction = state["velocity"].mul_(self.momentum).add_(direction)
        span.weights.addcmul_(direction, span.step_size, value=-1)


class SGD(Rule):
    """Stochastic gradient descent, with momentum (Sutskever et al., 2013)."""

    momentum: NonNegative = 0.0
    dampening: Fraction = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        return self

    @property
    def slots(self) -> list[str]:
        return ["velocity"] if self.momentum else []

    def prepare(self, span: Span, learning_rate: float, weight_decay: float, settings: UpdateSettings) -> None:
        span.set(learning_rate, scale=1 if span.steps == 1 else 1 - self.dampening)

    def step(self, span: Span) -> None:
        direction = span.grad
        if self.momentum:
            velocity = span.state["velocity"].mul_(self.momentum).addcmul_(span.grad, span.scale)
            direction = span.grad.add(velocity, alpha=self.momentum) if self.nesterov else velocity
        span.weights.addcmul_(direction, span.step_size, value=-1)


RULES: dict[str, type[Rule]] = {"adam": Adam, "adamw": AdamW, "rmsprop": RMSprop, "sgd": SGD}


def _root(values: Tensor) -> Tensor:
    return values.clamp(min=1e-30).sqrt_()  # the root of 0 takes ten times as long
