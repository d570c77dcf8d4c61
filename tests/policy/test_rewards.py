import numpy as np
import pytest
import torch

from rlpipe.compute.tensors import to_tensors
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.framework.middleware import OffPolicyLearner, data_pusher, gae_estimator, multistep_trainer
from rlpipe.policy import DQNPolicy, OffPolicySettings, PPOPolicy
from rlpipe.policy.rewards import RewardScale
from tests.policy.helpers import FixedQ, ValueIsObs, config, run
from tests.toys import Counter

DEVIATION = np.std([1, 1.5, 1.75])  # of the discounted sums in an episode of 3 steps, at gamma 0.5


@pytest.mark.parametrize("push", [1, 2, 6])
def test_replayed_rewards_are_scaled_when_learned_from_whatever_the_size_of_a_push(push):
    learn = {"batch_size": 6, "learning_rate": 1e-9}
    cfg = config("dqn", reward_norm=True, discount_factor=0.5, collect={"n_sample": push}, learn=learn)
    policy, buffer = DQNPolicy(cfg.policy, FixedQ(0, 0)), ReplayBuffer(10)
    later = data_pusher(cfg, buffer), OffPolicyLearner(cfg, policy, buffer)
    batch = run(cfg, policy, [Counter], *later, iterations=6 // push)[-1].train_data
    assert batch.reward.tolist() == [1] * 6
    assert policy.target(to_tensors(batch, policy.device)).ravel().tolist() == pytest.approx([1 / DEVIATION] * 6)


def test_the_first_rollout_is_scaled_already_and_counted_once():
    cfg = config("ppo", reward_norm=True, collect={"n_sample": 3, "discount_factor": 0.5, "gae_lambda": 0})
    policy = PPOPolicy(cfg.policy, ValueIsObs())
    ctx = run(cfg, policy, [Counter], gae_estimator(cfg, policy), multistep_trainer(policy))[0]
    assert ctx.trajectories.value_target.ravel() == pytest.approx(1 / DEVIATION + np.array([0.5, 1, 1.5]))
    assert policy.state_dict()["reward_scale"]["powers"][0] == 3


def test_a_rare_reward_is_bounded_by_the_unit_and_not_clipped():
    reward, ended = np.zeros((10_000, 1)), np.ones((10_000, 1), bool)
    reward[:2, 0] = -500, 100  # whose deviation over all steps is about 5
    scale = RewardScale(OffPolicySettings(), torch.device("cpu"))
    scale.observe(Batch(reward=reward, terminated=ended, truncated=~ended, stream=np.zeros((10_000, 1), int)))
    assert scale(torch.tensor([-500.0, 100])).tolist() == [-10, 2]


def test_saved_state_keeps_the_sums_of_the_episodes_under_way():
    never = np.zeros((1, 1), bool)
    step = Batch(reward=np.ones((1, 1)), terminated=never, truncated=never, stream=np.zeros((1, 1), int))
    saved, resumed = (
        RewardScale(OffPolicySettings(reward_norm=True, discount_factor=0.5), torch.device("cpu")) for _ in range(2)
    )
    saved.observe(step)
    resumed.load_state_dict(saved.state_dict())
    resumed.observe(step)
    assert resumed(torch.ones(())).item() == pytest.approx(1 / np.std([1, 1.5]))


@pytest.mark.parametrize("has_valid", [False, True])
@pytest.mark.parametrize("push", [1, 3, 30])
def test_the_sums_are_those_of_a_loop_over_each_stream(push, has_valid):
    rng = np.random.default_rng(0)
    terminated, truncated, skipped = rng.random((3, 30, 4)) < 0.1
    stream = np.arange(4) + 4 * (np.arange(30)[:, None] >= 14)  # all streams are cut once
    steps = Batch(reward=rng.normal(size=(30, 4)), terminated=terminated, truncated=truncated, stream=stream)
    valid = ~skipped if has_valid else np.ones((30, 4), bool)
    if has_valid:
        steps.valid = valid
    returns = steps.reward.copy()
    for t in range(1, 30):
        returns[t] += 0.5 * returns[t - 1] * ~(terminated[t - 1] | truncated[t - 1]) * (t != 14)

    scale = RewardScale(OffPolicySettings(discount_factor=0.5), torch.device("cpu"))
    for start in range(0, 30, push):
        scale.observe(steps[start : start + push])
    state, counted = scale.state_dict(), returns[valid]
    assert state["powers"] == pytest.approx([len(counted), counted.sum(), (counted**2).sum()])
    assert state["peak"] == abs(steps.reward[valid]).max()
