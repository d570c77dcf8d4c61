"""R2D2's formulas, worked out by hand from the paper's."""

import torch
from torch.testing import assert_close

from rlpipe.functional import rescale_value, sequence_priority, unscale_value


def test_value_rescaling_and_its_inverse():
    assert_close(rescale_value(torch.tensor([3.0, -8, 0])), torch.tensor([1.003, -2.008, 0]))
    assert_close(unscale_value(torch.tensor([1.003, -2.008, 0])), torch.tensor([3.0, -8, 0]))


def test_a_priority_mixes_the_largest_and_the_mean_error_without_the_padding():
    priority = sequence_priority(torch.tensor([[1.0, -3, 50]]), torch.tensor([[True, True, False]]))
    assert_close(priority, torch.tensor([2.9]))
