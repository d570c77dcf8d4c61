"""A user's algorithm and encoder, named as module:Class, through every command."""

import inspect
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import rlpipe
from rlpipe import UsageError
from rlpipe.compute.capture.readings import Readings
from rlpipe.config import compile_config
from rlpipe.data import Batch
from rlpipe.framework import Task
from rlpipe.model import VAC, Categorical
from rlpipe.policy import DQNPolicy, EpsilonGreedy, Policy, PPOPolicy, UpdateStep
from rlpipe.policy.base import ALGORITHMS
from rlpipe.policy.registry import algorithm
from rlpipe.recipes import pipeline
from rlpipe.run import Run
from tests.framework.resuming import outcome
from tests.framework.router.helpers import Command, Torchrun
from tests.kit import build, mean_return, same_weights, settings
from tests.own import Features
from tests.test_examples import EXAMPLES

A2C = "train", "--algo", "a2c:A2C", "--env", "CartPole-v1"


@pytest.fixture
def beside_a2c():
    shutil.copy(EXAMPLES / "a2c.py", ".")


@pytest.mark.slow
def test_a2c_learns_and_then_resumes_evaluates_and_exports_from_another_folder(stack, beside_a2c):
    assert len(Path("a2c.py").read_text().splitlines()) < 80
    assert Command(stack, *A2C, "--out", "whole").status() == 0
    assert Run(Path("whole")).summary["best_eval_return"] >= 475
    assert Command(stack, *A2C, "--out", "half", "--steps", 6400, "--set", "env.stop_value=475").status() == 0

    Path("elsewhere").mkdir()
    away = {"within": ["env", "-C", "elsewhere"]}
    assert Command(stack, "resume", "../half", "--steps", 1_000_000, **away).status() == 0
    assert outcome("half")["weights"]["last.safetensors"] == outcome("whole")["weights"]["last.safetensors"]
    scored = Command(stack, "eval", "../half", "--json", **away)
    assert scored.status() == 0 and json.loads(scored.log.splitlines()[-1])["mean_return"] > 400
    assert Command(stack, "export", "../half", "../a2c.onnx", **away).status() == 0
    obs = np.random.default_rng(0).normal(0, 0.1, (50, 4)).astype(np.float32)
    exported = onnxruntime.InferenceSession("a2c.onnx").run(None, {"obs": obs})[0]
    assert exported.tolist() == list(map(rlpipe.load_policy("half").act, obs)) and 0 < exported.mean() < 1


@pytest.mark.slow
@pytest.mark.parametrize("job", ["collectors", "ranks"])
def test_a2c_learns_with_collectors_and_on_two_ranks(stack, beside_a2c, job):
    train = *A2C, "--out", "run", "--set", "env.stop_value=150", "--set", "policy.eval.evaluator.eval_freq=100"
    train = *train, "--steps", 300_000
    if job == "ranks":
        assert Torchrun(stack, "--nproc-per-node", 2, "-m", "rlpipe", *train).status() == 0
    else:
        assert Command(stack, *train, "--collectors", 2).status() == 0
    assert Run(Path("run")).summary["status"] == "solved"
    assert mean_return("run") > 80


class Reinforce(Policy):
    """On-policy with no values, and with the default settings."""

    on_policy = True

    class Model(nn.Linear):
        def __init__(self, obs_shape, action_shape, **options):
            super().__init__(obs_shape[0], action_shape)

    def build(self):
        self.update = UpdateStep(self.model, self.settings.learn)

    def greedy(self, inputs):
        return {"action": self.model(inputs.obs).argmax(1)}

    def explore(self, inputs, generator):
        return {"action": Categorical(self.model(inputs.obs)).sample(generator)}

    def learn(self, data, rng):
        yield self.update(self.loss, data.flatten())

    def loss(self, batch):
        return -(Categorical(self.model(batch.obs)).log_prob(batch.action) * (batch.action - 0.5)).mean(), {}


def test_a_class_may_stand_in_a_config_and_needs_neither_values_nor_a_schema():
    config = {"env": {"env_id": "CartPole-v1"}, "policy": {"type": Reinforce, "learn": {"learning_rate": 0.5}}}
    policy = rlpipe.load_policy(rlpipe.train(config, steps=160), checkpoint="last")
    assert type(policy.policy) is Reinforce
    assert policy.policy.model.bias.diff() > 2  # its loss rewards action 1


