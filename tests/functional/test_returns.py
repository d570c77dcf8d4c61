import numpy as np
import pytest

from rlpipe.data import Batch
from rlpipe.functional.returns import continues, gae, n_step_return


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

    linked = continues(Batch(terminated=terminated, truncated=truncated, stream=stream))
    np.testing.assert_allclose(gae(reward, value, next_value, terminated, linked, gamma, lam), expected, atol=1e-5)


def test_an_n_step_window_counts_only_its_valid_rewards():
    reward = np.array([[1.0, 1, 1], [2, 2, 2], [4, 4, 4]])
    total, discount = n_step_return(reward, np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], bool), 0.5)
    assert total.tolist() == [3, 2, 1]
    assert discount.tolist() == [0.125, 0.25, 0.5]
