import copy

import numpy as np
import pytest

from rlpipe import UsageError
from rlpipe.data import Batch, BufferMiddleware, DequeBuffer, ReplayBuffer
from rlpipe.data.buffer.middleware import sample_range_view, use_time_check
from tests.memory import allocated_bytes


def counting(start, stop):
    """Steps `start` to `stop` of one endless episode."""
    t = np.arange(start, stop)[:, None]
    obs, never = t[..., None].astype(np.float32), np.zeros(t.shape, bool)
    return Batch(obs=obs, action=t, reward=t, next_obs=obs + 1, terminated=never, truncated=never, stream=0 * t)


def filled(size, rows):
    buffer = ReplayBuffer(size)
    buffer.push(counting(0, rows))
    return buffer


def offered(view):
    return sorted(view.draw(view.count()).tolist())


class Streams:
    """Random episodes of streams that come and go, and a plain list of every transition."""

    def __init__(self, kind, seed, end_chance=0.08):
        self.kind, self.rng, self.end_chance = kind, np.random.default_rng(seed), end_chance
        self.rows, self.obs, self.open = [], {}, {}

    def observe(self, before=None):
        if self.kind == "vector":
            return self.rng.normal(size=3)
        if self.kind == "rgb":
            return self.rng.integers(256, size=(3, 5, 5), dtype=np.uint8)
        if self.kind == "coincidences":  # frames that are often equal by chance
            return self.rng.integers(2, size=(2, 1, 1), dtype=np.uint8)
        frame = self.rng.integers(256, size=(1, 16, 16), dtype=np.uint8)
        return frame.repeat(4, 0) if before is None else np.concatenate([before[1:], frame])

    def step(self, stream):
        obs = self.obs.pop(stream) if stream in self.obs else self.observe()
        terminated, truncated = self.rng.random(2) < self.end_chance
        row = {"obs": obs, "action": len(self.rows), "reward": self.rng.normal(), "next_obs": self.observe(obs)}
        row |= {"terminated": terminated, "truncated": truncated, "stream": stream, "next_tag": len(self.rows)}
        self.rows.append({**row, "successor": None})
        if stream in self.open:
            self.open.pop(stream)["successor"] = self.rows[-1]
        if not (terminated or truncated):
            self.obs[stream], self.open[stream] = row["next_obs"], self.rows[-1]
        return Batch(row)

    def rollout(self, steps, streams):
        return Batch.stack([Batch.stack([self.step(stream) for stream in streams]) for _ in range(steps)])

    def random_rollout(self):
        streams = self.rng.permutation(5)[: self.rng.integers(1, 5)] + len(self.rows) // 50
        return self.rollout(self.rng.choice([1, 1, 2, 9]), streams.tolist())

    def check(self, buffer, nstep):
        held = min(buffer.size, len(self.rows))
        batch = buffer.sample(held, nstep=nstep, gamma=0.5)
        assert sorted(batch.row) == list(range(len(self.rows) - held, len(self.rows)))
        expected = []
        for row in batch.row:
            window = [self.rows[row]]
            while len(window) < nstep and window[-1]["successor"]:
                window.append(window[-1]["successor"])
            each = {name: window[0][name] for name in ("obs", "action", "stream")}
            each |= {name: window[-1][name] for name in ("next_obs", "next_tag", "terminated", "truncated")}
            each["reward"] = sum(0.5**k * step["reward"] for k, step in enumerate(window))
            expected.append(Batch(each, **({"discount": 0.5 ** len(window)} if nstep > 1 else {})))
        for name, column in Batch.stack(expected).items():
            assert np.allclose(batch[name], column, rtol=0, atol=1e-5 if name == "reward" else 0), name
        assert batch.obs.dtype == self.rows[0]["obs"].dtype


@pytest.mark.parametrize("kind", ["vector", "stack", "rgb", "coincidences"])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 50])
def test_replay_agrees_with_a_list_of_transitions(kind, size):
    streams, buffer = Streams(kind, seed=size), ReplayBuffer(size)
    for push in range(40):
        buffer.push(streams.random_rollout())
        streams.check(buffer, nstep=1 + push % 4)
        if push % 9 == 0:
            state, buffer = copy.deepcopy(buffer.storage.state_dict()), ReplayBuffer(size)
            buffer.storage.load_state_dict(state)


