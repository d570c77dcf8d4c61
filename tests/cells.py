"""A user's own memory, from public names."""

import torch
from torch import nn

from rlpipe.data import Batch


class FastWeights(nn.Module):
    """Linear attention. Its state is a matrix, and a vector whose first value is learned."""

    def __init__(self, inputs, size):
        super().__init__()
        self.keys, self.values = nn.Linear(inputs, 3), nn.Linear(inputs, size)
        self.first_query = nn.Parameter(torch.ones(3))

    def initial_state(self):
        return Batch(matrix=torch.zeros(3, self.values.out_features), query=self.first_query)

    def forward(self, features, state):
        key = self.keys(features).tanh()
        matrix = 0.9 * state.matrix + key[:, :, None] * self.values(features)[:, None]
        return (state.query[:, :, None] * matrix).sum(1).tanh(), Batch(matrix=matrix, query=key)


class Sum(nn.Module):
    """Gives 1 plus the sum of its inputs so far."""

    def __init__(self, inputs, size):
        super().__init__()
        self.size = size

    def initial_state(self):
        return Batch(total=torch.ones(self.size))

    def forward(self, features, state):
        total = state.total + features
        return total, Batch(total=total)


class Stateless(nn.Linear):
    pass


class Counting(Sum):
    def initial_state(self):
        return Batch(count=torch.zeros((), dtype=torch.int64))


class Renaming(Sum):
    def forward(self, features, state):
        return features, Batch(other=state.total)
