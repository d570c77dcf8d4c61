import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import rlpipe
from rlpipe.data import Batch
from rlpipe.framework.middleware import gae_estimator, multistep_trainer
from rlpipe.model import VAC
from rlpipe.policy import PPGOffPolicy, PPOPolicy
from rlpipe.policy.actor_critic import estimate_advantages, state_values
from tests.policy.helpers import Phasic, ValueIsObs, config, record_updates, rng, run, tensors
from tests.shop import Shop
from tests.toys import Counter

COLLECT = {"n_sample": 6, "discount_factor": 0.5, "gae_lambda": 1}


def estimated(env=Counter, algorithm="ppo", collect=COLLECT, **options):
    cfg = config(algorithm, collect=collect, **options)
    policy = PPOPolicy(cfg.policy, ValueIsObs()) if algorithm == "ppo" else PPGOffPolicy(cfg.policy, Phasic())
    return policy, run(cfg, policy, [env], gae_estimator(cfg, policy.collect_mode))[0].train_data


@pytest.mark.parametrize("algorithm", ["ppo", "ppg"])
@pytest.mark.parametrize(
    ("terminates", "ignore_done", "expected"),
    [(False, False, [2.125, 1.25, 0.5]), (True, False, [1.75, 0.5, -1]), (True, True, [2.125, 1.25, 0.5])],
)
def test_advantages_bootstrap_unless_the_episode_terminated(algorithm, terminates, ignore_done, expected):
    _, data = estimated(lambda: Counter(3, terminates), algorithm, learn={"ignore_done": ignore_done})
    assert data.advantage[:, 0].tolist() == expected * 2
    assert (data.value_target - data.advantage)[:, 0].tolist() == [0, 1, 2] * 2


def test_the_end_of_a_rollout_bootstraps():
    _, data = estimated(lambda: Counter(10, True), collect={**COLLECT, "n_sample": 2, "gae_lambda": 0.5})
    assert data.advantage[:, 0].tolist() == [1.75, 1]


@pytest.mark.parametrize("axis", [0, 1])
def test_merged_batches_have_the_advantages_of_each_alone(axis):
    (policy, first), (_, second) = estimated(lambda: Counter(4)), estimated(lambda: Counter(5, True))
    second.stream = second.stream + 1
    merged = estimate_advantages(policy, Batch.concatenate([first, second], axis))
    assert merged.advantage.tolist() == np.concatenate([first.advantage, second.advantage], axis).tolist()


def test_a_long_rollout_is_valued_row_for_row():
    obs = np.arange(2500, dtype=np.float32)[:, None]
    assert state_values(PPOPolicy({}, ValueIsObs()), Batch(obs=obs)).tolist() == list(range(2500))


def test_the_loss_adds_the_value_error_and_subtracts_the_entropy():
    policy = PPOPolicy({"learn": {"value_weight": 0.25, "entropy_weight": 0.1}}, ValueIsObs())
    batch = tensors(obs=[[1.0]], action=[0], log_prob=[math.log(0.25)], advantage=[1.0], value_target=[5.0], clip=0.2)
    assert policy.loss(batch)[0].item() == pytest.approx(-1.2 + 0.25 * 8 - 0.1 * math.log(2))


def test_each_epoch_sees_each_row_once_in_a_new_order_with_advantages_normalised_per_rollout():
    learn = {"batch_size": 64, "epoch_per_collect": 2}
    policy, data = estimated(lambda: Counter(100), collect={"n_sample": 65}, learn=learn, recompute_adv=False)
    calls = record_updates(policy, "loss")
    updates = policy.train_on(data, rng())
    assert [len(batch) for _, batch in calls] == [64, 1, 64, 1]
    assert all(value.isfinite().all() for each in [*updates, policy.weights()] for value in each.values())
    obs, advantage = (torch.cat([batch[name] for _, batch in calls]).view(2, 65) for name in ("obs", "advantage"))
    assert obs.sort().values.tolist() == [list(range(65))] * 2
    assert obs[0].tolist() != obs[1].tolist()
    expected = torch.tensor((data.advantage - data.advantage.mean()) / data.advantage.std())[:, 0]
    assert_close(advantage, expected[obs.long()])


