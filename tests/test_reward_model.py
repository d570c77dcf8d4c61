"""Random network distillation, alone and in the standard pipelines."""

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import UsageError
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.framework import middleware as mw
from rlpipe.functional import distillation_error
from rlpipe.reward_model import RndRewardModel
from tests.kit import build, counters, run, settings


def test_the_error_is_a_mean_over_features_that_trains_only_the_predictor():
    prediction, target = torch.tensor([[1.0, 3.0]], requires_grad=True), torch.zeros(1, 2, requires_grad=True)
    (error := distillation_error(prediction, target)).backward()
    assert (error.tolist(), prediction.grad.tolist(), target.grad) == ([5], [[1, 3]], None)


def test_the_bonus_is_about_its_weight_where_the_agent_has_been_and_larger_elsewhere():
    torch.manual_seed(0)
    model, rng = RndRewardModel({"obs_shape": 2, "weight": 0.5}), np.random.default_rng(0)
    fixed = model.networks["target"][1].weight.clone()
    for _ in range(100):
        list(model.learn(Batch(next_obs=torch.randn(256, 2)), rng))
    familiar, new = (model.bonus(Batch(next_obs=centre + torch.randn(999, 2))).mean() for centre in (0, 5))
    assert 0.3 < familiar < 0.7 and new > 5 * familiar
    assert torch.equal(model.networks["target"][1].weight, fixed)


class Counting:
    """A user's own reward model: its bonus is the number of rows that it has seen."""

    device, seen = torch.device("cpu"), 0

    def learn(self, rows, rng):
        self.seen += len(rows)
        yield {"seen": torch.tensor(self.seen)}

    def bonus(self, batch):
        return torch.full_like(batch.reward, self.seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_replay_keeps_the_envs_rewards_and_each_batch_gets_the_present_bonus():
    (cfg, policy), model, buffer = build("dqn"), Counting(), ReplayBuffer(99)
    collector = mw.StepCollector(cfg, policy.collect_mode, counters(3, 3))
    learner = mw.OffPolicyLearner(cfg, policy, buffer, reward_model=model)
    stages = mw.eps_greedy_handler(cfg), collector, mw.trainer(cfg, model), mw.data_pusher(cfg, buffer), learner
    contexts = run(*stages, steps=2)
    assert [(set(ctx.train_data.reward), ctx.train_iter) for ctx in contexts] == [({9}, 1), ({17}, 2)]
    assert set(buffer.sample(16).reward) == {1}


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_setting_changes_what_is_learned_and_not_the_reported_returns(algo):
    plain, curious = (rlpipe.train(settings(algo, {"policy.rnd_exploration.weight": x}), steps=48) for x in (0, 9))
    rows = [next(row for row in each.metrics if "loss" in row) for each in (plain, curious)]
    assert [(row["episode_return"], "rnd_loss" in row) for row in rows] == [(3, False), (3, True)]
    assert rows[0]["loss"] != rows[1]["loss"]


def test_what_it_cannot_do_is_refused():
    with pytest.raises(UsageError, match="can only be add"):
        RndRewardModel({"obs_shape": 2, "intrinsic_reward_type": "assign"})
    with pytest.raises(UsageError, match="for one agent that explores"):
        rlpipe.train({"policy": {"type": "ippo", "rnd_exploration": {"weight": 1}}}, env="pettingzoo:tests.teams")


def test_reward_normalisation_counts_the_bonus():
    (cfg, policy), model, buffer = build("dqn", {"policy.reward_norm": True}), Counting(), ReplayBuffer(99)
    collector = mw.StepCollector(cfg, policy.collect_mode, counters(3, 3))
    stages = mw.eps_greedy_handler(cfg), collector, lambda ctx: ctx.trajectories.reward.fill(0), mw.trainer(cfg, model)
    run(*stages, mw.data_pusher(cfg, buffer), mw.OffPolicyLearner(cfg, policy, buffer, reward_model=model))
    assert policy.reward_scale(torch.tensor(8.0)).item() == pytest.approx(1 / np.std([1, 1.99, 2.9701, 1]))


def test_a_model_that_nothing_trains_or_that_has_another_shape_is_refused():
    model, rows = RndRewardModel({"obs_shape": 2}), Batch(next_obs=torch.zeros(4, 3))
    with pytest.raises(UsageError, match=r"add reward_trainer\(cfg, reward_model\)"):
        model.bonus(rows)
    with pytest.raises(UsageError, match=r"set it to the env's, \[3\]"):
        list(model.learn(rows, np.random.default_rng(0)))
