"""Hindsight replay: which goals it gives, what it pays for them, and what it refuses."""

from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpipe
from rlpipe import UsageError
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.data.batch import to_arrays
from rlpipe.data.buffer.middleware import PriorityReplay
from rlpipe.envs.goals import GoalTask
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.observations import observation_codec
from rlpipe.framework.middleware import HindsightReplay
from tests.framework.resuming import ALGORITHMS, config
from tests.framework.router.helpers import LOOPBACK
from tests.goals import FourBits, goal_space

HER = {**ALGORITHMS["dqn-hindsight"], "max_env_step": 96, "snapshot.every_seconds": None}


class Count:
    """The state is 100 times the episode's number, plus its step. The reward is the goal's distance, negated."""

    observation_space = goal_space(spaces.Box(-1, 1e6, (1,)))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal - desired_goal)[:, 0]


class Ending(Count):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal[0] == desired_goal[0]


def steps(states, ended, streams=None):
    """One step of each of several streams, whose real goal is -1."""
    state = np.array(states, np.float32).reshape(1, -1, 1)
    obs, next_obs = (Batch(observation=x, achieved_goal=x, desired_goal=0 * x - 1) for x in (state, state + 1))
    zeros = np.zeros((1, len(states)), np.int64)
    flags = {"terminated": zeros > 0, "truncated": np.array([ended], bool)}
    stream = np.array([range(len(states)) if streams is None else streams])
    return Batch(obs=obs, next_obs=next_obs, action=zeros, reward=state[..., 0] + 2, stream=stream, **flags)


def one_episode(env=None, length=4, ends=True, **options):
    buffer = ReplayBuffer(50)
    buffer.use(HindsightReplay(buffer, env or Count(), **options))
    for step in range(length):
        buffer.push(steps([step], [ends and step == length - 1]))
    return buffer


def pairs(batch):
    return list(zip(batch.obs.observation[:, 0].tolist(), batch.obs.desired_goal[:, 0].tolist(), strict=True))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("strategy", ["future", "final"])
@pytest.mark.parametrize("size", [7, 40])
def test_in_a_ring_that_wraps_each_goal_was_reached_later_in_its_episode(size, strategy, on_device):
    rng, buffer = np.random.default_rng(0), ReplayBuffer(size)
    view = buffer.view().use(HindsightReplay(buffer, Ending(), strategy, ratio=1))
    states, episodes, last = np.array([0, 100, 200]), 3, {}
    for _ in range(200):
        ended = (rng.random(3) < [0.5, 0.2, 0.02]) | (states % 100 == 60)
        pushed = steps(states, ended)
        buffer.push(pushed.map(torch.as_tensor) if on_device else pushed)
        states += 1
        for env in np.flatnonzero(ended):
            last[states[env] // 100], states[env], episodes = states[env], 100 * episodes, episodes + 1
        batch = to_arrays(view.sample(len(buffer)))
        assert np.array_equal(batch.obs.desired_goal, batch.next_obs.desired_goal)
        for (state, goal), reward, terminated in zip(pairs(batch), batch.reward, batch.terminated, strict=True):
            end = last.get(state // 100)
            assert goal == -1 if end is None else goal == end if strategy == "final" else state < goal <= end
            assert (reward, terminated) == (state + 1 - goal, state + 1 == goal)
    stored = to_arrays(buffer.sample(size))
    assert (stored.next_obs.desired_goal == -1).all() and (stored.obs.desired_goal == -1).all()
    assert np.array_equal(stored.reward, stored.obs.observation[:, 0] + 2) and not stored.terminated.any()


def test_future_goals_are_equally_likely_and_the_rest_keep_their_own():
    buffer = one_episode(length=3, ratio=0.6)
    found = Counter(pair for _ in range(2000) for pair in pairs(buffer.sample(3)))
    expected = {(0, 1): 0.2, (0, 2): 0.2, (0, 3): 0.2, (1, 2): 0.3, (1, 3): 0.3, (2, 3): 0.6}
    expected |= {(0, -1): 0.4, (1, -1): 0.4, (2, -1): 0.4}
    assert {pair: count / 2000 for pair, count in found.items()} == pytest.approx(expected, abs=0.04)


def test_an_episode_ends_where_its_observations_stop_following_each_other():
    buffer = one_episode(length=2, ends=False, strategy="final", ratio=1)
    buffer.push(steps([100], [True]))
    assert sorted(pairs(buffer.sample(3))) == [(0, 2), (1, 2), (100, 101)]


def test_an_ending_at_the_old_goal_is_undone_and_a_fall_is_kept():
    class Arriving(Count):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            return achieved_goal[0] == 1 and desired_goal[0] == -1

    class Unfinished(Count):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            raise NotImplementedError

    for env, expected in (Arriving(), [False, True, False]), (Count(), [True, True, False]), (Unfinished(), [1, 1, 0]):
        buffer = ReplayBuffer(3)
        buffer.use(HindsightReplay(buffer, env, ratio=1))
        buffer.push(Batch(steps([0, 100, 200], [True] * 3), terminated=np.array([[True, True, False]])))
        assert buffer.take(np.arange(3)).terminated.tolist() == expected


def test_success_at_the_old_goal_is_withheld_from_the_env():
    class Stale(Count):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            return info["is_success"]

    buffer = ReplayBuffer(1)
    buffer.use(HindsightReplay(buffer, Stale(), ratio=1))
    buffer.push(Batch(steps([0], [True]), info=Batch(is_success=np.zeros((1, 1)))))
    with pytest.raises(UsageError, match=r"is_success.*from the two goals"):
        buffer.sample(1)


def test_the_env_gets_each_rows_info_and_a_missing_key_is_named():
    class Costly(Count):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return np.array([each["cost"] for each in info])

    buffer = ReplayBuffer(9)
    buffer.use(HindsightReplay(buffer, Costly(), ratio=0.5))
    buffer.push(Batch(steps(range(9), [True] * 9), info=Batch(cost=np.arange(2.0, 11)[None])))
    batch = buffer.sample(9)
    assert np.array_equal(batch.reward, batch.row + 2) and 0 < (batch.obs.desired_goal > 0).sum() < 9
    with pytest.raises(UsageError, match=r"'cost'.*env\.info_keys"):
        one_episode(Costly()).sample(2)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.Box(0, 9, (), np.float64),
        spaces.Box(0, 9, (2, 3), np.uint8),
        spaces.Box(0, 255, (6, 7), np.uint8),
        spaces.Box(0, 255, (6, 7, 3), np.uint8),
        spaces.Box(0, 255, (2, 6, 7, 3), np.uint8),
        spaces.Box(0, 1, (3, 6, 7)),
    ],
    ids=str,
)
def test_the_env_gets_goals_as_it_made_them(space):
    class Judge:
        observation_space = goal_space(space)

        def compute_reward(self, achieved_goal, desired_goal, info):
            np.testing.assert_array_equal(achieved_goal, goals, strict=True)
            np.testing.assert_array_equal(desired_goal, goals[::-1], strict=True)
            return np.arange(5)

    space.seed(0)
    goals = np.stack([space.sample() for _ in range(5)])
    encoded = observation_codec(space).encode(goals)
    assert GoalTask(Judge()).rewards(encoded, encoded[::-1], [{}] * 5).tolist() == [0, 1, 2, 3, 4]


