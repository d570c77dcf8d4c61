"""The recurrent layer of a policy."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.data.batch import Batch
from rlpipe.model.layers import fill_orthogonal
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import as_name, import_name

_LONGEST_TIME_SCALE = 32  # steps for which a new layer's slowest unit keeps its value


class RecurrentCell(Protocol):
    """Your own recurrent `nn.Module`, for `policy.model.rnn`. It is built as `Class(inputs, size)`."""

    def initial_state(self) -> Batch:
        """The state at an episode's start: float tensors of any shapes, with no batch axis. They may be parameters."""

    def __call__(self, features: Tensor, state: Batch, /) -> tuple[Tensor, Batch]:
        """Take one step, from `[batch, inputs]` and a batch of states to `[batch, size]` and the next states."""


class Recurrent(nn.Module):
    """A recurrent layer with `size` outputs, and as many inputs unless `inputs` is given.

    `kind` is `gru`, `lstm`, or a `RecurrentCell`'s class. The hidden state is `[batch, state_size]`, and is
    zero at an episode's start.
    """

    def __init__(self, kind: str | type[nn.Module], size: int, inputs: int | None = None) -> None:
        super().__init__()
        name, inputs = as_name(kind), inputs or size
        self.cell = _CELLS[name](inputs, size) if name in _CELLS else _Packed(name, inputs, size)
        self.state_size: int = self.cell.state_size

    def forward(self, features: Tensor, state: Tensor, linked: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's output and next hidden state. `state` is the hidden state recorded when acting.

        Given `linked`, which is `[sequences, length]`, the rows are those sequences end to end. A linked row then
        takes the state that the row before it has just produced, and so passes gradients back to it.
        """
        if linked is None:
            output, next_state = self.cell(features, state)
            return output, next_state
        inputs = self.cell.project(features)
        steps = (each.unflatten(0, linked.shape).unbind(1) for each in (inputs, state, linked.reshape(-1, 1)))
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for step, recorded, follows in zip(*steps, strict=True):
            output, next_state = self.cell.step(
                step, torch.where(follows, states[-1], recorded) if states else recorded
            )
            outputs.append(output)
            states.append(next_state)
        return torch.stack(outputs, 1).flatten(0, 1), torch.stack(states, 1).flatten(0, 1)


class _Gated(nn.Module):
    """Torch's cells. For a sequence, `project` takes the inputs' product for all steps at once, and `step` the rest.

    The gate that keeps a unit's value starts with a range of time scales (Tallec and Ollivier, 2018). With a bias of 0,
    every unit would forget half of what it holds in each step.
    """

    def __init__(self, gates: int, inputs: int, size: int) -> None:
        super().__init__()
        self.weight_ih = nn.Parameter(torch.empty(gates * size, inputs))
        self.weight_hh = nn.Parameter(torch.empty(gates * size, size))
        self.bias_ih, self.bias_hh = nn.Parameter(torch.zeros(gates * size)), nn.Parameter(torch.zeros(gates * size))
        fill_orthogonal(self.weight_ih)
        fill_orthogonal(self.weight_hh)
        self.bias_ih.detach()[size : 2 * size] = torch.linspace(0, math.log(_LONGEST_TIME_SCALE), size)

    def project(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight_ih, self.bias_ih)


class _GRU(_Gated):
    """The gated recurrent unit (Cho et al., 2014), as in `nn.GRUCell`."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(3, inputs, size)
        self.state_size = size

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = torch.gru_cell(features, state, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return hidden, hidden

    def step(self, projected: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        given, recalled = projected.chunk(3, 1), functional.linear(state, self.weight_hh, self.bias_hh).chunk(3, 1)
        reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
        new = (given[2] + reset * recalled[2]).tanh()
        hidden = new + keep * (state - new)
        return hidden, hidden


class _LSTM(_Gated):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), as in `nn.LSTMCell`."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(4, inputs, size)
        self.state_size = 2 * size

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        parts = torch.lstm_cell(features, state.chunk(2, 1), self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return parts[0], torch.cat(parts, 1)

    def step(self, projected: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = state.chunk(2, 1)
        write, keep, new, read = (projected + functional.linear(hidden, self.weight_hh, self.bias_hh)).chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        hidden = read.sigmoid() * cell.tanh()
        return hidden, torch.cat([hidden, cell], 1)


_CELLS: dict[str, type[_GRU | _LSTM]] = {"gru": _GRU, "lstm": _LSTM}


class _Packed(nn.Module):
    """A user's `RecurrentCell`, with its state in one row: a flag that is 0 at an episode's start, then each tensor."""

    def __init__(self, name: str, inputs: int, size: int) -> None:
        super().__init__()
        try:
            self.own = import_name(name, "policy.model.rnn")(inputs, size)
        except TypeError as error:
            raise UsageError(f"policy.model.rnn is built as {name}(inputs, size), but: {error}") from None
        if not (isinstance(self.own, nn.Module) and hasattr(self.own, "initial_state")):
            raise UsageError(f"policy.model.rnn is {name}; make it an nn.Module with a method initial_state")
        self._shapes = _shapes_of(self._initial_state(), f"{name}.initial_state()")
        self._sizes = [1, *(math.prod(shape) for shape in self._shapes.values())]
        self.state_size = sum(self._sizes)
        self._check_step(name, inputs, size)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.step(features, state)

    def project(self, features: Tensor) -> Tensor:
        return features

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, following = self.own(features, self._unpacked(state))
        parts = [following[name].reshape(-1, size) for name, size in zip(self._shapes, self._sizes[1:], strict=True)]
        return output, torch.cat([torch.ones_like(state[:, :1]), *parts], 1)

    def _initial_state(self) -> Any:
        own: Any = self.own
        return own.initial_state()

    def _unpacked(self, state: Tensor) -> Batch:
        (has_started, *parts), initial, unpacked = state.split(self._sizes, 1), self._initial_state(), Batch()
        for (name, shape), part in zip(self._shapes.items(), parts, strict=True):
            first = initial[name].to(part.device).reshape(1, -1)
            unpacked[name] = torch.where(has_started != 0, part, first).reshape(-1, *shape)
        return unpacked

    def _check_step(self, name: str, inputs: int, size: int) -> None:
        with torch.no_grad():
            result = self.own.eval()(torch.zeros(2, inputs), self._unpacked(torch.zeros(2, self.state_size)))
        self.own.train()
        if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "shape", ()) == (2, size)):
            raise UsageError(f"{name} should return its output, as [batch, {size}], and its next state")
        needed = {key: (2, *shape) for key, shape in self._shapes.items()}
        if (found := _shapes_of(result[1], f"The next state of {name}")) != needed:
            raise UsageError(f"For a batch of 2, the next state of {name} should have the shapes {needed}, not {found}")


def _shapes_of(state: Any, what: str) -> dict[str, tuple[int, ...]]:
    fields = dict(state.items()) if isinstance(state, Batch | Mapping) else {}
    if not fields or not all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in fields.values()):
        raise UsageError(f"{what} should be a Batch of float32 tensors, not {state!r:.120}")
    return {name: tuple(each.shape) for name, each in fields.items()}
