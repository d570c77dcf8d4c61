import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlpipe import UsageError
from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.framework.middleware import OffPolicyLearner, data_pusher
from rlpipe.policy import DQNPolicy, EpsilonSettings
from rlpipe.policy.target import TargetNetwork
from tests.policy.helpers import FixedQ, config, rng, run, tensors
from tests.toys import Counter


class OneArray(Counter):
    array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.count
        return self.array


def transitions():
    obs = [[0.0], [4.0]]
    return tensors(obs=obs, action=[0, 1], reward=[1.0, 1.5], next_obs=obs, terminated=[False, True])


@pytest.mark.parametrize("env", [Counter, OneArray])
def test_replay_holds_the_true_last_transition_of_each_episode(env):
    cfg, buffer = config("dqn", collect={"n_sample": 6}), ReplayBuffer(10)
    run(cfg, DQNPolicy(cfg.policy, FixedQ(0, 0)), [env], data_pusher(cfg, buffer))
    rows = buffer.take(np.arange(6))
    assert np.hstack([rows.obs, rows.next_obs]).tolist() == [[0, 1], [1, 2], [2, 3]] * 2
    assert rows.truncated.tolist() == [False, False, True] * 2
    assert not rows.terminated.any()


@pytest.mark.parametrize("push", [1, 6])
@pytest.mark.parametrize(
    ("terminates", "ignore_done", "expected"),
    [(False, False, [2.75, 3.5, 5]), (True, False, [1.75, 1.5, 1]), (True, True, [2.75, 3.5, 5])],
)
def test_n_step_targets_bootstrap_unless_the_episode_terminated(push, terminates, ignore_done, expected):
    learn = {"batch_size": 6, "ignore_done": ignore_done}
    cfg = config("dqn", nstep=3, discount_factor=0.5, collect={"n_sample": push}, learn=learn)
    policy, buffer = DQNPolicy(cfg.policy, FixedQ(8, 8)), ReplayBuffer(10)
    later = data_pusher(cfg, buffer), OffPolicyLearner(cfg, policy.learn_mode, buffer)
    batch = run(cfg, policy, [lambda: Counter(3, terminates)], *later, iterations=6 // push)[-1].train_data
    assert policy.target(to_tensors(batch[batch.row.argsort()], policy.device)).ravel().tolist() == expected * 2


def test_a_buffer_smaller_than_the_batch_is_refused_at_the_start():
    cfg = config("dqn", learn={"batch_size": 64})
    with pytest.raises(UsageError, match=r"63 rows.*batch_size is 64"):
        OffPolicyLearner(cfg, DQNPolicy(cfg.policy, FixedQ(0, 0)), ReplayBuffer(63))


@pytest.mark.parametrize(("double", "expected"), [(True, [2, 1.5]), (False, [6, 1.5])])
def test_double_dqn_chooses_with_the_online_network_and_values_with_the_target(double, expected):
    policy = DQNPolicy({"discount_factor": 0.5, "learn": {"double": double}}, FixedQ(2, 10))
    policy.model.q.data.copy_(torch.tensor([5, 4]))
    assert policy.target(transitions()).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("penalty", "expected", "gradient"), [("mse", 2.125, [-2, 0.5]), ("huber", 0.8125, [-0.5, 0.25])]
)
def test_the_loss_penalises_the_td_error_of_the_action_taken(penalty, expected, gradient):
    policy = DQNPolicy({"discount_factor": 0.5, "learn": {"loss": penalty}}, FixedQ(0, 2))
    loss, _ = policy.loss(transitions())
    assert loss.item() == expected
    assert torch.autograd.grad(loss, policy.model.q)[0].tolist() == gradient


def test_the_target_network_receives_weights_and_buffers_at_each_period_and_acts_in_eval_mode():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    policy, obs = DQNPolicy({"learn": {"target_update_freq": 3}}, model), torch.randn(50, 1)
    copied = []
    for _ in range(7):
        policy.train_on(transitions(), rng())
        assert model.training
        action = policy.eval_mode(Batch(obs=obs.numpy()))["action"]
        assert not model.training
        assert action.tolist() == model(obs).argmax(-1).tolist()
        copied.append(torch.equal(policy.target_network(obs), model(obs)))
    assert copied == [False, False, True, False, False, True, False]
    assert model[1].running_mean.any()


