"""Several updates in one call give what the same updates give one by one."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlpipe.compute.capture import captured, native
from rlpipe.data import Batch
from rlpipe.policy import DQNPolicy
from tests.compute.helpers import CASES, Taped, experience, make
from tests.kit import same_weights

compiles = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

OFF_POLICY = [case for case, (kind, *_) in CASES.items() if not kind.on_policy and not kind.views]
ONE_BY_ONE = ("td3-continuous", "td3bc-continuous")  # their updates branch on the count of updates


def trained(case, policy, groups=(5, 5, 5)):
    """Its metrics, over 15 batches of 4 rows in groups of those sizes, or for an on-policy algorithm 3 rollouts."""
    rng, updates, done = np.random.default_rng(0), [], 0
    rollouts = [experience(case, rng) for _ in range(3)]
    rows = Batch.concatenate([each.flatten() for each in rollouts])
    policy.observe(rollouts[0])
    for number, count in enumerate(groups):
        with policy.learning():
            if policy.on_policy:
                updates += policy.train_on(rollouts[number], rng, 1 - number / 3)
            else:
                updates += policy.train_on_each(rows[4 * done : 4 * (done + count)], count, rng)
        done += count
    return [{name: float(value) for name, value in metrics.items()} for metrics in updates]


def repeats(policy):
    return policy.compute_backend.captures.replays("repeating")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", [*OFF_POLICY, "ppo", "ppo-recurrent", "impala", "pqn"])
def test_repeated_updates_equal_plain_ones_bit_for_bit(case, caplog):
    repeated, plain = make(case, compile=False), make(case, tape=False)
    assert trained(case, repeated) == trained(case, plain)
    assert same_weights(repeated.weights(), plain.weights())
    assert [step.steps for step in repeated.compute_backend.steps] == [x.steps for x in plain.compute_backend.steps]
    assert bool(repeats(repeated)) == (case not in ONE_BY_ONE) and not caplog.messages


@compiles
@pytest.mark.parametrize(("case", "calls"), [("dqn-huber", 3), ("sac-continuous", 3), ("ppo", 3 * (10 + 2 * 9))])
def test_compiled_they_are_one_native_call_for_each_group_or_epoch(case, calls, monkeypatch):
    """PPO has 10 epochs, and before 9 of them it values the observations and the episodes' ends again."""
    entered, enter = [], native.Function._enter
    monkeypatch.setattr(native.Function, "_enter", lambda *given: entered.append(enter(*given)))
    assert_close(trained(case, make(case, compile=True)), trained(case, make(case, tape=False)), rtol=2e-3, atol=1e-4)
    assert len(entered) == calls


@compiles
def test_the_switch_to_compiled_code_does_not_depend_on_the_groups(monkeypatch):
    monkeypatch.setattr(captured, "_NATIVE_AFTER", 0)  # so it comes at the eighth call
    results = [trained("dqn", make("dqn"), groups) for groups in ([15], [1] * 15, [7, 2, 6])]
    uncompiled = trained("dqn", make("dqn", compile=False))
    assert results[0] == results[1] == results[2]
    assert results[0][:7] == uncompiled[:7] and results[0][7:] != uncompiled[7:]


def test_a_change_of_settings_between_calls_takes_effect():
    def metrics(policy):
        first = trained("dqn", policy)
        learn = policy.settings.learn
        learn.weight_decay, learn.learning_rate, learn.target_update_freq = 0.5, 0.1, 2
        return first + trained("dqn", policy)

    assert metrics(repeated := make("dqn", compile=False)) == metrics(make("dqn", tape=False))
    assert repeats(repeated) == 30


def draws_by_itself(self, data, rng):
    yield self.update(self.loss, Batch(data, reward=data.reward + rng.normal()))


def counts_in_python(self, data, rng):
    self.count = getattr(self, "count", 0) + 1
    yield self.update(self.loss, Batch(data, reward=data.reward + self.count))


def reads_the_count_before(self, data, rng):
    yield self.update(self.loss, Batch(data, reward=data.reward + self.update.steps))


def reads_the_count_after(self, data, rng):
    yield self.update(self.loss, data) | {"steps": torch.tensor(self.update.steps)}


def branches(self, data, rng):
    if data.reward.sum() > 0:
        yield self.update(self.loss, data)


def updates_twice(self, data, rng):
    yield self.update(self.loss, data)
    self.target_network.follow(period=3)
    yield self.update(self.loss, data)
    self.target_network.follow(period=3)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "learn", [draws_by_itself, counts_in_python, reads_the_count_before, reads_the_count_after, branches, updates_twice]
)
def test_whatever_a_users_learn_does_gives_the_plain_result_with_no_warning(learn, caplog):
    kind = type("Own", (DQNPolicy,), {"learn": learn, "static_graph": True})

    def own(**options):
        torch.manual_seed(0)
        return kind({**options, "model": {"obs_shape": 3, "action_shape": 2}, "learn": {"batch_size": 4}})

    policy = own(compile=False)
    assert trained("dqn", policy) == trained("dqn", own(tape=False))
    assert repeats(policy) == (15 if learn is updates_twice else 0)
    assert policy.compute_backend.replays["updating"] and not caplog.messages


def test_a_copy_of_a_policy_repeats_on_its_own_weights():
    trained("dqn", policy := make("dqn", compile=False))
    twin, before = copy.deepcopy(policy), policy.weights()
    ours = trained("dqn", twin)
    assert same_weights(policy.weights(), before) and ours == trained("dqn", policy)


NOISE = {
    "uniform": lambda g: [torch.rand(3, generator=g), torch.rand(2, 20, generator=g)],
    "few normal": lambda g: [torch.randn(3, generator=g), torch.empty(2).normal_(generator=g)],
    "many normal": lambda g: [torch.randn(32, generator=g), torch.randn(21, generator=g)],
    "mixed": lambda g: [
        torch.randint(2, 9, (4,), generator=g),
        torch.rand(4, generator=g),
        torch.randperm(5, generator=g),
    ],
    "dependent": lambda g: [torch.rand(4, generator=g).bernoulli(generator=g), torch.rand(2, generator=g)],
}


@compiles
@pytest.mark.parametrize("kind", NOISE)
def test_noise_that_is_drawn_beforehand_is_what_plain_torch_draws(kind):
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    noise, tapes = NOISE[kind], Taped(compiles=True)

    def step(batch):
        return {"noise": torch.cat([each.flatten().float() for each in noise(ours)])}

    found = np.concatenate(
        [out["noise"] for n in (1, 2, 40) for out in tapes.repeat(step, Batch(), n, None, acts=True)]
    )
    expected = [torch.cat([each.flatten().float() for each in noise(theirs)]).numpy() for _ in range(43)]
    assert np.array_equal(found, expected) and ours.get_state().equal(theirs.get_state())
    assert (tapes.compiled, tapes.reports) == (True, [])
