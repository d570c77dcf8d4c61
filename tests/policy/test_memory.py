"""Recurrent policies other than PPO: what their memories read, and what their losses see of sequences."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

import rlpipe
from rlpipe import UsageError
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.framework.middleware import data_pusher
from rlpipe.model import VAC, Memory, PreviousStep, Recurrent
from rlpipe.policy import (
    DDPGPolicy,
    DQNPolicy,
    R2D2Policy,
    TargetNetwork,
    TD3Policy,
    recall,
    recall_next,
    replay_loss,
    to_tensors,
)
from rlpipe.policy.memory import transitions, with_states
from rlpipe.policy.registry import algorithm
from tests.cells import Sum
from tests.framework.router.helpers import LOOPBACK
from tests.kit import same_weights, settings
from tests.policy.helpers import config, rng, run
from tests.policy.test_recurrent import Recall
from tests.teams import Motley, Roster
from tests.toys import Counter

CPU = torch.device("cpu")
SHORT = {"policy.model.rnn": "gru", "policy.learn.sequence_length": 4}


class Summing(nn.Module):
    """Its one Q-value is `gain` times the sum of the episode's observations so far, plus 1."""

    def __init__(self):
        super().__init__()
        self.memory = Memory(nn.Identity(), 1, "tests.cells:Sum", 1)
        self.memory.embedding = nn.Linear(1, 1, bias=False)
        self.gain.data.fill_(1)

    @property
    def gain(self):
        return self.memory.embedding.weight

    def forward(self, features):
        return features[:, 1:].expand(-1, 2)


def replayed(policy, cfg, envs, iterations=1):
    buffer = ReplayBuffer(100).sample_sequences(cfg.policy.learn.sequence_length, cfg.policy.learn.burn_in)
    contexts = run(cfg, policy, envs, data_pusher(cfg, buffer), iterations=iterations)
    return buffer, Batch.concatenate([ctx.trajectories for ctx in contexts])


def for_loss(policy, batch):
    return with_states(transitions(to_tensors(batch, CPU)), policy.state_size, bool(policy.rnn_inputs))


def summing(kind=DQNPolicy, burn_in=2, **policy):
    """One episode of the counter env, which observes 0 to 7 and then 8."""
    learn = {"sequence_length": 2, "burn_in": burn_in}
    cfg = config(kind.names[0], learn=learn, collect={"n_sample": 8}, tape=False, **policy)
    policy = kind(cfg.policy, Summing())
    return policy, replayed(policy, cfg, [lambda: Counter(8)])[0]


def test_a_burn_in_refreshes_the_recorded_state_and_gets_no_gradient():
    policy, buffer = summing()
    policy.model.gain.data.fill_(10)
    sums = recall(policy.model, for_loss(policy, buffer.take(np.array([6]))))[:, 1]
    assert sums.tolist() == [4 + 10 * (3 + 4 + 5), 4 + 10 * (3 + 4 + 5 + 6)]  # the state recorded at 3 is 1 + 0 + 1 + 2
    assert torch.autograd.grad(sums[1], policy.model.gain)[0].item() == 5 + 6


def test_an_episodes_first_steps_start_from_the_initial_state_and_are_learned_from():
    policy, buffer = summing()
    batch = for_loss(policy, buffer.take(np.array([0])))
    sums = recall(policy.model, batch)[:, 1]
    assert (sums.tolist(), batch.sequence.mask.tolist()) == ([1, 2], [[True, True]])
    assert torch.autograd.grad(sums[1], policy.model.gain)[0].item() == 1


def test_the_target_network_reads_the_sequence_up_to_next_obs_itself():
    policy, buffer = summing(burn_in=0, discount_factor=0.5)
    policy.model.gain.data.fill_(2)
    policy.sync_targets()
    policy.model.gain.data.fill_(10)
    batch = for_loss(policy, buffer.take(np.array([7]), nstep=2, gamma=0.5))  # at 6 and 7, and 8 is the final one
    last = 16 + 2 * (6 + 7 + 8)
    assert policy.target(batch)[:, 0].tolist() == [1.5 + 0.25 * last, 1 + 0.5 * last]


def test_r2d2s_target_is_rescaled():
    policy, buffer = summing(R2D2Policy, burn_in=0, discount_factor=0.5)
    policy.model.gain.data.fill_(0.003)
    policy.sync_targets()
    target = policy.target(for_loss(policy, buffer.take(np.array([0]))))[0]  # h(1 + 0.5 * 3), since h(3) = 1.003
    assert target.item() == pytest.approx(3.5**0.5 - 1 + 0.0025, abs=1e-5)


