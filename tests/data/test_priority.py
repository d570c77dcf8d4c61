import numpy as np
import pytest

from rlpipe.data import BufferMiddleware, ReplayBuffer
from rlpipe.data.buffer.middleware import PriorityReplay, sample_range_view
from rlpipe.data.buffer.priority import _SumTree
from rlpipe.framework.middleware import OffPolicyLearner, offpolicy_data_fetcher, trainer
from rlpipe.policy import DQNPolicy
from tests.data.test_replay import counting, filled
from tests.kit import run
from tests.policy.helpers import FixedQ, config, tensors


class Without(BufferMiddleware):
    def __init__(self, row):
        self.row = row

    def allows(self, rows):
        return rows != self.row


def prioritised(priorities, size=10, **options):
    buffer = filled(size, len(priorities))
    buffer.use(middleware := PriorityReplay(buffer, **options))
    middleware.set_priorities(np.arange(len(priorities)), np.array(priorities, float))
    return buffer, middleware


def shares(buffer, draws=1500):
    rows = np.concatenate([buffer.draw(2) for _ in range(draws)])
    return np.bincount(rows, minlength=buffer.storage.stop) / len(rows)


def test_a_removed_row_leaves_the_rest_in_proportion():
    buffer, _ = prioritised([1, 2, 3, 4], alpha=1)
    assert shares(buffer) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)
    assert shares(buffer.use(Without(1))) == pytest.approx([1 / 8, 0, 3 / 8, 4 / 8], abs=0.025)


def test_hiding_nearly_all_of_the_priority_does_not_stall_sampling():
    buffer, _ = prioritised([1e12, 1, 3], alpha=1)
    assert shares(buffer.use(sample_range_view(buffer, start=-2)), 800) == pytest.approx([0, 0.25, 0.75], abs=0.04)


def test_a_new_row_gets_the_highest_priority_and_weights_undo_the_chances():
    buffer, _ = prioritised([1, 16], alpha=0.5, beta=1)
    buffer.push(counting(2, 3))
    assert shares(buffer) == pytest.approx([1 / 9, 4 / 9, 4 / 9], abs=0.025)
    assert buffer.take(np.arange(3)).weight.tolist() == [1, 0.25, 0.25]
    assert buffer.take(np.array([2])).weight.tolist() == [0.25]


def test_an_evicted_row_is_neither_drawn_nor_updated():
    buffer, middleware = prioritised([1, 1, 3], size=3, alpha=1)
    buffer.push(counting(3, 4))
    middleware.set_priorities(np.array([0]), np.array([100.0]))
    assert shares(buffer) == pytest.approx([0, 1 / 7, 3 / 7, 3 / 7], abs=0.025)


def test_beta_rises_to_one():
    buffer, _ = prioritised([1, 16], alpha=1, beta=0.5, anneal_step=2)
    assert [buffer.take(np.array([1])).weight[0] for _ in range(4)] == [1 / 4, 1 / 8, 1 / 16, 1 / 16]


def test_saved_state_keeps_the_priorities_the_highest_and_the_annealing():
    options = {"alpha": 1, "beta": 0, "anneal_step": 2}
    saved, resumed = prioritised([1, 4], **options)[0], prioritised([1, 1], **options)[0]
    saved.sample(1)
    resumed.load_state_dict(saved.state_dict())
    resumed.push(counting(2, 3))
    assert resumed.take(np.arange(3)).weight == pytest.approx([1, 0.5, 0.5])


def test_weights_reach_the_loss():
    rows = {"obs": [[0.0]] * 3, "next_obs": [[0.0]] * 3, "action": [0] * 3, "terminated": [True] * 3}
    batch = tensors(**rows, reward=[1.0, 2.0, -4.0], weight=[1, 0.25, 0.25])
    loss, metrics = DQNPolicy({}, FixedQ(0, 0)).loss(batch)
    assert (loss.item(), metrics["td_error"].tolist()) == (2, [1, 2, 4])


@pytest.mark.parametrize("separate", [False, True], ids=["learner", "fetcher and trainer"])
def test_td_errors_become_priorities(separate):
    learn = {"batch_size": 4, "update_per_collect": 1, "learning_rate": 1e-9}
    cfg = config("dqn", priority=True, learn=learn, other={"replay_buffer": {"alpha": 1, "beta": 1}})
    policy, buffer, rows = DQNPolicy(cfg.policy, FixedQ(0)), ReplayBuffer(4), counting(1, 5)
    rows.action = 0 * rows.action
    buffer.push(rows)
    apart = [offpolicy_data_fetcher(cfg, buffer), trainer(cfg, policy)]
    contexts = run(*(apart if separate else [OffPolicyLearner(cfg, policy, buffer)]), steps=15)
    assert buffer.take(np.arange(4)).weight == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])
    assert "td_error" not in contexts[-1].train_output


@pytest.mark.parametrize("size", [1, 32, 33, 1025, 40_000])
def test_the_tree_finds_what_a_cumulative_sum_finds(size):
    rng, tree, values = np.random.default_rng(size), _SumTree(size), np.zeros(size)
    for _ in range(4):
        places = rng.choice(size, 1 + size // 3, replace=False)
        values[places] = rng.integers(1, 100, len(places))
        tree.set(places, values[places])
        fractions = np.append(rng.random(200), [0, np.nextafter(1, 0)])
        assert tree.find(fractions).tolist() == values.cumsum().searchsorted(fractions * values.sum(), "right").tolist()
        assert tree.least == values[values > 0].min()
