"""A loaded policy in a server: batches, sampling, what lies behind an action, and a state for each client."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlpipe
from rlpipe import UsageError
from tests.framework.resuming import ALGORITHMS, config

GAUSSIAN = {"mean": (1,), "std": (1,), "value": ()}
INSPECTED = {
    "dqn": {"q_values": (2,), "value": ()},
    "ppo": {"probabilities": (2,), "value": ()},
    "ppg": {"probabilities": (2,), "value": ()},
    "ppo-continuous": GAUSSIAN,
    "sac": GAUSSIAN,
    "td3": {"mean": (1,), "value": ()},
}


def served(case, seed=0):
    run = rlpipe.train(config(ALGORITHMS[case], {"max_env_step": 64, "snapshot.enabled": False}))
    policy = rlpipe.load_policy(run, checkpoint="last", seed=seed)
    return policy, np.random.default_rng(0).normal(size=(40, *policy.env.observation_space.shape)) * 3


@pytest.mark.parametrize("case", INSPECTED)
def test_a_batch_gets_what_each_observation_would_and_inspect_agrees(case, caplog):
    policy, observations = served(case)
    alone = [policy.act(each) for each in observations]
    for size in range(41):
        np.testing.assert_allclose(policy.act_batch(list(observations[:size])), alone[:size], atol=1e-5)
    assert not caplog.messages
    for observation, action in zip(observations, alone, strict=True):
        found = policy.inspect(observation)
        assert {name: np.shape(value) for name, value in found.items()} == INSPECTED[case]
        if "mean" in found:
            squashed = np.tanh(found["mean"]) if case == "sac" else found["mean"].clip(-1, 1)
            assert action == pytest.approx(2 * squashed, abs=1e-5)
        else:
            assert action == found.get("q_values", found.get("probabilities")).argmax()


def test_samples_follow_the_probabilities_and_a_seed():
    policy, observations = served("ppo")
    expected = policy.inspect(observations[0])["probabilities"][1]
    drawn = [policy.act(observations[0], sample=True) for _ in range(1000)]
    assert np.mean(drawn) == pytest.approx(expected, abs=0.05)
    assert np.mean(policy.act_batch([observations[0]] * 4000, sample=True)) == pytest.approx(expected, abs=0.03)
    for seed in (0, 1):
        again = served("ppo", seed)[0]
        assert ([again.act(observations[0], sample=True) for _ in range(50)] == drawn[:50]) == (seed == 0)


def test_dqn_samples_with_its_final_epsilon():
    policy, observations = served("dqn")
    drawn = policy.act_batch([observations[0]] * 4000, sample=True)
    assert np.mean(np.not_equal(drawn, policy.act(observations[0]))) == pytest.approx(0.05, abs=0.015)


def test_each_client_of_a_recurrent_policy_has_its_own_state():
    policy, observations = served("ppo-recurrent")
    episodes, expected = observations.reshape(2, 20, 4), []
    for episode in episodes:
        policy.reset()
        expected.append(([policy.act(each) for each in episode], policy.inspect(episode[0])["value"]))
    states = [policy.new_state(), policy.new_state()]
    actions = np.transpose([policy.act_batch(pair, states=states) for pair in episodes.swapaxes(0, 1)])
    for episode, state, found, (wanted, value) in zip(episodes, states, actions, expected, strict=True):
        assert found.tolist() == wanted
        assert policy.inspect(episode[0], state=state)["value"] == pytest.approx(value, abs=1e-5)
    assert abs(expected[0][1] - policy.inspect(episodes[0, 0], state=policy.new_state())["value"]) > 1e-4
    with pytest.raises(UsageError, match="new_state"):
        policy.act_batch(observations)
    with pytest.raises(UsageError, match="array of 32 floats"):
        policy.act(observations[0], state=[0] * 16)


def test_threads_may_share_a_policy():
    policy, observations = served("sac")
    expected = [policy.act(each) for each in observations] * 50
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(policy.act, list(observations) * 50)), expected)


def test_a_batch_of_the_wrong_form_is_explained():
    policy, observations = served("ppo")
    for given, message in [
        (observations[0], "list of observations from"),
        ({"a": 1}, "not a dict"),
        ([[np.nan] * 4], "NaN"),
    ]:
        with pytest.raises(UsageError, match=message):
            policy.act_batch(given)
    with pytest.raises(UsageError, match="infos must be a list as long"):
        policy.act_batch(observations, [{}])
