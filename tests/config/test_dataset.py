"""The env that a run takes from the specs in a Minari dataset."""

from contextlib import closing

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from minari.data_collector import EpisodeBuffer

from rlpipe import UsageError
from rlpipe.config import compile_config
from rlpipe.envs.factory import make_env
from tests.toys import Counter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


class Pay(gymnasium.RewardWrapper):
    def __init__(self, env, rate=1):
        super().__init__(env)
        self.rate = rate

    def reward(self, reward):
        return self.rate * reward


class RecordedPay(Pay, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env, rate=1):
        gymnasium.utils.RecordConstructorArgs.__init__(self, rate=rate)
        Pay.__init__(self, env, rate)


class Double(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def tenfold():
    return Pay(Counter(), 10)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    wrapper = WrapperSpec("RecordedPay", f"{__name__}:RecordedPay", {"rate": 10})
    for spec in (
        EnvSpec("ByEntryPoint-v0", f"{__name__}:tenfold"),
        EnvSpec("ByRegistration-v0", "tests.toys:Counter", additional_wrappers=(wrapper,)),
    ):
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)


def recorded_in(env, **options):
    observations, actions = np.stack([env.reset(seed=0)[0]] * 2), np.array([env.action_space.sample()])
    flags = {"terminations": [True], "truncations": [False]}
    episode = EpisodeBuffer(observations=observations, actions=actions, rewards=[1.0], **flags)
    minari.create_dataset_from_buffers("data-v0", [episode], env=env, **options)


def env_section(algo="bc", **env):
    return compile_config({"env": env, "policy": {"type": algo, "dataset": "data-v0"}}).env


def first_reward(**env):
    with closing(make_env(env_section(**env))) as made:
        made.reset(seed=0)
        return made.step(0)[1]


@pytest.mark.parametrize("env_id", ["ByEntryPoint-v0", "ByRegistration-v0"])
@pytest.mark.parametrize(
    ("wrap", "reward"), [(lambda env: env, 10), (lambda env: RecordedPay(env, 3), 30), (Double, 20)]
)
def test_each_wrapper_is_applied_once(env_id, wrap, reward):
    recorded_in(wrap(gymnasium.make(env_id)))
    assert first_reward() == first_reward(env_id=env_id) == reward


def test_a_wrapper_whose_arguments_were_not_recorded_is_refused_until_the_env_is_given(caplog):
    recorded_in(Pay(gymnasium.make("CartPole-v1"), 100))
    with pytest.raises(UsageError, match=r"Pay, but does not hold its arguments; give the env with --env"):
        env_section()
    assert first_reward(wrappers=[{f"{__name__}:Pay": {"rate": 100}}]) == 100
    assert first_reward(env_id="CartPole-v1") == 1 and "without the dataset's wrappers" in caplog.text


@pytest.mark.parametrize("env", [{}, {"env_id": "Pendulum-v1"}])
@pytest.mark.parametrize(("algo", "gravity"), [("sac", 9), ("iql", 2)])
def test_the_evaluation_env_is_never_collected_in(algo, gravity, env):
    recorded_in(gymnasium.make("Pendulum-v1", g=9), eval_env=gymnasium.make("Pendulum-v1", g=2))
    assert env_section(algo, **env).kwargs["g"] == gravity