@pytest.mark.parametrize("kind", ["vector", "stack"])
def test_a_loaded_buffer_shares_nothing_with_its_source(kind):
    streams, source, loaded = Streams(kind, seed=0), ReplayBuffer(20), ReplayBuffer(20)
    source.push(streams.rollout(30, [0, 1]))
    loaded.storage.load_state_dict(source.storage.state_dict())
    source.push(Streams(kind, seed=1).rollout(30, [2, 3]))
    streams.check(loaded, nstep=3)


def test_each_frame_of_a_stack_is_stored_once_however_often_the_ring_wraps():
    streams, buffer = Streams("stack", seed=0, end_chance=0), ReplayBuffer(200)
    for _ in range(100):
        buffer.push(streams.rollout(3, [0, 1]))
    streams.check(buffer, nstep=3)
    assert len(buffer.storage.state_dict()["pools"][""]["frames"]) == 200 + 2 * 4
    assert allocated_bytes(buffer) < 1.5 * 200 * 16 * 16


def test_a_gap_in_a_stream_ends_the_n_step_window():
    buffer = filled(10, 2)
    buffer.push(counting(7, 9))
    assert buffer.take(np.arange(4), nstep=3).next_obs[:, 0].tolist() == [2, 2, 9, 9]


def test_neither_pushed_nor_sampled_arrays_are_shared_with_the_buffer():
    buffer, batch = ReplayBuffer(5), counting(0, 3)
    buffer.push(batch)
    for each in (batch, buffer.sample(3)):
        each.obs[:] = each.reward[:] = -1
    batch = buffer.take(np.arange(3))
    assert batch.obs[:, 0].tolist() == batch.reward.tolist() == [0, 1, 2]


def test_whole_number_rewards_in_the_first_push_do_not_round_later_ones():
    buffer = filled(5, 1)
    buffer.push(Batch(counting(1, 2), reward=np.array([[0.5]])))
    assert buffer.take(np.arange(2)).reward.tolist() == [0, 0.5]


def test_an_empty_push_changes_nothing():
    buffer = ReplayBuffer(5)
    buffer.use(use_time_check(buffer, 1))
    for start, stop in [(0, 0), (0, 2), (2, 2)]:
        buffer.push(counting(start, stop))
    assert offered(buffer) == [0, 1]


def test_too_few_rows_give_no_sample():
    assert DequeBuffer(5).sample(1) is None
    assert filled(5, 3).sample(4) is None


def test_rows_spent_in_one_view_can_still_be_drawn_from_another():
    buffer = filled(4, 4)
    views = {limit: buffer.view() for limit in (10, 100)}
    for limit, view in views.items():
        view.use(use_time_check(view, max_use=limit))
    for limit, view in views.items():
        assert [view.sample(4) is not None for _ in range(limit + 1)] == [True] * limit + [False]
    assert buffer.count() == 4


def test_a_new_row_does_not_inherit_the_uses_of_its_slot():
    buffer = filled(4, 4)
    buffer.use(use_time_check(buffer, max_use=1)).take(np.array([0, 1, 3]))
    buffer.push(counting(4, 5))
    assert offered(buffer) == [2, 4]


@pytest.mark.parametrize(
    ("rows", "part", "expected"),
    [(2, (-3, None), [0, 1]), (13, (-3, None), [10, 11, 12]), (13, (None, 2), [5, 6]), (13, (-3, -1), [10, 11])],
)
def test_a_range_is_a_slice_of_the_rows_held_now(rows, part, expected):
    buffer = ReplayBuffer(8)
    view = buffer.view().use(sample_range_view(buffer, *part))
    buffer.push(counting(0, rows))
    assert offered(view) == expected


@pytest.mark.parametrize("order", [1, -1])
def test_spent_rows_do_not_let_a_range_reach_further_back(order):
    buffer = filled(8, 8)
    for middleware in [use_time_check(buffer, 1), sample_range_view(buffer, start=-3)][::order]:
        buffer.use(middleware)
    buffer.take(np.array([7]))
    assert offered(buffer) == [5, 6]


