import pytest
import torch
from torch import nn

from rlpipe.model import PQN
from rlpipe.policy import PQNPolicy
from tests.policy.helpers import FixedQ, tensors


class Scaled(FixedQ):
    def forward(self, obs):
        return self.q * obs


@pytest.mark.parametrize(
    ("changes", "targets"),
    [
        ({}, [2.5, 2]),
        ({"truncated": [[True], [False]]}, [3, 2]),
        ({"terminated": [[False], [True]]}, [2.25, 1]),
        ({"next_action_mask": [[[True, False]], [[True, True]]]}, [2, 2]),
    ],
)
def test_the_targets_are_q_lambda_returns_of_the_best_legal_next_action(changes, targets):
    policy = PQNPolicy({"collect": {"discount_factor": 0.5, "gae_lambda": 0.5}}, Scaled(0.5, 1))
    fields = {"reward": [[1.0], [1.0]], "next_obs": [[[4.0]], [[2.0]]], "stream": [[0], [0]]}
    fields |= {"terminated": [[False], [False]], "truncated": [[False], [False]]}
    assert policy.targets(tensors(**fields | changes)).ravel().tolist() == targets


@pytest.mark.parametrize("shape", [[3], [1, 8, 8]])
def test_the_networks_values_stay_bounded_far_from_its_data(shape):
    torch.manual_seed(0)
    network = PQN(shape, 2)
    assert network(1e6 * torch.randn(9, *shape)).abs().max() < 5
    assert any(isinstance(layer, nn.LayerNorm) for layer in network.modules())
