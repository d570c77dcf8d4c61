"""Each algorithm learns the known values and the best actions of a tiny env."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rlpipe
from rlpipe import UsageError
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.data.buffer.middleware import sample_range_view
from rlpipe.envs import EnvAdapter
from rlpipe.framework.middleware import OffPolicyLearner, data_pusher, gae_estimator, multistep_trainer
from rlpipe.model import DQN, PPG, VAC, Categorical, Gaussian
from rlpipe.policy import DQNPolicy, PPGOffPolicy, PPOPolicy
from rlpipe.policy.actor_critic import state_values
from rlpipe.policy.checks import check_env
from tests.kit import settings
from tests.policy.helpers import FixedQ, ValueIsObs, config, run

STATES = Batch(obs=np.eye(2, dtype=np.float32))
SMALL = {"encoder_hidden_size_list": [16], "activation": "tanh"}


class TwoDoors(gymnasium.Env):
    """State 0, then state 1, then the end. The action equal to the state pays 1: at gamma 0.5, V is 1.5 and 1."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        state, self.state = self.state, 1
        return 1, self.pay(state, action), state == 1, False, {}

    def pay(self, state, action):
        return float(action == state)


class TwoDials(TwoDoors):
    """The best action is 1 in state 0, and 3 in state 1."""

    action_space = spaces.Box(0, 4, (1,))

    def pay(self, state, action):
        return 1 - (action[0] - 1 - 2 * state) ** 2


class OwnActorCritic(nn.Module):
    def __init__(self, continuous=False):
        super().__init__()
        self.actor, self.critic = nn.Linear(2, 1 if continuous else 2), nn.Linear(2, 1)
        self.log_std = nn.Parameter(torch.zeros(1)) if continuous else None

    def forward(self, obs):
        output = self.actor(obs)
        return Categorical(output) if self.log_std is None else Gaussian(output, self.log_std), self.critic(obs)[:, 0]


def own_phasic():
    return nn.ModuleDict({"actor": OwnActorCritic(), "critic": nn.Sequential(nn.Linear(2, 1), nn.Flatten(0))})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("model", [lambda: DQN(2, 2, **SMALL), lambda: nn.Linear(2, 2)], ids=["bundled", "own"])
