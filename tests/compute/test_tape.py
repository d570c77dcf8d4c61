import copy

import numpy as np
import pytest
import torch

from rlpipe.data import Batch
from tests.compute.helpers import CASES, Taped, learn, make
from tests.kit import same_weights


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES)
def test_taped_updates_equal_plain_ones_bit_for_bit(case):
    taped, plain = make(case), make(case, tape=False)
    for step in range(5):
        for policy in (taped, plain):
            policy.settings.learn.value_weight = 0.5 if step < 3 else 2  # a setting may change during a run
        results = [learn(case, policy, np.random.default_rng(step), 1 - step / 5) for policy in (taped, plain)]
        assert results[0] == results[1]
    assert same_weights(taped.weights(), plain.weights())
    assert taped.compute_backend.replays["updating"] == sum(step.steps for step in taped.compute_backend.steps) >= 5
    assert plain.compute_backend.replays["updating"] == 0


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES)
def test_taped_acting_equals_plain_acting_as_the_weights_move(case):
    taped, plain = make(case), make(case, tape=False)
    generators = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for step in range(4):
        inputs = Batch(
            obs=np.random.default_rng(step).normal(size=(50, 3)),
            eps=np.asarray(step / 4),
            **plain.eval_mode.first_memory(50),
        )
        for mode in ("collect_mode", "eval_mode"):
            ours, theirs = (getattr(p, mode)(inputs, g) for p, g in zip((taped, plain), generators, strict=True))
            assert ours.keys() == theirs.keys()
            for name in ours:
                np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)
        for policy in (taped, plain):
            learn(case, policy, np.random.default_rng(step))
    assert (taped.compute_backend.replays["acting"], plain.compute_backend.replays["acting"]) == (8, 0)


def test_taped_acting_follows_a_change_of_the_exploration_noise():
    policy, inputs = make("td3-continuous"), Batch(obs=np.zeros((4, 3)))
    greedy = policy.eval_mode(inputs)["action"]
    assert not np.array_equal(policy.collect_mode(inputs)["action"], greedy)
    policy.settings.collect.noise_sigma = 0.0
    assert np.array_equal(policy.collect_mode(inputs)["action"], greedy)
    assert policy.compute_backend.replays["acting"] == 3


def test_results_outlive_the_next_replay():
    taped = Taped()
    results = [taped.on_tensors(lambda b: {"y": b.x * 2}, Batch(x=torch.full((1,), x))) for x in (1.0, 2.0, 3.0)]
    assert ([result["y"].item() for result in results], taped.replays) == ([2, 4, 6], 3)


def test_a_copy_of_a_policy_learns_by_itself():
    policy = make("sac-continuous")
    learn("sac-continuous", policy, np.random.default_rng(0))
    twin, before = copy.deepcopy(policy), policy.weights()
    ours = learn("sac-continuous", twin, np.random.default_rng(1))
    assert same_weights(policy.weights(), before)
    assert ours == learn("sac-continuous", policy, np.random.default_rng(1))
    assert same_weights(policy.weights(), twin.weights())
    assert twin.compute_backend.replays["updating"] == 3


def test_a_call_whose_result_is_unused_is_left_out_unless_it_has_an_effect():
    total, generator = torch.zeros(()), torch.Generator().manual_seed(0)

    def wasteful(batch):
        batch.x.exp().sum()
        torch.rand(1, generator=generator)
        total.add_((batch.x * 2).sum())
        return {"y": batch.x + 1}

    taped = Taped()
    for _ in range(2):
        assert taped.on_tensors(wasteful, Batch(x=torch.ones(3)))["y"].tolist() == [2, 2, 2]
    [tape] = taped._tapes.values()
    assert [call.name for call in tape._calls] == ["mul", "sum", "add_", "add"] and total == 12
    assert torch.rand(1, generator=generator) == torch.rand(3, generator=torch.Generator().manual_seed(0))[2]


def test_a_change_during_a_stop_is_counted_as_one_that_a_guard_finds():
    numbers, batch = {"scale": 2}, Batch(x=torch.ones(2))

    def scaled(batch):
        return {"y": batch.x * numbers["scale"]}

    unbroken, resumed = Taped(), Taped()
    unbroken.on_tensors(scaled, batch)
    numbers["scale"] = 3
    resumed.history = copy.copy(unbroken.saved_history())
    for tapes in (unbroken, resumed):
        tapes.on_tensors(scaled, batch)
    assert resumed.history == unbroken.history and resumed.history.changes == 1
