import numpy as np
import pytest
import torch

from rlpipe.functional import episode_continues, gae, lambda_return, n_step_return, td_target, vtrace
from rlpipe.functional.returns import discounted_sum


@pytest.mark.parametrize(("steps", "gamma", "lam"), [(1, 0.9, 0.8), (40, 0.9, 0.8), (40, 1, 1), (40, 0.5, 0)])
def test_gae_is_the_discounted_sum_of_td_errors_within_an_episode_and_a_stream(steps, gamma, lam):
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, steps, 4))
    terminated, truncated, switch = rng.random((3, steps, 4)) < 0.1
    stream = switch.cumsum(0)

    expected = np.zeros((steps, 4))
    for start, env in np.ndindex(steps, 4):
        for t in range(start, steps):
            if stream[t, env] != stream[start, env]:
                break
            bootstrap = 0 if terminated[t, env] else gamma * next_value[t, env]
            expected[start, env] += (gamma * lam) ** (t - start) * (reward[t, env] + bootstrap - value[t, env])
            if terminated[t, env] or truncated[t, env]:
                break

    linked = episode_continues(terminated, truncated, stream)
    np.testing.assert_allclose(gae(reward, value, next_value, terminated, linked, gamma, lam), expected, atol=1e-5)


on_arrays_and_tensors = pytest.mark.parametrize("array", [np.array, torch.tensor])


@on_arrays_and_tensors
@pytest.mark.parametrize(("terminates", "expected"), [(False, [2.125, 1.25, 0.5]), (True, [1.75, 0.5, -1])])
def test_gae_bootstraps_at_a_time_limit_and_not_at_termination(array, terminates, expected):
    value, end = array([[0.0], [1], [2]] * 2), array([[False], [False], [True]] * 2)
    continues = episode_continues(end & terminates, end & (not terminates), array([[7]] * 6))
    assert continues.ravel().tolist() == [True, True, False] * 2
    assert gae(value * 0 + 1, value, value + 1, end & terminates, continues, 0.5, 1).ravel().tolist() == expected * 2


@on_arrays_and_tensors
@pytest.mark.parametrize(("terminates", "expected"), [(False, [2.5, 2]), (True, [2.25, 1])])
def test_the_lambda_return_mixes_the_next_value_and_the_next_return(array, terminates, expected):
    terminated, continues = array([[False], [terminates]]), array([[True], [False]])
    returns = lambda_return(array([[1.0], [1]]), array([[4.0], [2]]), terminated, continues, 0.5, 0.5)
    assert returns.ravel().tolist() == expected


@on_arrays_and_tensors
def test_the_td_target_applies_to_each_quantile(array):
    reward, discount = array([1.0, 2]), array([0.5, 0])
    assert td_target(reward, discount, array([4.0, 8])).tolist() == [3, 2]
    assert td_target(reward, discount, array([[4.0, 6], [8, 10]])).tolist() == [[3, 4], [2, 2]]


def test_returns_run_on_another_device():
    x, flags = torch.zeros(3, 2, device="meta"), torch.zeros(3, 2, dtype=torch.bool, device="meta")
    continues = episode_continues(flags, flags, x)
    results = gae(x, x, x, flags, continues, 0.5, 0.5), lambda_return(x, x, flags, continues, 0.5, 0.5)
    assert all(each.is_meta for each in (*results, *n_step_return(x, flags, 0.5)))


@on_arrays_and_tensors
def test_an_n_step_window_counts_only_its_valid_rewards(array):
    reward = array([[1.0, 1, 1], [2, 2, 2], [4, 4, 4]])
    total, discount = n_step_return(reward, array([[1, 1, 1], [1, 1, 0], [1, 0, 0]]) == 1, 0.5)
    assert total.tolist() == [3, 2, 1]
    assert discount.tolist() == [0.125, 0.25, 0.5]


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_vtrace_has_the_papers_values(kind):
    reward, value, next_value, ratio = (kind(x)[:, None] for x in ([1.0, 1], [0.0, 1], [1.0, 2], [2, 0.5]))
    target, advantage = vtrace(reward, value, next_value, ratio, reward < 0, kind([[True], [False]]), 0.5)
    assert (target[:, 0].tolist(), advantage[:, 0].tolist()) == ([1.75, 1.5], [1.75, 0.5])


@pytest.mark.parametrize("seed", range(5))
def test_vtrace_is_its_definition_and_on_policy_it_is_gae(seed):
    rng = np.random.default_rng(seed)
    (reward, value, next_value), ratio = rng.normal(size=(3, 9, 1)), rng.uniform(0, 3, (9, 1))
    terminated, truncated = rng.random((2, 9, 1)) < 0.15
    continues = episode_continues(terminated, truncated, np.zeros((9, 1)))
    next_value = np.where(continues, np.roll(value, -1), next_value)
    target, advantage = vtrace(reward, value, next_value, ratio, terminated, continues, 0.9, 0.8, 2, 1.5)
    following, rho = next_value * ~terminated, ratio.clip(max=2)
    for t in range(9):
        end = t + np.argmin(continues[t:])
        errors = [rho[k] * (reward[k] + 0.9 * following[k] - value[k]) for k in range(t, end + 1)]
        weights = np.cumprod([1, *(0.9 * 0.8 * ratio[t:end, 0].clip(max=1.5))])
        np.testing.assert_allclose(target[t], value[t] + weights @ errors)
        later = target[t + 1] if continues[t] else following[t]
        np.testing.assert_allclose(advantage[t], rho[t] * (reward[t] + 0.9 * later - value[t]))
    on_policy = vtrace(reward, value, next_value, np.ones((9, 1)), terminated, continues, 0.9)[0]
    np.testing.assert_allclose(on_policy, value + gae(reward, value, next_value, terminated, continues, 0.9, 1))


@on_arrays_and_tensors
@pytest.mark.parametrize("steps", [1, 2, 3, 8, 9, 1025])
@pytest.mark.parametrize("factor", [0, 0.01, 0.95, 1])
def test_the_scan_equals_a_loop_over_the_steps(array, steps, factor):
    rng = np.random.default_rng(0)
    terms, decay = np.float32(rng.normal(size=(steps, 3))), factor * (rng.random((steps, 3)) > [0, 0.01, 0.3])
    expected = terms.astype(np.float64)
    for t in reversed(range(steps - 1)):
        expected[t] += decay[t] * expected[t + 1]
    with np.errstate(all="raise"):  # as a user may have it, to find faults in an env
        found = discounted_sum(array(terms), array(np.float64(decay)))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