@pytest.mark.parametrize(("recompute", "expected"), [(False, [2.125, 1.25, 0.5]), (True, [1.75, 1.5, 1])])
def test_recomputed_advantages_come_from_the_present_critic(recompute, expected):
    learn = {"epoch_per_collect": 2, "adv_norm": False, "value_norm": False}
    policy, data = estimated(learn=learn, recompute_adv=recompute)
    batches = []

    def update(loss, batch):
        del batch["clip"]
        batches.append(batch[batch.obs[:, 0].argsort()][::2])
        policy.model.slope.data.zero_()
        return {"approx_kl": torch.zeros(())}

    policy.update = update
    policy.train_on(data, rng())
    assert [batch.advantage.tolist() for batch in batches] == [[2.125, 1.25, 0.5], expected]
    assert batches[1].value_target.tolist() == (expected if recompute else [2.125, 2.25, 2.5])


@pytest.mark.parametrize(("value_norm", "scale"), [(True, 4), (False, 1)])
def test_the_critic_learns_in_units_of_the_deviation_and_reports_in_units_of_reward(value_norm, scale):
    policy, data = estimated(learn={"epoch_per_collect": 1, "value_norm": value_norm, "learning_rate": 1e-12})
    data.value_target[:, 0] = [4, 12] * 3
    calls = record_updates(policy, "loss")
    policy.train_on(data, rng())
    assert calls[0][1].value_target.unique().tolist() == [4 / scale, 12 / scale]
    for each in (policy, PPOPolicy({}, policy.model)):
        assert state_values(each, Batch(obs=np.array([[2.0]]))).tolist() == [2 * scale]


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 15), (100, 15), (1e-9, 3)])
def test_a_kl_above_the_limit_skips_the_remaining_epochs(target_kl, updates):
    learn = {"batch_size": 2, "epoch_per_collect": 5, "learning_rate": 0.1, "target_kl": target_kl}
    policy, data = estimated(learn=learn)
    assert len(policy.train_on(data, rng())) == updates


@pytest.mark.parametrize(
    ("lr", "clip", "step", "width"), [("linear", "constant", 0.025, 0.2), ("constant", "linear", 0.1, 0.05)]
)
def test_linear_schedules_follow_the_budget_that_is_left(lr, clip, step, width):
    learn = {"epoch_per_collect": 1, "learning_rate": 0.1, "lr_schedule": lr, "clip_schedule": clip}
    policy, data = estimated(learn=learn)
    calls = record_updates(policy, "loss")
    policy.train_on(data, rng(), remaining=0.25)
    assert policy.model.slope.item() == pytest.approx(1 + step, abs=1e-4)  # Adam's first step is the learning rate
    assert calls[0][1].clip.item() == pytest.approx(width)


def test_the_env_sees_legal_actions_and_the_log_probability_is_that_of_the_stored_one():
    seen = []

    class Bounded(Counter):
        action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, 5]))

        def step(self, action):
            seen.append(action)
            return super().step(action)

    torch.manual_seed(0)
    cfg = config("ppo", collect={"n_sample": 100})
    policy = PPOPolicy(cfg.policy, VAC(1, 2, action_space="continuous"))
    rows = run(cfg, policy, [Bounded])[0].trajectories.flatten()
    assert all(map(Bounded.action_space.contains, seen))
    assert abs(rows.action).max() > 1
    np.testing.assert_allclose(seen, rows.action.clip(-1, 1) * [1, 2.5] + [0, 2.5], atol=1e-6)
    normal = torch.distributions.Normal(policy.model(torch.tensor(rows.obs))[0].mean, 1)
    assert_close(torch.tensor(rows.log_prob), normal.log_prob(torch.tensor(rows.action)).sum(-1))