def test_padding_moves_no_loss_and_no_priority():
    batch = Batch(reward=torch.zeros(6), weight=torch.tensor([1.0, 0.5]))
    batch.sequence = Batch(mask=torch.tensor([[1, 1, 0], [1, 0, 0]]).bool())
    errors = torch.tensor([1.0, -3, 99, 4, 99, 99])
    loss, metrics = replay_loss(batch, errors.square(), errors)
    assert loss.item() == (1 + 9 + 0.5 * 16) / 3
    assert_close(metrics["td_error"], torch.tensor([2.9, 4]))


class Noisy(Counter):
    observation_space = spaces.Box(-9, 9, (1,))

    def __init__(self, length=5, actions=None, unit=1):
        super().__init__(length)
        self.action_space, self.unit = actions or spaces.Discrete(3), unit

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.unit * float(np.float32(self.np_random.normal())), *rest

    def observe(self):
        return self.np_random.normal(size=1).astype(np.float32)


TORQUE = spaces.Box(-2, 2, (2,))
OFF_POLICY = {"dqn": None, "r2d2": None, "discrete_sac": None, "sac": TORQUE, "td3": TORQUE}


def built(algo, rnn="lstm", **learn):
    model = {"obs_shape": 1, "action_shape": 2 if OFF_POLICY[algo] else 3, "encoder_hidden_size_list": [8]}
    model |= {"rnn": rnn, "rnn_size": 4, "rnn_inputs": ["action", "reward"]}
    learn = {"sequence_length": 4, "burn_in": 2, **learn}
    cfg = config(algo, model=model, learn=learn, collect={"n_sample": 8}, random_collect_size=8, tape=False)
    torch.manual_seed(0)
    policy = algorithm(algo)(cfg.policy)
    policy.observe(Batch(obs=np.float32([[[-1], [1]]]), reward=np.float32([[3, 0]])))
    envs = [lambda: Noisy(7, OFF_POLICY[algo]), lambda: Noisy(3, OFF_POLICY[algo])]
    return policy, *replayed(policy, cfg, envs, iterations=2)


@pytest.mark.parametrize("rnn", ["lstm", "tests.cells:FastWeights"])
@pytest.mark.parametrize("algo", OFF_POLICY)
def test_learning_sees_what_acting_saw_from_the_random_warm_up_on(algo, rnn):
    policy, buffer, steps = built(algo, rnn)
    assert np.array_equal(steps.state[1, :, 1], steps.reward[0])
    assert np.array_equal(steps.state[1, :, 2], steps.action[0].reshape(2, -1)[:, 0])  # the random one
    acted = to_tensors(steps.flatten(), CPU)
    acted.following = policy.state_after(acted.next_state, acted.action, acted.reward)
    batch = for_loss(policy, buffer.take(np.arange(16)))
    rows = (batch.obs == acted.obs.T).int().argmax(1)
    for network in [policy.model] if "dqn" in algo or algo == "r2d2" else [policy.model.actor, policy.model.critic]:
        mask = batch.sequence.mask.flatten()
        assert_close(recall(network, batch)[mask], recall(network, acted)[rows][mask])
        ahead = recall(network, Batch(obs=acted.next_obs, state=acted.following))
        assert_close(recall_next(TargetNetwork(network), batch)[mask], ahead[rows][mask])


@pytest.mark.parametrize("algo", OFF_POLICY)
def test_what_the_padding_holds_changes_no_update(algo):
    policy, buffer, _ = built(algo, **({"actor_update_freq": 1} if algo == "td3" else {}))
    twin, batch = copy.deepcopy(policy), buffer.take(np.array([1, 2, 14]))
    other, padding = batch.map(np.copy), ~batch.sequence.mask
    assert padding.any()
    other.reward[padding], other.action[padding] = 1000, 1
    other.sequence.next_step[padding] = 0
    ours, theirs = policy.train_on(batch, rng()), twin.train_on(other, rng())
    assert same_weights(policy.weights(), twin.weights()) and ours == theirs


def test_the_previous_step_of_a_dataset_comes_from_its_columns():
    policy, buffer, _ = built("dqn")
    recorded, bare = buffer.take(np.array([2])), buffer.take(np.array([2]))
    del bare.sequence.window["state"], bare.sequence.before["state"]
    assert_close(*(recall(policy.model, for_loss(policy, each)) for each in (recorded, bare)))


