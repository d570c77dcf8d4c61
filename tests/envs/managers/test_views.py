"""Reaching envs that another thread, or another process, steps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlpipe import UsageError
from rlpipe.envs import SerialEnvManager
from rlpipe.envs.managers.views import IdleEnvs, QueuedEnvs
from tests.shop import Shop


class EndsWhenAwaited(threading.Event):
    """Stands for a rollout that goes on until somebody waits for it."""

    def wait(self, timeout=None):
        self.set()
        return True


def test_a_change_during_a_rollout_is_made_after_it_with_the_value_that_it_had():
    envs, price = SerialEnvManager([Shop] * 2), [5]
    view = QueuedEnvs(envs, EndsWhenAwaited())
    view.set_attr("price", price, indices=1)
    price.append(6)
    assert envs.get_attr("price") == [1, 1]
    view.flush()
    assert envs.get_attr("price") == [1, [5]]


def test_a_call_waits_for_the_rollout_and_follows_the_queued_changes():
    at_rest = EndsWhenAwaited()
    view = QueuedEnvs(SerialEnvManager([Shop]), at_rest)
    view.set_attr("level", 7)
    assert not at_rest.is_set()
    assert view.call("promote") == [8] and at_rest.is_set()


def test_nothing_is_queued_between_rollouts_or_for_the_collecting_thread():
    envs, at_rest = SerialEnvManager([Shop]), EndsWhenAwaited()
    view = QueuedEnvs(envs, at_rest)
    with ThreadPoolExecutor(1) as collector:
        collector.submit(view.set_attr, "price", 2).result()
        assert collector.submit(view.get_attr, "price").result() == [2] and not at_rest.is_set()
    at_rest.set()
    view.set_attr("price", 3)
    assert envs.get_attr("price") == [3]


def test_idle_envs_check_and_log_changes_but_give_no_answers():
    idle = IdleEnvs(SerialEnvManager([Shop]))
    assert idle.state_dict() is None
    idle.set_attr("luck", 2.0)  # which only reset() defines
    with pytest.raises(UsageError, match="an attribute 'lukc'"):
        idle.set_attr("lukc", 2.0)
    with pytest.raises(UsageError, match=r"cannot read get_attr.*env\.info_keys"):
        idle.get_attr("level")
    levels = idle.call("promote")
    for read in (sum, len, lambda results: results[0], lambda results: results == [1]):
        with pytest.raises(UsageError, match="cannot read the result of call"):
            read(levels)

    resumed = IdleEnvs(copies := SerialEnvManager([Shop]))
    resumed.load_state_dict(idle.state_dict())
    assert [each.name for each in resumed.changes.since(0)] == ["luck", "promote"]
    assert copies.get_attr("level") == [1]