def test_a_soft_target_moves_part_of_the_way():
    source = FixedQ(0, 8)
    target = TargetNetwork(source)
    source.q.data.fill_(4)
    target.follow(rate=0.25)
    assert target(torch.zeros(1)).tolist() == [[1, 7]]


@pytest.mark.parametrize(("eps", "expected"), [(0, [0, 1, 0]), (0.3, [0.1, 0.8, 0.1]), (1, [1 / 3] * 3)])
def test_exploration_is_epsilon_greedy(eps, expected):
    inputs = Batch(obs=np.zeros((20_000, 1)), eps=np.asarray(eps))
    action = DQNPolicy({}, FixedQ(1, 5, 2)).collect_mode(inputs, torch.Generator().manual_seed(0))["action"]
    assert np.bincount(action, minlength=3) / 20_000 == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize(
    ("kind", "expected"), [("linear", [0.9, 0.5, 0.1, 0.1]), ("exp", [0.9, 0.5852, 0.3943, 0.2083])]
)
def test_epsilon_follows_its_schedule(kind, expected):
    schedule = EpsilonSettings(type=kind, start=0.9, end=0.1, decay=100)
    assert [schedule.at(step) for step in (0, 50, 100, 200)] == pytest.approx(expected, abs=1e-4)


def test_only_images_are_scaled_for_the_network():
    assert_close(network_input(torch.full((1, 1, 2, 2), 255, dtype=torch.uint8)), torch.ones(1, 1, 2, 2))
    assert_close(network_input(torch.full((3, 1, 1, 2, 2), 255, dtype=torch.uint8)), torch.ones(3, 1, 1, 2, 2))
    assert_close(network_input(torch.full((1, 2), 255, dtype=torch.uint8)), torch.full((1, 2), 255.0))


def test_the_target_values_the_next_observation():
    model = nn.Linear(1, 2, bias=False)
    nn.init.ones_(model.weight)
    batch = Batch(transitions(), next_obs=torch.tensor([[6.0], [6.0]]))
    assert DQNPolicy({"discount_factor": 0.5}, model).target(batch).ravel().tolist() == [4, 1.5]


def test_saved_state_keeps_the_target_network_and_its_period():
    policy, resumed = (DQNPolicy({"learn": {"target_update_freq": 3}}, FixedQ(0, 2)) for _ in range(2))
    for _ in range(4):
        policy.train_on(transitions(), rng())
    resumed.load_state_dict(policy.state_dict())
    for _ in range(3):
        assert_close(resumed.target(transitions()), policy.target(transitions()), rtol=0, atol=0)
        for each in (policy, resumed):
            each.train_on(transitions(), rng())


def test_quantiles_are_chosen_by_their_mean_and_bootstrapped_one_by_one():
    class Quantiles(FixedQ):
        def forward(self, obs):
            return self.q.expand(len(obs), -1, -1)

    policy = DQNPolicy({"discount_factor": 0.5}, Quantiles([-10, 12], [2, 4]))
    assert policy.target(transitions()).tolist() == [[2, 3], [1.5, 1.5]]


def test_several_choices_are_valued_by_the_mean_of_their_best_options():
    class Branches(FixedQ):
        def forward(self, obs):
            return list(super().forward(obs).split([2, 3], 1))

    policy = DQNPolicy({"discount_factor": 0.5}, Branches(4, 0, 1, 2, 8))
    assert policy.eval_mode(Batch(obs=np.zeros((1, 1))))["action"].tolist() == [[0, 2]]
    loss, metrics = policy.loss(Batch(transitions(), action=torch.tensor([[0, 1], [1, 0]])))
    assert (metrics["q_value"].item(), loss.item()) == ((3 + 0.5) / 2, ((4 - 3) ** 2 + (1.5 - 0.5) ** 2) / 2)
