import pytest
import torch
from torch import nn
from torch.nn import functional

from rlpipe import UsageError
from rlpipe.compute.threads import torch_threads
from rlpipe.model import DQN, VAC


def layers_of(network):
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


@pytest.mark.parametrize(("sizes", "linear"), [([8, 16, 24], (24, 24 * 49)), ([8, 16, 24, 40], (40, 24 * 49))])
def test_an_image_gets_the_three_convolutions_of_the_nature_network(sizes, linear):
    torch.manual_seed(0)
    encoder = DQN([4, 84, 84], 6, encoder_hidden_size_list=sizes).encoder
    *convolutions, last = layers_of(encoder)
    assert [each.weight.shape for each in (*convolutions, last)] == [
        (8, 4, 8, 8),
        (16, 8, 4, 4),
        (24, 16, 3, 3),
        linear,
    ]
    images = features = torch.rand(3, 4, 84, 84)
    for layer, stride in zip(convolutions, (4, 2, 1), strict=True):
        features = functional.conv2d(features, layer.weight.contiguous(), layer.bias, stride).relu()
    torch.testing.assert_close(encoder(images), last(features.flatten(1)).relu())


@pytest.mark.parametrize("shape", [[3, 36, 36], [3, 35, 90], [4, 10, 10], [1, 3, 3], [1, 1, 1], [3, 96, 64]])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_an_image_of_any_size_trains(shape, activation):
    torch.manual_seed(0)
    model = DQN(shape, 5, encoder_hidden_size_list=[8, 8, 16], activation=activation)
    q = model(torch.rand(2, *shape))
    q.square().sum().backward()
    assert q.shape == (2, 5) and layers_of(model)[0].weight.grad.any()


def test_kernels_are_orthogonal_and_stay_channels_last():
    for layer in layers_of(VAC([4, 84, 84], 6, encoder_hidden_size_list=[8, 8, 16]).encoder)[:3]:
        rows = layer.weight.flatten(1)
        torch.testing.assert_close(rows @ rows.T, 2 * torch.eye(len(rows)))
        assert layer.weight.is_contiguous(memory_format=torch.channels_last)


def test_widths_that_do_not_suit_an_image_are_explained():
    with pytest.raises(UsageError, match="three convolutions"):
        VAC([4, 84, 84], 6, encoder_hidden_size_list=[8] * 5)


@pytest.mark.parametrize("rnn", [None, "gru"])
def test_the_first_weights_do_not_depend_on_the_number_of_threads(rnn):
    def first_weights(threads):
        torch.manual_seed(0)
        with torch_threads(threads):
            weights = VAC(obs_shape=4, action_shape=2, encoder_hidden_size_list=[256, 256], rnn=rnn).state_dict()
            assert torch.get_num_threads() == threads
        return weights

    torch.testing.assert_close(first_weights(1), first_weights(2), rtol=0, atol=0)
