"""A manager's options, and making one from a config."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from rlpipe import UsageError
from rlpipe.envs import (
    EnvOptions,
    SerialEnvManager,
    SubprocessEnvManager,
    VectorEnvManager,
    configure_manager,
    make_manager,
)
from rlpipe.framework.middleware import StepCollector
from tests.kit import build, run
from tests.shop import Shop, Talking

MANAGERS = {
    "serial": lambda make: SerialEnvManager([make] * 2),
    "subprocess": lambda make: SubprocessEnvManager([make] * 2, {"workers": 1}),
    "vector": lambda make: VectorEnvManager(lambda count: SyncVectorEnv([make] * count), 2),
}


@pytest.mark.parametrize("kind", MANAGERS)
def test_a_collector_gives_a_scripts_manager_the_configs_options(kind):
    cfg, policy = build("ppo", {"env.env_id": Talking, "env.obs_keys": ["numbers"], "env.info_keys": {"cost": "sum"}})
    rollout = run(StepCollector(cfg, policy.collect_mode, MANAGERS[kind](Talking)))[0].trajectories
    assert list(rollout.obs.keys()) == ["numbers"]
    assert rollout.info.cost[:, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("kind", MANAGERS)
def test_envs_that_were_used_before_are_made_anew_with_their_changes(kind):
    with closing(MANAGERS[kind](Shop)) as envs:
        envs.set_attr("price", 4.0)
        assert configure_manager(envs, {"info_keys": {"cost": "sum"}}) is envs
        assert envs.reset([0, 1])[:, 0].tolist() == [4, 4]
        assert envs.step(np.ones(2, int)).info["cost"].tolist() == [1, 1]


def test_equal_options_leave_the_envs_alone():
    envs = make_manager({"env_id": Shop, "info_keys": {"cost": "sum"}}, 1)
    envs.reset([0])
    envs.step(np.ones(1, int))
    configure_manager(envs, {"info_keys": {"cost": "sum"}})
    assert envs.step(np.ones(1, int)).info["cost"].tolist() == [2]


def test_options_that_the_config_would_replace_are_refused():
    assert not configure_manager(SerialEnvManager([Shop]), {"mask_method": False}).options.mask_method
    with pytest.raises(UsageError, match="set these keys in the config"):
        configure_manager(SerialEnvManager([Shop], options=EnvOptions(info_keys={"cost": "sum"})), {})


def test_make_manager_follows_the_section_for_collecting_or_for_evaluation():
    section = {"env_id": Shop, "kwargs": {"price": 2}, "eval_env_id": partial(Shop, 9), "collector_env_num": 3}
    assert make_manager(section).get_attr("price") == [2, 2, 2]
    assert make_manager(section | {"n_evaluator_episode": 2}, evaluation=True).get_attr("price") == [9, 9]
    with pytest.raises(UsageError, match="count is 0"):
        make_manager(section, 0)


@pytest.mark.parametrize("kind", MANAGERS)
def test_a_wrong_number_of_seeds_or_actions_is_refused(kind):
    with closing(MANAGERS[kind](Shop)) as envs:
        with pytest.raises(UsageError, match="a seed for each of the 2 envs"):
            envs.reset([0])
        with pytest.raises(UsageError, match="call reset before step"):
            envs.step(np.ones(2, int))
        envs.reset([0, 1])
        with pytest.raises(UsageError, match=r"2 rows of actions, but got shape \(1,\)"):
            envs.step(np.ones(1, int))