def test_the_unit_of_a_reward_that_the_memory_reads_does_not_matter():
    overrides = {**SHORT, "policy.model.rnn_inputs": ["reward"], "env.env_id": None}
    runs = [
        rlpipe.train(settings("dqn", overrides), env=Noisy, steps=64, overrides={"env.kwargs.unit": x})
        for x in (1, 2**12)
    ]
    small, large = (rlpipe.load_policy(each, checkpoint="last").policy.weights() for each in runs)
    assert large.pop("memory.previous.largest_reward") == 2**12 * small.pop("memory.previous.largest_reward") > 0
    assert same_weights(small, large)


def test_a_loaded_policy_needs_the_reward_that_its_memory_reads():
    overrides = {**SHORT, "policy.model.rnn_inputs": ["action", "reward"], "env.env_id": None, "env.frame_stack": 2}
    policy = rlpipe.load_policy(rlpipe.train(settings("dqn", overrides), env=Noisy, steps=64), checkpoint="last")
    policy.act([0.5])
    assert policy.inspect([0.5], reward=1)["value"] != policy.inspect([0.5], reward=-1)["value"]
    with pytest.raises(UsageError, match=r"reads rewards; pass act\(\) the last step's"):
        policy.act([0.5])


class OrnsteinUhlenbeck(DDPGPolicy):
    """A user's algorithm with a state of its own, which learns from single steps."""

    def build(self):
        super().build()
        self.state_size = 1

    def greedy(self, inputs):
        return super().greedy(inputs) | {"next_state": inputs.get("state", torch.zeros(())) + 1}

    def explore(self, inputs, generator):
        return self.greedy(inputs) | {"age": inputs.state[:, 0]}


def test_what_a_users_explore_records_is_there_during_the_random_warm_up():
    seen = []
    overrides = {"policy.type": OrnsteinUhlenbeck, "env.env_id": "Pendulum-v1", "policy.random_collect_size": 16}
    overrides["policy.eval.evaluator.eval_freq"] = 0
    result = rlpipe.train(settings("ddpg", overrides), steps=24, middleware=[lambda ctx: seen.append(ctx.trajectories)])
    assert Batch.concatenate(seen).age[:, 0].tolist() == list(range(12))
    assert abs(seen[0].action).max() > 0.5 and result.summary["train_iter"] == 2


class Forgetful(DQNPolicy):
    def greedy(self, inputs):
        return {"action": super().greedy(inputs)["action"]}


class WithoutMemory(DQNPolicy):
    def Model(self, **options):
        return nn.Linear(1, 2)


class MistakenActions(DQNPolicy):
    def Model(self, **options):
        model = Summing()
        model.memory = Memory(nn.Identity(), 1, Sum, 1, PreviousStep(["reward"], [], 0))
        return model


