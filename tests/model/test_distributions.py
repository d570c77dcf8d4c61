import pytest
import torch
from torch import distributions as reference
from torch.testing import assert_close

from rlpipe.model import Categorical, Gaussian


def categorical():
    logits = 3 * torch.randn(5, 4)
    return Categorical(logits), reference.Categorical(logits=logits)


def gaussian():
    mean, log_std = torch.randn(5, 3), torch.randn(3)
    return Gaussian(mean, log_std), reference.Independent(reference.Normal(mean, log_std.exp()), 1)


@pytest.mark.parametrize("make", [categorical, gaussian])
def test_distributions_agree_with_torchs(make):
    torch.manual_seed(0)
    (ours, theirs), (our_old, their_old) = make(), make()
    action = their_old.sample()
    assert_close(ours.log_prob(action), theirs.log_prob(action))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.mode(), theirs.mode)
    assert_close(ours.kl_from(our_old.params), reference.kl_divergence(their_old, theirs), rtol=1e-5, atol=1e-5)


def test_samples_follow_their_distribution():
    rng = torch.Generator().manual_seed(0)
    choices = Categorical(torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3)).sample(rng)
    assert (choices.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.012)
    points = Gaussian(torch.tensor([1.0, -2]).expand(20_000, 2), torch.tensor([0.5, 2]).log()).sample(rng)
    assert points.mean(0).tolist() == pytest.approx([1, -2], abs=0.06)
    assert points.T.cov().flatten().tolist() == pytest.approx([0.25, 0, 0, 4], rel=0.05, abs=0.03)