class OverridesGreedy(DQNPolicy):
    def greedy(self, inputs):
        return {"action": 1 - super().greedy(inputs)["action"]}


class SetsActing(DQNPolicy):
    acting = EpsilonGreedy(lambda policy, obs: -policy.model(obs))


class SetsActingInBuild(DQNPolicy):
    def build(self):
        super().build()
        self.acting = SetsActing.acting


class OnlyBuilds(DQNPolicy):
    def build(self):
        super().build()
        self.count = 0


@pytest.mark.parametrize(
    ("kind", "loaded"),
    [*((each, each) for each in (OverridesGreedy, SetsActing, SetsActingInBuild)), (OnlyBuilds, DQNPolicy)],
)
def test_a_subclass_is_loaded_as_itself_if_it_acts_differently(kind, loaded, caplog):
    cfg, _ = build()
    with Task().start() as task:
        task.use(task.serial(*pipeline(cfg, kind(cfg.policy)))).run(1)
    assert type(rlpipe.load_policy(task.run_path).policy) is loaded
    assert "Snapshots leave out" not in caplog.text


def test_a_copy_of_a_bundled_file_makes_the_same_checks_and_the_same_weights(monkeypatch):
    shutil.copy(inspect.getfile(PPOPolicy), "my_ppo.py")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(ALGORITHMS, "ppo", PPOPolicy)  # the copy takes this name, until the test ends
    hold, readings = Readings.hold, []
    monkeypatch.setattr(Readings, "hold", lambda self: readings.append(len(self.values)) or hold(self))

    def trained(name):
        readings.clear()
        cfg = compile_config(settings("ppo", {"policy.type": name, "policy.learn.epoch_per_collect": 4}))
        torch.manual_seed(0)
        policy = algorithm(name)(cfg.policy)
        with Task().start() as task:
            task.use(task.serial(*pipeline(cfg, policy))).run(3)
        return policy, sum(readings)

    (ours, our_readings), (copy, copy_readings) = trained("ppo"), trained("my_ppo:PPOPolicy")
    assert type(copy) is not PPOPolicy and same_weights(ours.weights(), copy.weights())
    assert ours.compute_backend.replays["updating"] == copy.compute_backend.replays["updating"] == 12
    assert our_readings == copy_readings


def test_priorities_that_never_reach_the_buffer_are_refused():
    class Forgetful(DQNPolicy):
        def learn(self, data, rng):
            yield {"loss": next(super().learn(data, rng))["loss"]}

    with pytest.raises(UsageError, match="Forgetful's learn yields no td_error"):
        rlpipe.train(settings(Forgetful, {"policy.priority": True}), steps=24)


def test_a_node_that_only_collects_knows_how_much_of_the_budget_is_left():
    cfg, policy = build("ppo", {"max_env_step": 32})
    with Task().start() as task:
        task.add_role("collector")
        task.use(task.serial(*pipeline(cfg, policy))).run(3)
    assert policy.remaining == 0.25


class Lacking(Policy): ...


class Idle(Reinforce):
    explore = Policy.explore


class Uninstantiated(DQNPolicy):
    acting = EpsilonGreedy


class OffWithoutReplay(Reinforce):
    on_policy = False


class Returning(Reinforce):
    def learn(self, data, rng):
        return self.update(self.loss, data.flatten())


class Column(Reinforce):
    def explore(self, inputs, generator):
        return {"action": super().explore(inputs, generator)["action"][:, None]}


