"""Replaying the episodes under way, which must not repeat actions on an env that does not repeat itself."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlpipe.envs import SerialEnvManager
from tests.toys import Counter


class Device(Counter):
    """Counts its orders. At step `at`, its observation or its reward is off."""

    def __init__(self, what=None, at=None, nested=False):
        super().__init__(100)
        self.what, self.at, self.nested, self.orders = what, at, nested, 0
        if nested:
            self.observation_space = spaces.Dict(count=self.observation_space)

    def step(self, action):
        self.orders += 1
        obs, reward, *rest = super().step(action)
        return obs, reward + (self.what == "reward" and self.count == self.at), *rest

    def observe(self):
        obs = super().observe() + (self.what == "obs" and self.count == self.at)
        return {"count": obs} if self.nested else obs


def replay_on(env, nested=False):
    """What `replay` says of 10 steps that an undisturbed device took."""
    envs = SerialEnvManager([lambda: Device(nested=nested)])
    envs.reset([0])
    obs = [envs.step(np.zeros(1, int)).obs for _ in range(10)][-1]
    return SerialEnvManager([lambda: env]).replay(envs.state_dict(), obs)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("what", "at"), [("obs", 0), ("obs", 3), ("reward", 3)])
def test_no_action_follows_the_first_difference(what, at, nested):
    assert "does not repeat itself" in replay_on(device := Device(what, at, nested), nested)
    assert device.orders == at


def test_an_env_that_declares_so_is_never_replayed():
    assert replay_on(device := Device()) is None and device.orders == 10
    device = Device()
    device.replayable = False
    assert "replayable = False" in replay_on(gymnasium.Wrapper(device))
    assert device.orders == 0
