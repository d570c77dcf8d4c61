"""`check_env` finds each fault in an env that has only that one."""

import numpy as np
import pytest

import rlpipe
from rlpipe.cli import main
from tests.shop import Masked, Shop, Talking


def spoilt(change):
    class Spoilt(Shop):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            results = {"obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated}
            return *(results | change(self, obs)).values(), info

    return Spoilt


class Stale(Shop):
    def reset(self, **options):
        obs, info = super().reset(**options)
        self.shown = obs + np.float32([0, self.np_random.uniform(0, 0.1), 0])
        return self.shown, info

    def step(self, action):
        return self.shown, *super().step(action)[1:]


class Remembers(Shop):
    def reset(self, **options):
        self.level = 1 - self.level * 0.99
        return super().reset(**options)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("env", [Shop, Masked, "CartPole-v1", "Pendulum-v1", "Taxi-v4", "ALE/Breakout-v5"])
def test_a_sound_env_has_no_finding(env):
    limit = {"env.kwargs.max_episode_steps": 40}
    report = rlpipe.check_env(env, seconds=0.3, overrides=limit)
    assert report.errors == [] and [each for each in report.warnings if "Every reward" not in each] == []
    assert report.steps_per_second > 0 and "steps/s" in str(report)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (spoilt(lambda env, obs: {"obs": obs + np.float32([0, 200, 0])}), ["obs[1] was 200, outside its bounds"]),
        (spoilt(lambda env, obs: {"obs": obs - np.float32([0, 200, 0])}), ["obs[1] was -200"]),
        (spoilt(lambda env, obs: {"reward": 1e4}), []),
        (Stale, ["never changed after reset()"]),
        (spoilt(lambda env, obs: {"reward": 0}), ["Every reward was 0"]),
        (spoilt(lambda env, obs: {"truncated": False, "obs": obs.clip(-9, 9)}), ["No episode ended"]),
        (spoilt(lambda env, obs: {"truncated": False, "terminated": env.time == 5}), ["after exactly 5 steps"]),
        (spoilt(lambda env, obs: {"reward": np.random.rand()}), ["ignores its seed"]),
        (Remembers, ["A resume would start new episodes"]),
    ],
)
def test_what_would_harm_learning_is_a_warning(env, expected):
    report = rlpipe.check_env(env, seconds=0.1)
    assert report.errors == [] and len(report.warnings) == len(expected)
    assert all(part in warning for part, warning in zip(expected, report.warnings, strict=True))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (spoilt(lambda env, obs: {"obs": obs * np.nan}), "NaN"),
        (spoilt(lambda env, obs: {"reward": np.inf}), "infinite"),
        (spoilt(lambda env, obs: {"obs": obs[:2]}), "shape (2,)"),
        (spoilt(lambda env, obs: 1 / 0), "ZeroDivisionError"),
        (Talking, "env.obs_keys"),
    ],
)
def test_what_would_stop_a_run_is_an_error(env, expected):
    [error] = rlpipe.check_env(env, seconds=0.1).errors
    assert expected in error


def test_the_command_exits_with_1_on_an_error(capsys):
    assert main(["check", "tests.shop:Talking", "--seconds", "0.1"]) == 1
    assert main(["check", "tests.shop:Talking", "--seconds", "0.1", "--set", "env.obs_keys=[numbers]"]) == 0
    assert "Nothing was found" in capsys.readouterr().out
    assert main(["check", "tests.envs.batched:BatchedCounters-v0", "--seconds", "0.1"]) == 0
