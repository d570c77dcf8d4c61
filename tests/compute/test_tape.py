import numpy as np
import pytest
import torch
from torch import nn

from rlpipe.compute.capture.tapes import Tapes
from rlpipe.data import Batch
from rlpipe.policy import DQNPolicy, PPGOffPolicy, PPOPolicy, SACPolicy, TD3Policy
from tests.kit import same_weights

CASES = {
    "dqn": (DQNPolicy, {}, {}),
    "dqn-huber": (DQNPolicy, {"dueling": False, "activation": "silu"}, {"loss": "huber", "target_update_freq": 2}),
    "ppo": (PPOPolicy, {"activation": "tanh", "normalize_obs": True}, {"clip_schedule": "linear"}),
    "ppo-continuous": (PPOPolicy, {"action_space": "continuous", "activation": "elu"}, {"entropy_weight": 0.1}),
    "ppg": (PPGOffPolicy, {"activation": "gelu"}, {"aux_freq": 2}),
    "dqn-quantiles": (DQNPolicy, {"num_quantiles": 3}, {}),
    "ppo-recurrent": (PPOPolicy, {"rnn": "gru"}, {"sequence_length": 2, "epoch_per_collect": 2}),
    "sac-continuous": (SACPolicy, {}, {}),
    "td3-continuous": (TD3Policy, {"normalize_obs": True}, {}),
}


def make(case, **options):
    kind, model, learn = CASES[case]
    torch.manual_seed(0)
    model = {"obs_shape": 3, "action_shape": 2, "encoder_hidden_size_list": [16], **model}
    return kind({**options, "model": model, "learn": {"batch_size": 8, **learn}})


def experience(case, rng):
    def noise(*more):
        return rng.normal(size=(5, 4, *more)).astype(np.float32)

    action = noise(2) if "continuous" in case else rng.integers(2, size=(5, 4))
    steps = Batch(obs=noise(3), next_obs=noise(3), action=action, reward=noise(), stream=np.zeros((5, 4), int))
    steps = Batch(steps, terminated=noise() > 1, truncated=noise() > 1, log_prob=noise() - 1)
    if "recurrent" in case:
        steps = Batch(steps, state=noise(16), next_state=noise(16))
    return Batch(steps, value=noise(), advantage=noise(), value_target=noise())


def learn(case, policy, rng, remaining=1.0):
    steps = experience(case, rng)
    rows = steps.flatten()
    data = steps if policy.on_policy else Batch(policy=rows, value=rows) if policy.views else rows
    updates = policy.train_on(data, rng, remaining)
    policy.observe(steps)
    return [{name: float(value) for name, value in metrics.items()} for metrics in updates]


@pytest.mark.parametrize("case", CASES)
def test_taped_updates_equal_plain_ones_bit_for_bit(case):
    taped, plain = make(case), make(case, tape=False)
    assert taped.tapes and not plain.tapes
    for step in range(5):
        for policy in (taped, plain):
            policy.settings.learn.value_weight = 0.5 if step < 3 else 2  # a setting may change during a run
        results = [learn(case, policy, np.random.default_rng(step), 1 - step / 5) for policy in (taped, plain)]
        assert results[0] == results[1]
    assert same_weights(taped.weights(), plain.weights())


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


def test_taped_acting_follows_a_change_of_the_exploration_noise():
    policy, inputs = make("td3-continuous"), Batch(obs=np.zeros((4, 3)))
    greedy = policy.eval_mode(inputs)["action"]
    assert not np.array_equal(policy.collect_mode(inputs)["action"], greedy)
    policy.settings.collect.noise_sigma = 0.0
    assert np.array_equal(policy.collect_mode(inputs)["action"], greedy)


def test_a_users_model_or_policy_is_never_taped():
    class Annealed(DQNPolicy):
        pass

    assert DQNPolicy({}, nn.Linear(3, 2)).tapes is None
    assert Annealed({"model": {"obs_shape": 3, "action_shape": 2}}).tapes is None


def test_results_outlive_the_next_replay():
    tapes = Tapes()
    results = [tapes.on_tensors(lambda b: {"y": b.x * 2}, Batch(x=torch.full((1,), x)), None) for x in (1.0, 2.0, 3.0)]
    assert [result["y"].item() for result in results] == [2, 4, 6]