class RecordsLogProb(DQNPolicy):
    def explore(self, inputs, generator):
        return super().explore(inputs, generator) | {"log_prob": inputs.obs[:, 0]}


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("c51", {"policy.model.rnn": "gru"}, "has no recurrent form.* dqn, .*r2d2"),
        ("ddpg", {"policy.model.rnn": "gru", "env.env_id": "Pendulum-v1"}, "ddpg has no recurrent form"),
        (
            "dqn",
            {**SHORT, "policy.her": True, "env.env_id": "tests.goals:FourBits"},
            "her .* not work with policy.model.rnn",
        ),
        (
            "dqn",
            {**SHORT, "policy.learn.burn_in": 30, "policy.other.replay_buffer.replay_buffer_size": 20},
            "takes 34 steps",
        ),
        ("dqn", {"policy.model.rnn": "rnn"}, "should be gru, lstm, or your own"),
        ("dqn", {"policy.model.rnn_size": 4}, "rnn_size is for a recurrent model"),
        ("dqn", {"policy.model.rnn": "tests.cells:Stateless"}, "with a method initial_state"),
        ("dqn", {"policy.model.rnn": "tests.cells:Counting"}, "should be a Batch of float32 tensors"),
        ("dqn", {"policy.model.rnn": "tests.cells:Renaming"}, "should have the shapes .*total.* not .*other"),
        ("dqn", {**SHORT, "policy.type": Forgetful}, r"should return a next_state of shape \[2, 67\]"),
        ("dqn", {**SHORT, "policy.type": WithoutMemory}, "keeps no state with the model Linear"),
        ("dqn", {"policy.type": MistakenActions}, r"PreviousStep should have the choices \[2\]"),
        ("dqn", {"policy.type": RecordsLogProb, "policy.random_collect_size": 8}, "log_prob of its own action"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(algo, overrides, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings(algo, overrides), steps=16)


def test_r2d2_without_a_memory_loads_as_it_was_trained():
    result = rlpipe.train(settings("r2d2"), overrides={"policy.model.rnn": None}, steps=8)
    assert rlpipe.load_policy(result).policy.state_size == 0


def test_td3_trains_the_actor_through_a_subclasss_own_greedy():
    class Still(TD3Policy):
        def greedy(self, inputs):
            return {"action": 0 * super().greedy(inputs)["action"]}

    policy = Still({"model": {"obs_shape": 1, "action_shape": 1}})
    loss = policy.actor_loss(Batch(obs=torch.ones(2, 1)))[0]
    assert not any(each.any() for each in torch.autograd.grad(loss, list(policy.model.actor.parameters())))


def test_a_models_own_state_size_attribute_does_not_make_it_recurrent():
    model = nn.Linear(1, 2)
    model.state_size = 1  # as many tutorials call the size of an observation
    assert DQNPolicy({}, model).state_size == 0


def test_an_own_cell_starts_from_its_initial_state_and_learns_it():
    layer = Recurrent("tests.cells:FastWeights", 2)
    output, state = layer(torch.ones(1, 2), torch.zeros(1, layer.state_size))
    assert state.shape == (1, 1 + 3 * 2 + 3)
    assert torch.autograd.grad(output.sum(), layer.cell.own.first_query)[0].all()


def test_an_actor_critic_reads_a_hybrid_action():
    model = VAC(1, [3, 2], action_space="hybrid", rnn="gru", rnn_inputs=["action"])
    state = torch.zeros(1, model.state_size)
    state[0, :5] = torch.tensor([1, 9, 2, 0.5, -4])
    assert model.previous(state).tolist() == [[0, 0, 1, 0.5, -1]]


@pytest.mark.parametrize("algo", ["impala", "mappo", "ippo"])
def test_an_on_policy_update_starts_from_the_policy_that_acted(algo):
    model = {"rnn": "gru", "rnn_size": 4, "rnn_inputs": ["action"], "encoder_hidden_size_list": [8]}
    learn = {"batch_size": 96, "sequence_length": 4, "learning_rate": 1e-12}
    cfg = {"policy": {"type": algo, "model": {**model, "normalize_obs": False}, "learn": learn, "tape": False}}
    overrides = {"env.collector_env_num": 2, "policy.collect.n_sample": 16, "policy.eval.evaluator.eval_freq": 0}
    differences = []

    def compare_in_each_loss(ctx):
        policy = rlpipe.framework.current_task().setup.policies[0]
        loss = policy.loss

        def comparing(*arguments):
            *network, batch = arguments
            if network:
                found = policy.distribution(*network, batch).log_prob(batch.action) - batch.log_prob
                stepwise = policy.value(*network, batch.select("obs", "state"))
                differences.extend([found, policy.value(*network, batch) - stepwise])
            else:
                differences.append(
                    policy.model(batch.obs, batch.state, batch.linked)[1] - policy.model(batch.obs, batch.state)[1]
                )
            assert batch.linked.any()
            return loss(*arguments)

        policy.loss = comparing

    rlpipe.train(
        cfg, env=Noisy if algo == "impala" else Motley, steps=16, overrides=overrides, middleware=[compare_in_each_loss]
    )
    assert differences and max(each.abs().max() for each in differences) < 1e-5


def test_an_agent_that_is_absent_forgets_in_a_loaded_policy_too():
    overrides = {"policy.model.rnn": "gru", "policy.collect.n_sample": 16, "policy.eval.evaluator.eval_freq": 0}
    policy = rlpipe.load_policy(rlpipe.train({"policy": {"type": "ippo"}}, env=Roster, steps=16, overrides=overrides))
    policy.act({"agent_1": [1.0]}, state=(state := policy.new_state()))
    assert state.reshape(2, -1).any(1).tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "rnn", "collectors", "least", "most"),
    [("dqn", "gru", 1, 1, 1), ("r2d2", "tests.cells:FastWeights", 0, 1, 1), ("dqn", None, 0, 0.3, 0.7)],
)
def test_only_with_a_memory_is_a_cue_recalled(algo, rnn, collectors, least, most):
    learn = {"batch_size": 16, "sequence_length": 6, "burn_in": 2, "learning_rate": 0.01, "target_update_freq": 20}
    policy = {"type": algo, "learn": learn, "model": {"rnn": rnn, "encoder_hidden_size_list": [16]}}
    overrides = {"policy.eval.evaluator.eval_freq": 0, **({"policy.model.rnn_size": 8} if rnn else {})}
    job = {"collectors": collectors, "address": LOOPBACK} if collectors else {}
    result = rlpipe.train({"policy": policy}, env=Recall, steps=4000, overrides=overrides, **job)
    assert least <= rlpipe.evaluate(result, episodes=60, checkpoint="last").mean_return <= most