def test_dqn_learns_the_action_values(model):
    learn = {"batch_size": 32, "learning_rate": 0.02, "update_per_collect": 10, "target_update_freq": 20}
    cfg = config("dqn", discount_factor=0.5, learn=learn, collect={"n_sample": 16})
    policy, buffer = DQNPolicy(cfg.policy, model()), ReplayBuffer(200)
    run(cfg, policy, [TwoDoors] * 8, data_pusher(cfg, buffer), OffPolicyLearner(cfg, policy, buffer), iterations=40)
    np.testing.assert_allclose(policy.model(torch.eye(2)).detach(), [[1.5, 0.5], [0, 1]], atol=0.05)
    assert policy.eval_mode(STATES)["action"].tolist() == [0, 1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("own", [False, True], ids=["bundled", "own"])
@pytest.mark.parametrize(("env", "best"), [(TwoDoors, [0, 1]), (TwoDials, [1, 3])], ids=["discrete", "continuous"])
def test_ppo_learns_the_values_and_the_best_actions(env, best, own):
    actions = EnvAdapter(env()).description.actions
    model = OwnActorCritic(env is TwoDials) if own else VAC(2, actions.size, action_space=actions.kind, **SMALL)
    learn = {"batch_size": 64, "epoch_per_collect": 4, "learning_rate": 0.02, "lr_schedule": "linear"}
    learn["value_norm"] = not own  # a linear critic is too slow to follow a scale that is still shrinking
    cfg = config("ppo", learn=learn, collect={"n_sample": 128, "discount_factor": 0.5})
    cfg.max_env_step = 120 * 128  # the values are the exploring policy's, so its noise needs time to shrink
    policy = PPOPolicy(cfg.policy, model)
    run(cfg, policy, [env] * 32, gae_estimator(cfg, policy), multistep_trainer(policy), iterations=120)
    assert actions.decode(policy.eval_mode(STATES)["action"]).ravel() == pytest.approx(best, abs=0.15)
    assert state_values(policy, STATES) == pytest.approx([1.5, 1], abs=0.05 if own else 0.15)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("model", [lambda: PPG(2, 2, **SMALL), own_phasic], ids=["bundled", "own"])
def test_ppg_learns_both_values_and_the_best_actions(model):
    learn = {"batch_size": 64, "update_per_collect": 5, "aux_train_epoch": 1, "learning_rate": 0.01, "adv_norm": True}
    cfg = config("ppg", learn=learn, collect={"n_sample": 64, "discount_factor": 0.5})
    policy, buffer = PPGOffPolicy(cfg.policy, model()), ReplayBuffer(256)
    views = {"policy": buffer.view().use(sample_range_view(buffer, start=-64)), "value": buffer}
    later = gae_estimator(cfg, policy, buffer), OffPolicyLearner(cfg, policy, views)
    run(cfg, policy, [TwoDoors] * 32, *later, iterations=50)
    assert policy.eval_mode(STATES)["action"].tolist() == [0, 1]
    assert state_values(policy, STATES) == pytest.approx([1.5, 1], abs=0.15)
    assert policy.model.actor(torch.eye(2))[1].tolist() == pytest.approx([1.5, 1], abs=0.15)


@pytest.mark.parametrize(
    ("algorithm", "model", "env", "message"),
    [
        (DQNPolicy, FixedQ(0, 0, 0), TwoDoors, r"shape \[2, 2\], but returned \[2, 3\]"),
        (DQNPolicy, nn.Linear(5, 2), TwoDoors, "it raised"),
        (DQNPolicy, FixedQ(0), TwoDials, "needs discrete or multi_discrete actions"),
        (PPOPolicy, ValueIsObs(), TwoDials, "1 continuous actions, but offers 2 discrete"),
        (PPOPolicy, VAC(3, 2), TwoDoors, "obs_shape"),
        (
            PPGOffPolicy,
            nn.ModuleDict({"actor": OwnActorCritic(), "critic": nn.Linear(2, 1)}),
            TwoDoors,
            "values should",
        ),
    ],
)
def test_a_model_that_does_not_suit_the_env_is_refused(algorithm, model, env, message):
    with pytest.raises(UsageError, match=message):
        check_env(algorithm({}, model), EnvAdapter(env()).description)


class Gamble(TwoDoors):
    """One step, which pays 0 or 8 with equal chance."""

    def step(self, action):
        return 1, 8.0 * self.np_random.integers(2), True, False, {}


def test_quantiles_learn_the_spread_of_a_return():
    learn = {"batch_size": 64, "learning_rate": 0.05, "update_per_collect": 10}
    cfg = config("dqn", learn=learn, collect={"n_sample": 64})
    policy, buffer = DQNPolicy(cfg.policy, DQN(2, 2, num_quantiles=2, **SMALL)), ReplayBuffer(2000)
    run(cfg, policy, [Gamble] * 8, data_pusher(cfg, buffer), OffPolicyLearner(cfg, policy, buffer), iterations=30)
    # Huber's loss pulls each quantile inwards until 1/4 of the far side balances 3/4 of its distance from the near.
    np.testing.assert_allclose(policy.model(torch.eye(2))[0].detach(), [[1 / 3, 8 - 1 / 3]] * 2, atol=0.3)


class BothSenses(gymnasium.Env):
    """Pays for naming both the lit corner of an image and the sign of a number. Either alone earns a half."""

    observation_space = spaces.Dict(image=spaces.Box(0, 255, (3, 3, 1), np.uint8), vector=spaces.Box(-9, 9, (1,)))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        corner, sign = self.np_random.integers(2, size=2)
        self.answer, image = 2 * corner + sign, np.zeros((3, 3, 1), np.uint8)
        image[-corner, -corner] = 255
        self.obs = {"image": image, "vector": np.float32([9 * (2 * sign - 1)])}
        return self.obs, {}

    def step(self, action):
        return copy.deepcopy(self.obs), float(action == self.answer), True, False, {}


gymnasium.register("BothSenses-v0", BothSenses)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "steps"), [("ppo", 3200), ("dqn", 1280)])
def test_a_dict_task_is_learned_from_its_image_and_its_vector(algo, steps):
    overrides = {"env.env_id": "BothSenses-v0", "policy.collect.n_sample": 32, "policy.learn.batch_size": 32}
    model = {"encoder_hidden_size_list": [32], "normalize_obs": True}
    overrides |= {"policy.model": model, f"policy.learn.{'epoch' if algo == 'ppo' else 'update'}_per_collect": 3}
    result = rlpipe.train(
        settings(algo, overrides | {"env.collector_env_num": 16, "policy.learn.learning_rate": 2e-3}), steps=steps
    )
    assert rlpipe.evaluate(result.path, episodes=40, checkpoint="last").mean_return == 1