def test_observation_statistics_move_only_after_an_update_and_travel_with_the_weights():
    """The first rollout is the exception, since it gives the first statistics."""
    torch.manual_seed(0)
    model = {"obs_shape": 1, "action_shape": 2, "normalize_obs": True}
    cfg = config("ppo", model=model, collect={"n_sample": 11}, learn={"epoch_per_collect": 1, "learning_rate": 0.01})
    policy = PPOPolicy(cfg.policy)
    later = gae_estimator(cfg, policy.collect_mode), multistep_trainer(policy.learn_mode)
    contexts = run(cfg, policy, [lambda: Counter(100)], *later, iterations=3)
    assert [ctx.train_output["approx_kl"] for ctx in contexts[1:]] == pytest.approx([0, 0], abs=1e-7)
    assert policy.model.encoder[0].count.item() == 33

    inputs, reloaded = Batch(obs=np.arange(50.0)[:, None]), PPOPolicy(cfg.policy)
    reloaded.model.load_state_dict(policy.weights())
    for mode in ("eval_mode", "collect_mode"):
        acted = [getattr(each, mode)(inputs, torch.Generator().manual_seed(0)) for each in (reloaded, policy)]
        assert_close(*acted, rtol=0, atol=0)
    normalizer = policy.model.encoder[0]
    assert [normalizer.count.item(), normalizer.mean.item(), normalizer.var.item()] == pytest.approx([33, 16, 272 / 3])


def test_the_kl_limit_applies_to_the_mean_of_each_epoch():
    policy, data = estimated(learn={"batch_size": 3, "epoch_per_collect": 5, "target_kl": 0.5})
    kl = iter(torch.tensor([0.0, 0.9, 0.9, 0.0, 0.7, 0.4, 0, 0, 0, 0]))
    policy.update = lambda loss, batch: {"approx_kl": next(kl)}
    assert len(policy.train_on(data, rng())) == 6


def test_returns_without_spread_leave_the_weights_finite():
    policy, data = estimated()
    data.value_target[:] = 1
    policy.train_on(data, rng())
    assert policy.value_scale.item() == pytest.approx(0.01)
    assert policy.compute_backend.is_finite()


def test_values_are_recomputed_in_eval_mode_between_epochs_in_training_mode():
    policy, data = estimated(learn={"epoch_per_collect": 2})
    modes = []
    policy.model.register_forward_hook(lambda model, *_: modes.append(model.training))
    policy.train_on(data, rng())
    assert modes == [True, False, False, True]


def test_weights_are_a_copy_that_learning_leaves_alone():
    policy, data = estimated()
    weights = policy.weights()
    policy.train_on(data, rng())
    assert weights["slope"] == 1 != policy.model.slope


@pytest.mark.parametrize(("limit", "penalty"), [(None, 0), (0.5, 0), (0.1, 10 * (1 - math.log(2) - 0.1))])
def test_the_guard_penalises_only_the_kl_divergence_above_its_limit(limit, penalty):
    policy = PPOPolicy({"learn": {"kl_guard": limit}}, ValueIsObs())
    batch = tensors(obs=[[1.0]], action=[0], log_prob=[math.log(0.25)], advantage=[0.0], value_target=[1.0], clip=0.2)
    loss = policy.guarded_loss(batch)[0]
    assert loss.item() == pytest.approx(penalty)
    assert torch.autograd.grad(loss, policy.model.logits)[0][0].item() == pytest.approx(5 * bool(penalty))


class Naming(gymnasium.Env):
    """Shows one of three symbols. Naming it pays 1, and ends the episode."""

    observation_space = action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(3))
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.shown), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_solved_task_stays_solved_by_default(seed):
    """Once every reward is 1, the standardised advantages are the critic's noise. A high rate makes that bite soon."""
    model = {"obs_shape": 3, "action_shape": 3, "encoder_hidden_size_list": [32, 32]}
    cfg = config("ppo", model=model, learn={"learning_rate": 3e-3, "epoch_per_collect": 4})
    torch.manual_seed(seed)
    policy = PPOPolicy(cfg.policy)
    contexts = run(cfg, policy, [Naming] * 16, gae_estimator(cfg, policy), multistep_trainer(policy), iterations=12)
    assert min(ctx.trajectories.reward.mean() for ctx in contexts[6:]) > 0.95


def test_the_value_scale_stays_within_what_rewards_explain_when_the_critic_drifts():
    """This env's last observation lies beyond all others, so bootstrapping from it feeds on itself."""
    changes = {"policy.collect.n_sample": 64, "policy.eval.evaluator.eval_freq": 0, "env.kwargs.price": 10}
    result = rlpipe.train({"policy": {"type": "ppo"}}, env=Shop, overrides=changes, steps=2048)
    assert rlpipe.load_policy(result).policy.value_scale <= 2 * 10 / (1 - 0.99)