class Misshapen(Reinforce):
    def greedy(self, inputs):
        return {"action": self.model(inputs.obs)}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:A2C", "nowhere cannot be imported.*run this from the folder that holds it"),
        ("tests/own.py:Ensemble", "write module:Name"),
        ("tests.own:A2C", "own.py defines no A2C"),
        ("tests.own:Features", "not a subclass of rlpipe.policy.Policy"),
        ("__main__:A2C", "defined in a script"),
        (Lacking, "lacks build, learn"),
        (Idle, "Idle lacks explore; define it, or set acting"),
        (Uninstantiated, r"Uninstantiated.acting is <class .*; make it an instance"),
        (OffWithoutReplay, "derive its Settings from rlpipe.policy.OffPolicySettings"),
        (Returning, "must yield"),
        (Column, r"Column.explore does not suit CartPole-v1: the action should be int64 of shape \[8\]"),
        (Misshapen, r"the action should be int64 of shape \[2\], but is torch.float32 of shape \[2, 2\]"),
    ],
)
def test_a_mistake_in_an_algorithm_is_explained(name, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train({"env": {"env_id": "CartPole-v1"}, "policy": {"type": name}}, steps=8)


def test_acting_with_a_network_outside_the_model_is_refused():
    class Outside(Reinforce):
        def build(self):
            self.head = nn.Linear(2, 2)
            self.update = UpdateStep(nn.ModuleList([self.model, self.head]), self.settings.learn)

        def greedy(self, inputs):
            return {"action": self.head(self.model(inputs.obs)).argmax(1)}

    with pytest.raises(UsageError, match="Outside acts with trained parameters that are not part of its model"):
        rlpipe.train({"env": {"env_id": "CartPole-v1"}, "policy": {"type": Outside}}, steps=8)


@pytest.mark.parametrize(("algo", "copies"), [("dqn", 1), ("ppo", 1), ("ppg", 2), ("sac", 2), ("td3", 2)])
def test_an_encoder_goes_under_the_bundled_heads_and_is_trained_and_loaded(algo, copies):
    own = {"policy.model.encoder": "tests.own:Features", "policy.model.encoder_kwargs.width": 5}
    own |= {"env.env_id": "Pendulum-v1", "policy.random_collect_size": 0} if algo in ("sac", "td3") else {}
    cfg, fresh = build(algo, {"env.env_id": "CartPole-v1", **own})
    trained = rlpipe.load_policy(rlpipe.train(cfg, steps=32), checkpoint="last").policy
    before, after = ([x for x in each.model.modules() if isinstance(x, Features)] for each in (fresh, trained))
    assert [each[1].out_features for each in after] == [5] * copies
    assert not any(same_weights(a.state_dict(), b.state_dict()) for a, b in zip(before, after, strict=True))


def test_a_pretrained_encoder_keeps_its_weights_and_needs_its_model_to_load():
    cfg, encoder = compile_config(settings("ppo", {"policy.model.normalize_obs": False})), Features((1,))
    weights = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    model = VAC(**{**cfg.policy.model, "share_encoder": False}, encoder=encoder)
    assert model.encoder[0] is encoder is not model.critic_encoder[0]
    assert same_weights(model.critic_encoder[0].state_dict(), weights)
    with pytest.raises(UsageError, match=r"load_policy\(run, model=VAC"):
        rlpipe.load_policy(rlpipe.train(cfg, steps=8, model=model))


def test_an_encoder_of_a_dict_states_its_size():
    class Joined(nn.Module):
        def __init__(self, obs_shape, size=None):
            super().__init__()
            if size:
                self.output_size = size

        def forward(self, obs):
            return torch.cat([obs.a, obs.b], 1)

    obs = Batch(a=torch.zeros(4, 2), b=torch.zeros(4, 3))
    assert VAC([[2], [3]], 2, encoder=Joined, encoder_kwargs={"size": 5})(obs)[1].shape == (4,)
    with pytest.raises(UsageError, match="needs an attribute output_size"):
        VAC([[2], [3]], 2, encoder=Joined)


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        ({}, [6, 4, 4]),
        ({"env.channel_axis": "first"}, [4, 4, 6]),
    ],
)
def test_a_board_is_read_the_same_way_in_training_and_after_loading(overrides, shape):
    run = rlpipe.train(settings("ppo", {"env.env_id": "tests.toys:Board-v0", **overrides}), steps=8)
    policy = rlpipe.load_policy(run)
    assert policy.policy.model.settings.obs_shape == list(policy.env.observations.shape) == shape
    board = gymnasium.make("Board-v0").reset(seed=0)[0]
    planes = torch.tensor(board if shape == [4, 4, 6] else board.transpose(2, 0, 1))
    assert policy.act(board) == policy.policy.model(planes[None])[0].mode().item()
