"""Sequences from replay. Each observation is its env's number times 100, plus its step number in the episode."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe import UsageError
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.data.buffer.sequences import Sequences
from rlpipe.utils import arrays


def filled(steps, lengths=(5, 5), size=100):
    """The envs are pushed in turn. A row's state is its observation plus a half, and its reward is its observation."""
    buffer = ReplayBuffer(size).sample_sequences(4)
    for step in range(steps):
        for env, length in enumerate(lengths):
            obs = np.float32([[[100 * env + step % length]]])
            ends = np.array([[step % length == length - 1]])
            fields = {"obs": obs, "next_obs": obs + 1, "state": obs + 0.5, "next_state": obs + 1.5}
            fields |= {"action": np.array([[step]]), "reward": obs[..., 0], "stream": np.array([[env]])}
            buffer.push(Batch(fields, terminated=ends & False, truncated=ends))
    return buffer


def read(buffer, start, length=4, burn_in=0, **options):
    return Sequences(length, burn_in).read(buffer.storage, np.array([start]), **options)[0]


def test_a_sequence_ends_with_its_episode_and_holds_nothing_of_another():
    batch = read(filled(10), 6)  # step 3 of the first env
    assert batch.obs[:2, 0].tolist() == [3, 4]
    assert batch.sequence.mask.tolist() == [1, 1, 0, 0]
    assert batch.sequence.window.obs[:, 0].tolist() == [3, 4, 5, 5, 5]  # then the episode's final observation
    assert batch.sequence.window.state[:, 0].tolist() == [3.5, 4.5, 0, 0, 0]


def test_a_sequence_ends_at_the_newest_row():
    batch = read(filled(3), 3)
    assert (batch.obs[:2, 0].tolist(), batch.sequence.mask.tolist()) == ([101, 102], [1, 1, 0, 0])


def test_a_burn_in_stops_at_rows_that_were_overwritten():
    before = read(filled(7, [20], size=5), 3, burn_in=3).sequence.before
    assert (before.obs[:, 0].tolist(), before.linked.tolist()) == ([2, 2, 2], [0, 0, 0])


def test_an_episodes_first_step_is_not_linked_to_its_burn_in():
    sequence = read(filled(10), 10, burn_in=2).sequence
    assert (sequence.window.obs[0, 0], sequence.window.linked.tolist()) == (0, [0, 1, 1, 1, 1])
    assert sequence.mask.all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 5), st.integers(0, 4), st.integers(1, 4))
def test_sequences_equal_slices_of_each_episode(lengths, length, burn_in, nstep):
    steps, envs = 14, len(lengths)
    buffer = filled(steps, lengths, size=11)
    held = range(buffer.storage.start, buffer.storage.stop)
    for start in held:
        env, episode = start % envs, start // envs // lengths[start % envs]
        rows = [row for row in held if row % envs == env and row // envs // lengths[env] == episode]
        obs, at = [100 * env + row // envs % lengths[env] for row in rows], rows.index(start)
        batch = read(buffer, start, length, burn_in, nstep=nstep, gamma=0.5)
        sequence, mask = batch.sequence, batch.sequence.mask
        assert batch.obs[mask, 0].tolist() == obs[at : at + length]
        assert np.array_equal(sequence.window.obs[sequence.next_step], batch.next_obs)
        windows = [obs[first : first + nstep] for first in range(at, min(at + length, len(obs)))]
        assert batch.reward[mask].tolist() == [sum(x * 0.5**k for k, x in enumerate(each)) for each in windows]
        linked = sequence.window.linked[:length] & mask
        assert (sequence.window.previous.reward[:length][linked] == batch.obs[linked, 0] - 1).all()
        if burn_in:
            earlier = obs[max(0, at - burn_in) : at]
            assert sequence.before.obs[burn_in - len(earlier) :, 0].tolist() == earlier
            assert sequence.before.linked.sum() == max(0, len(earlier) - 1)
            assert sequence.window.linked[0] == bool(earlier)


def test_a_drawn_row_is_in_the_middle_unless_its_episode_is_younger():
    batch = filled(20, [10]).take(np.array([7, 11]))
    assert batch.obs[..., 0].tolist() == [[5, 6, 7, 8], [0, 1, 2, 3]]
    assert batch.row.tolist() == [7, 11]


def test_a_state_is_stored_once():
    assert {"state", "next_state"} & filled(2).storage.state_dict()["columns"].keys() == {"state"}


def test_a_restored_buffer_gives_the_same_burn_in():
    buffer, restored = filled(9, size=11), ReplayBuffer(11)
    restored.storage.load_state_dict(buffer.storage.state_dict())
    rows = np.arange(buffer.storage.start, buffer.storage.stop)
    ours, theirs = (b"".join(arrays.encode(Sequences(2, 3).read(x.storage, rows))) for x in (buffer, restored))
    assert ours == theirs


def test_sequences_longer_than_the_buffer_are_refused():
    with pytest.raises(UsageError, match=r"takes 12 steps with its burn-in, but the replay buffer holds 10.*burn_in"):
        ReplayBuffer(10).sample_sequences(8, 4)
