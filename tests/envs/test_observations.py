"""Observations that are not in their space, from every manager and in `act`."""

import re
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

import rlpipe
from rlpipe import RunError, UsageError
from rlpipe.envs import SerialEnvManager, SubprocessEnvManager, VectorEnvManager
from tests.envs.helpers import trajectory
from tests.envs.unruly import Liar
from tests.kit import settings
from tests.toys import Counter

VECTOR, BYTES, FIVE = spaces.Box(-1, 1, (4,)), spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(5)
NESTED = spaces.Dict(a=spaces.Tuple([VECTOR, FIVE]))
ZEROS = np.zeros(4, np.float32)

BAD = {
    "shape": (VECTOR, ZEROS, np.float32([9]), "has shape (1,) instead of (4,): [9.]", VECTOR),
    "none": (VECTOR, ZEROS, None, "is not an array of numbers: None", VECTOR),
    "nan": (VECTOR, ZEROS, np.float32([0, np.nan, 0, 0]), "is NaN or infinite: [ 0. nan  0.  0.]", VECTOR),
    "fraction": (BYTES, [0, 0], np.array([1, 0.5]), "holds 0.5, which uint8 cannot store", BYTES),
    "overflow": (BYTES, [0, 0], np.array([1, 300]), "holds 300, which uint8 cannot store", BYTES),
    "above": (FIVE, 0, 7, "is 7", FIVE),
    "below": (spaces.Discrete(5, start=1), 1, 0, "is 0", "Discrete(5, start=1)"),
    "between": (FIVE, 0, 1.5, "holds 1.5, which int64 cannot store", FIVE),
    "multi": (spaces.MultiDiscrete([2, 9]), [0, 8], [2, 0], "is [2 0]", "MultiDiscrete([2 9])"),
    "binary": (spaces.MultiBinary(2), [0, 1], [0, 2], "is [0 2]", "MultiBinary(2)"),
    "part shape": (NESTED, {"a": (ZEROS, 0)}, {"a": (ZEROS[:1], 0)}, "part ['a'][0] has shape (1,)", VECTOR),
    "part value": (NESTED, {"a": (ZEROS, 0)}, {"a": (ZEROS, 5)}, "part ['a'][1] is 5", FIVE),
    "no part": (NESTED, {"a": (ZEROS, 0)}, {"b": 0}, "lacks the part 'a'", NESTED),
}


gymnasium.register("Liar-v0", lambda case: Liar(*BAD[case][:2]), disable_env_checker=True)


