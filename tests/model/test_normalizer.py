import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlpipe.data import Batch
from rlpipe.model.normalizer import ObservationNormalizer, PixelNormalizer, RunningMoments, standardize
from rlpipe.policy import PPOPolicy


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
    assert normalizer(torch.tensor([[15.0, 3], [-1000, 4]])).tolist() == [[2, 0], [-10, 0]]


@pytest.mark.parametrize(("values", "expected"), [([1.0, 5], [-1, 1]), ([2.0, 2], [0, 0]), ([7.0], [0])])
def test_standardize_is_finite_even_without_spread(values, expected):
    assert standardize(torch.tensor(values)).tolist() == expected


def test_a_still_pixel_becomes_zero_and_a_change_in_one_is_bounded():
    normalizer = PixelNormalizer([1, 1, 3])
    normalizer.update(torch.tensor([[0.5, 0.5, 0.0], [0.5, 0.5, 1.0]]))
    found = normalizer(torch.tensor([[0.5, 0.54, 1.0], [1.0, 0.0, 0.5]]).view(2, 1, 1, 3)).view(2, 3)
    least = 0.1 * 12**-0.5  # the six values have a variance of 1 / 12
    assert_close(
        found, torch.tensor([[0, 0.04 / least, 0.5 / (0.25 + least**2) ** 0.5], [5, -5, 0]]), rtol=0, atol=1e-4
    )


def test_pixel_statistics_come_from_a_sample_of_every_env():
    policy = PPOPolicy({"model": {"obs_shape": [1, 6, 6], "action_shape": 2, "normalize_obs": True}})
    obs = np.full((64, 5, 1, 6, 6), 255, np.uint8)
    obs[:, 0] = 0
    policy.observe(Batch(obs=obs))
    normalizer = policy.model.encoder[1]
    assert normalizer.count.unique().tolist() == [54]
    assert_close(normalizer.mean, torch.full((1, 6, 6), 43 / 54, dtype=torch.float64))


def test_running_moments_take_the_state_of_a_normaliser_as_upgraded_weights_have_it():
    normalizer, moments = ObservationNormalizer(2), RunningMoments(2)
    normalizer.update(torch.tensor([[0.0, 3], [10, 3]]))
    torch.nn.Sequential(moments).load_state_dict(torch.nn.Sequential(normalizer).state_dict())
    assert moments.mean.tolist() == [5, 3]