def test_a_view_resumes_with_its_uses_and_its_random_stream():
    first, second = filled(30, 40), filled(30, 40)
    for buffer in (first, second):
        buffer.use(use_time_check(buffer, 1))
    first.sample(10)
    second.load_state_dict(first.state_dict())
    assert second.count() == 20
    assert second.sample(10).row.tolist() == first.sample(10).row.tolist()


class EveryTenth(BufferMiddleware):
    def __init__(self):
        self.seen = []

    def pushed(self, rows):
        self.seen += rows.tolist()

    def allows(self, rows):
        return rows % 10 == 0

    def sampled(self, batch):
        batch.reward = -batch.reward


def test_a_users_middleware_sees_every_push_and_changes_its_own_view_alone():
    buffer, middleware = filled(50, 5), EveryTenth()
    view = buffer.view().use(middleware)
    buffer.push(counting(5, 30))
    assert middleware.seen == list(range(30))
    assert sorted(view.sample(3).reward) == [-20, -10, 0]
    assert view.sample(4) is None
    assert sorted(buffer.sample(30).reward) == list(range(30))


def test_the_rows_on_offer_are_drawn_equally_often():
    buffer = filled(40, 70).use(EveryTenth())
    rows, counts = np.unique([buffer.draw(2) for _ in range(2000)], return_counts=True)
    assert rows.tolist() == [30, 40, 50, 60]
    np.testing.assert_allclose(counts / 4000, 0.25, atol=0.025)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda buffer: ReplayBuffer(0), "at least 1"),
        (lambda buffer: buffer.use(print), "subclass"),
        (lambda buffer: use_time_check(buffer, 0), "max_use"),
        (lambda buffer: sample_range_view(buffer, 3, 3), "selects no row"),
        (lambda buffer: buffer.push(counting(0, 2).select("obs")), "lacks"),
        (lambda buffer: buffer.push(counting(0, 2).flatten()), "steps, envs"),
        (lambda buffer: buffer.push(Batch(counting(0, 2), bonus=np.zeros((2, 1)))), "differ.*bonus"),
        (lambda buffer: ReplayBuffer(6).storage.load_state_dict(buffer.storage.state_dict()), "size 5, not 6"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(UsageError, match=message):
        misuse(filled(5, 2))


def test_no_frame_is_leaked_by_wrapping_or_by_loading():
    buffer = filled(5, 5)
    buffer.push(counting(5, 20))
    assert len(buffer.storage.state_dict()["pools"][""]["frames"]) == 6

    streams, source, loaded = Streams("vector", seed=0, end_chance=1), ReplayBuffer(5), ReplayBuffer(5)
    source.push(streams.rollout(5, [0]))  # ten frames, of which four become free
    streams.end_chance = 0
    source.push(streams.rollout(9, [0]))
    loaded.storage.load_state_dict(source.storage.state_dict())
    streams.end_chance = 1
    loaded.push(streams.rollout(9, [0]))
    assert len(loaded.storage.state_dict()["pools"][""]["frames"]) == 10


class Tally(BufferMiddleware):
    def __init__(self):
        self.rows = 0

    def pushed(self, rows):
        self.rows += len(rows)

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def test_saved_state_goes_to_the_first_middleware_of_its_class_or_a_subclass():
    class Derived(Tally):
        pass

    saved = filled(5, 3).use(Tally())
    saved.middleware[0].rows = 99
    resumed = ReplayBuffer(5)
    resumed.use(use_time_check(resumed, 1)).use(Derived()).use(Tally())
    resumed.storage.load_state_dict(saved.storage.state_dict())
    resumed.load_state_dict(saved.state_dict())
    assert [each.rows for each in resumed.middleware[1:]] == [99, 3]  # one without state is told of the rows held


def test_a_small_sample_of_a_large_buffer_is_distinct_and_uniform():
    buffer = filled(64, 68)  # 9% of independent draws of 4 rows would repeat one
    drawn = np.array([buffer.draw(4) for _ in range(4000)])
    assert all(len(set(rows)) == 4 for rows in drawn.tolist())
    for place in drawn.T:
        np.testing.assert_allclose(np.bincount(place) / 4000, [0] * 4 + [1 / 64] * 64, atol=0.008)