class LiarVector(VectorEnv):
    """A native vector env, whose batch is `bad` at step 60."""

    def __init__(self, space, bad, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = space, Counter.action_space
        self.good, self.bad = batch_space(space, num_envs).sample(), bad

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.good, {}

    def step(self, actions):
        self.count += 1
        return self.bad if self.count == 60 else self.good, np.zeros(2), *np.zeros((2, 2), bool), {}


def pair(case, at, **more):
    space, good, bad = BAD[case][:3]
    return [partial(Liar, space, good, **more), partial(Liar, space, good, bad, at, **more)]


def message(case, when):
    return f"Env 1 of the env, {when}, .*{re.escape(BAD[case][3])}.* its space is {re.escape(str(BAD[case][4]))}"


@pytest.mark.parametrize("case", BAD)
def test_an_error_has_the_env_the_step_the_value_and_the_space(case):
    with pytest.raises(RunError, match=message(case, "at step 60")):
        trajectory(SerialEnvManager(pair(case, 60)), 60)
    with pytest.raises(RunError, match=message(case, "at step 3")):  # from the reset that follows an episode
        trajectory(SerialEnvManager(pair(case, 4, length=3, terminates=True)), 3)
    with pytest.raises((UsageError, RunError), match=message(case, "at reset")):
        trajectory(SerialEnvManager(pair(case, 0)), 0)


@pytest.mark.parametrize("case", ["shape", "part value"])
def test_workers_are_checked_too(case):
    with pytest.raises(RunError, match=message(case, "at step 60")):
        trajectory(SubprocessEnvManager(pair(case, 60), {"workers": 1}), 60)


@pytest.mark.parametrize(
    ("space", "bad", "expected"),
    [
        (VECTOR, np.zeros((2, 1)), r"The vector env .* step 60, .* shape \(2, 1\) instead of \(2, 4\)"),
        (VECTOR, np.zeros((1, 4)), r"The vector env .* step 60, .* shape \(1, 4\) instead of \(2, 4\)"),
        (BYTES, np.array([[0, 0], [0, 0.5]]), "Env 1 .* step 60, .* holds 0.5"),
        (spaces.Dict(a=FIVE), {"a": np.array([0, 7])}, r"Env 1 .* step 60, .* \['a'\] is 7"),
    ],
)
def test_a_native_vector_env_is_checked_too(space, bad, expected):
    with pytest.raises(RunError, match=expected):
        trajectory(VectorEnvManager(partial(LiarVector, space, bad), 2), 60)


def test_a_vector_envs_final_observation_is_checked_too():
    envs = VectorEnvManager(lambda n: SyncVectorEnv(pair("shape", 3, length=3), autoreset_mode="SameStep"), 2)
    with pytest.raises(RunError, match=message("shape", "at step 3")):
        trajectory(envs, 3)


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (VECTOR, np.full(4, 1.5), [1.5] * 4),
        (VECTOR, np.array([[1, 0, 0, 0]]), [1, 0, 0, 0]),
        (spaces.Box(0, 1, (1,)), 0.5, [0.5]),
        (BYTES, np.array([3.0, 255.0]), [3, 255]),
        (FIVE, np.float32(4), [0, 0, 0, 0, 1]),
    ],
)
def test_what_is_stored_without_loss_is_no_error(space, value, expected):
    _, steps = trajectory(SerialEnvManager([partial(Liar, space, space.sample(), value, 1)]), 1)
    assert steps[0].obs.tolist() == [expected]


def test_only_a_terminal_observation_may_lie_outside_a_discrete_space():
    assert trajectory(SerialEnvManager(pair("above", 3, length=3, terminates=True)), 3)[1][-1].terminated.all()
    with pytest.raises(RunError, match=message("above", "at step 3")):  # a target bootstraps from this one
        trajectory(SerialEnvManager(pair("above", 3, length=3)), 3)


@pytest.mark.parametrize("case", ["nan", "above", "fraction", "part value"])
def test_act_refuses_what_training_would(case):
    overrides = {"env.env_id": "Liar-v0", "env.kwargs.case": case, "policy.eval.evaluator.eval_freq": 0}
    policy = rlpipe.load_policy(rlpipe.train(settings("dqn", overrides), steps=8))
    assert policy.act(BAD[case][1]) in (0, 1)
    with pytest.raises(UsageError, match=rf"act\(\) got .*{re.escape(BAD[case][3])}"):
        policy.act(BAD[case][2])


class LateMask(Liar):
    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.int8([1, 0])}


@pytest.mark.parametrize("manager", [SerialEnvManager, lambda fns: VectorEnvManager(lambda n: SyncVectorEnv(fns), 1)])
@pytest.mark.parametrize(("space", "good"), [(VECTOR, ZEROS), (FIVE, 0), (NESTED, {"a": (ZEROS, 0)})])
def test_a_mask_that_only_step_gives_is_refused(manager, space, good):
    with pytest.raises(UsageError, match="add it to that of reset"):
        trajectory(manager([partial(LateMask, space, good)]), 1)


def test_a_mask_that_the_observation_space_lacks_is_refused():
    envs = SerialEnvManager([partial(Liar, spaces.Dict(a=FIVE), {"a": 0}, {"a": 0, "action_mask": [1, 0]}, 1)])
    with closing(envs), pytest.raises(UsageError, match="action_mask in an observation, but not in its observation_sp"):
        trajectory(envs, 1)
