import pytest
import torch
from torch.testing import assert_close

from rlpipe import UsageError
from rlpipe.model import DQN, PPG, VAC
from tests.kit import build, same_weights


@pytest.fixture
def obs():
    torch.manual_seed(0)
    return torch.randn(5, 4)


def test_a_dueling_head_centres_advantages_on_the_state_value(obs):
    model = DQN(4, 3)
    features, q = model.encoder(obs), model(obs)
    assert_close(q.mean(-1, keepdim=True), model.value_head(features))
    assert_close(q.diff(), model.action_head(features).diff())


@pytest.mark.parametrize("shared", [True, False])
def test_the_value_loss_reaches_the_actors_encoder_only_if_that_is_shared(obs, shared):
    model = VAC(4, 3, share_encoder=shared)
    model(obs)[1].sum().backward()
    assert all((parameter.grad is not None) == shared for parameter in model.encoder.parameters())


def test_the_first_policy_is_nearly_uniform_or_as_wide_as_asked(obs):
    assert_close(PPG(4, 4).actor(obs)[0].params.exp(), torch.full((5, 4), 0.25), atol=0.02, rtol=0)
    assert VAC(4, 2, action_space="continuous", log_std_init=-1)(obs)[0].log_std.tolist() == [[-1, -1]] * 5


@pytest.mark.parametrize("model", [DQN, VAC, PPG])
def test_missing_shapes_and_unknown_options_are_explained(model):
    with pytest.raises(UsageError, match="obs_shape and action_shape"):
        model()
    with pytest.raises(UsageError, match=r"no setting policy\.model\.depth"):
        model(4, 2, depth=3)


def test_a_new_vac_takes_ppos_value_scale_as_a_setting_and_in_its_weights():
    cfg, policy = build("ppo", {"policy.model.value_scale": 4, "policy.learn.value_norm": False})
    assert VAC(**cfg.policy.model).value_scale == policy.value_scale == 4
    model = VAC(**build("ppo")[0].policy.model)
    model.load_state_dict(policy.weights())
    assert same_weights(model.state_dict(), policy.weights())
