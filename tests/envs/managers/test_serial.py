import gymnasium
import numpy as np
import pytest

from rlpipe import RunError, UsageError
from rlpipe.envs import SerialEnvManager
from rlpipe.utils.seeding import integer_seeds, seed_sequence
from tests.toys import Counter


def play(env_fn, steps):
    envs = SerialEnvManager(env_fn)
    envs.reset(range(envs.num_envs))
    return [envs.step(np.zeros(envs.num_envs, int)) for _ in range(steps)]


def test_an_episodes_end_gives_its_final_observation_and_the_next_ones_first():
    steps = play([lambda: Counter(2, terminates=True), lambda: Counter(3)], 4)
    assert [step.next_obs[:, 0].tolist() for step in steps] == [[1, 1], [2, 2], [1, 3], [2, 1]]
    assert [step.obs[:, 0].tolist() for step in steps] == [[1, 1], [0, 2], [1, 0], [0, 1]]
    assert [step.terminated.tolist() for step in steps] == [[0, 0], [1, 0], [0, 0], [1, 0]]
    assert [step.truncated.tolist() for step in steps] == [[0, 0], [0, 0], [0, 1], [0, 0]]
    assert [step.episodes for step in steps] == [{}, {0: (2, 2, {})}, {1: (3, 3, {})}, {0: (2, 2, {})}]


def test_two_seeds_give_eight_different_first_observations_and_one_seed_repeats_them():
    envs = SerialEnvManager([lambda: gymnasium.make("CartPole-v1")] * 4)
    first, second, again = (envs.reset(integer_seeds(seed_sequence(seed, "collect"), 4)) for seed in (0, 1, 0))
    assert len(np.unique([*first, *second], axis=0)) == 8
    assert first.tolist() == again.tolist()


def test_envs_are_made_on_first_use_and_closed_once():
    events = []

    class Noting(Counter):
        def __init__(self):
            super().__init__()
            events.append("make")

        def close(self):
            events.append("close")

    envs = SerialEnvManager([Noting] * 2)
    assert events == []
    envs.reset([0, 1])
    envs.close()
    envs.close()
    assert events == ["make", "make", "close", "close"]


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (lambda: (np.float32([np.nan]), 0), "an observation that is NaN"),
        (lambda: (np.float32([0]), np.inf), "a reward that is NaN or infinite"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_failing_env_is_named(outcome, message):
    class Failing(Counter):
        def step(self, action):
            return *outcome(), False, False, {}

    with pytest.raises(RunError, match=f"Env 1 .*{message}"):
        play([Counter, Failing, Counter], 1)


def test_bad_factories_are_explained():
    env, wide = Counter(), Counter()
    wide.observe = lambda: np.zeros(2)
    for env_fn, message in [
        (Counter, "list of functions"),
        ([env], "list of functions"),
        ([lambda: env] * 2, "the same env"),
        ([lambda: "CartPole-v1"], "gymnasium.Env"),
        ([lambda: wide], "make the two agree"),
    ]:
        with pytest.raises(UsageError, match=message):
            play(env_fn, 0)


def test_making_an_env_takes_no_look_at_the_others():
    looks = []

    class Watched(Counter):
        @property
        def unwrapped(self):
            looks.append(self)
            return self

    play([Watched] * 100, 0)
    assert looks.count(looks[0]) < 20
