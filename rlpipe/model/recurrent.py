"""The recurrent layer of a policy."""

from typing import Literal

import torch
from torch import Tensor, nn

from rlpipe.model.layers import fill_orthogonal


class Recurrent(nn.Module):
    """A GRU or LSTM layer with `size` inputs and outputs. Its hidden state is `[batch, state_size]`."""

    def __init__(self, kind: Literal["gru", "lstm"], size: int) -> None:
        super().__init__()
        self.cell = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(size, size)
        self.state_size = size if kind == "gru" else 2 * size
        for name, parameter in self.cell.named_parameters():
            if name.startswith("weight"):
                fill_orthogonal(parameter)
            else:
                nn.init.zeros_(parameter)

    def forward(self, features: Tensor, state: Tensor, linked: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's output and next hidden state. `state` is the hidden state recorded when acting.

        Given `linked`, which is `[sequences, length]`, the rows are those sequences end to end. A linked row then
        takes the state that the row before it has just produced, and so passes gradients back to it.
        """
        if linked is None:
            next_state = self._step(features, state)
        else:
            steps = (each.unflatten(0, linked.shape).unbind(1) for each in (features, state, linked.reshape(-1, 1)))
            states: list[Tensor] = []
            for step, recorded, follows in zip(*steps, strict=True):
                states.append(self._step(step, torch.where(follows, states[-1], recorded) if states else recorded))
            next_state = torch.stack(states, 1).flatten(0, 1)
        return next_state[:, : features.shape[1]], next_state

    def _step(self, features: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.GRUCell):
            return self.cell(features, state)  # type: ignore[no-any-return]
        return torch.cat(self.cell(features, state.chunk(2, 1)), 1)
