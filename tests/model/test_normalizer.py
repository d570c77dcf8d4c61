import pytest
import torch
from torch.testing import assert_close

from rlpipe.model.normalizer import ObservationNormalizer, RunningMoments, standardize


@pytest.mark.parametrize("shape", [(), (3,)])
def test_running_moments_are_those_of_everything_seen(shape):
    torch.manual_seed(0)
    parts = [torch.randn(count, *shape) + 10_000 + count for count in (1, 7, 1, 30)]
    running = RunningMoments(*shape)
    for part in parts:
        running.update(part)
    everything = torch.cat(parts).double()
    assert_close(running.mean, everything.mean(0))
    assert_close(running.var, everything.var(0, correction=0))


def test_observations_are_standardised_and_clipped():
    normalizer = ObservationNormalizer(2)
    normalizer.update(torch.tensor([[0.0, 3], [10, 3]]))
    assert normalizer(torch.tensor([[15.0, 3], [-1000, 4]])).tolist() == [[2, 0], [-10, 10]]


@pytest.mark.parametrize(("values", "expected"), [([1.0, 5], [-1, 1]), ([2.0, 2], [0, 0]), ([7.0], [0])])
def test_standardize_is_finite_even_without_spread(values, expected):
    assert standardize(torch.tensor(values)).tolist() == expected