def test_rewards_that_the_env_would_not_compute_are_refused():
    with pytest.raises(UsageError, match=r"FourBits's compute_reward gives -1\.0 for a step that recorded -2\.0"):
        rlpipe.train(config(HER), env=lambda: gymnasium.wrappers.TransformReward(FourBits(), lambda reward: 2 * reward))


class Field(Count, gymnasium.Env):
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {key: np.float32([30]) for key in self.observation_space}, {}


@pytest.mark.parametrize("space", [None, goal_space(spaces.Box(-0.02, 2e4, (1,)))], ids=["same bounds", "new bounds"])
def test_a_wrapper_that_scales_goals_is_refused(space):
    def replay_for(change):
        def make():
            return gymnasium.wrappers.TransformObservation(Field(), change, space)

        return HindsightReplay.for_env(ReplayBuffer(9), EnvSettings.parse({"env_id": make}, "env"))

    with pytest.raises(UsageError, match="A wrapper changes the goals"):
        replay_for(lambda obs: {key: value / 50 for key, value in obs.items()})
    if space is None:
        assert isinstance(replay_for(lambda obs: {**obs, "observation": obs["observation"] / 50}), HindsightReplay)


def test_an_episode_that_never_ends_gives_a_warning(caplog, monkeypatch):
    monkeypatch.setattr("rlpipe.policy.hindsight._PATIENCE", 3)
    for ends, warnings in (True, 0), (False, 1):
        buffer = one_episode(ends=ends)
        for _ in range(9):
            buffer.sample(2)
        assert caplog.text.count("give Count a time limit") == warnings


class Unpaid(FourBits):
    compute_reward = None


class Uneven(FourBits):
    def __init__(self):
        super().__init__()
        self.observation_space["achieved_goal"] = spaces.Box(0, 1, (4,))
        self.observation_space["desired_goal"] = spaces.Box(0, 1, (4,), np.int64)


def many(num_envs):
    return gymnasium.vector.SyncVectorEnv([FourBits] * num_envs)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"policy.nstep": 2}, "her .*nstep"),
        ({"policy.priority": True}, "her .*priority"),
        ({"env.env_id": "CartPole-v1"}, "needs Dict observations.*CartPole-v1"),
        ({"env.obs_keys": ["observation", "desired_goal"]}, "env.obs_keys"),
        ({"env.env_id": f"{__name__}:Unpaid"}, "Unpaid a method compute_reward"),
        ({"env.env_id": f"{__name__}:Uneven"}, "in the same space"),
        ({"env.env_id": f"{__name__}:many"}, "policy.her needs a single env"),
        ({"env.wrappers": ["FlattenObservation"]}, "remove the wrapper"),
        ({"env.wrappers": [{"FrameStackObservation": {"stack_size": 2}}]}, "remove the wrapper"),
        ({"policy.other.hindsight.strategy": "episode"}, "future"),
    ],
)
def test_what_cannot_be_right_is_refused_before_a_folder_is_made(changes, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(config(HER, changes), out="run")
    assert not Path("run").exists()


def test_a_buffer_that_is_put_together_by_hand_is_refused_too():
    class OneAtATime(Count):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -np.linalg.norm(achieved_goal - desired_goal)

    class Branching(Count):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 0 if achieved_goal == desired_goal else -1

    with pytest.raises(UsageError, match=r"raised ValueError.*a batch of goals"):
        one_episode(Branching()).sample(2)
    with pytest.raises(UsageError, match="got 2 goals at once"):
        one_episode(OneAtATime()).sample(2)
    with pytest.raises(UsageError, match="nstep"):
        one_episode().sample(2, nstep=2)
    with pytest.raises(UsageError, match="priority"):
        (buffer := one_episode()).use(PriorityReplay(buffer)).sample(2)


@pytest.mark.slow
def test_a_learner_relabels_the_episodes_of_its_collectors(caplog):
    run = rlpipe.train(config(HER), steps=640, collectors=2, address=LOOPBACK)
    assert run.summary["train_iter"] > 0 and "compute_" not in caplog.text
    assert any("episode_info/is_success" in row for row in run.metrics)
