"""Defaults that depend on the observations, the actions and the budget."""

import pytest

import rlpipe
from rlpipe.config import compile_config, load_config
from rlpipe.config.stored import read_config
from rlpipe.policy import DQNPolicy
from rlpipe.policy.algorithms.dqn import DQNLearnSettings, DQNSettings
from rlpipe.tools.report.groups import labels_of, read_groups
from rlpipe.utils.dotted import lookup
from tests.kit import settings

IMAGES = {"policy.model.obs_shape": [3, 8, 8], "policy.model.action_shape": 2}
CARTPOLE = {"env.env_id": "CartPole-v1"}


@pytest.mark.parametrize(
    ("algo", "given", "key", "expected"),
    [
        ("ppo", CARTPOLE, "model.activation", "tanh"),
        ("ppo", CARTPOLE | {"policy.model.activation": "relu"}, "model.activation", "relu"),
        ("ppo", IMAGES, "model.activation", "relu"),
        ("ppo", IMAGES, "model.normalize_obs", False),
        ("ppo", IMAGES | {"policy.model.obs_shape": 4}, "model.normalize_obs", True),
        ("ppo", CARTPOLE, "learn.entropy_weight", 0.01),
        ("ppo", CARTPOLE, "learn.learning_rate", 0.002),
        ("ppo", {"env.env_id": "Pendulum-v1"}, "learn.entropy_weight", 0),
        ("ppo", CARTPOLE, "learn.lr_schedule", "constant"),
        ("ppo", CARTPOLE | {"max_env_step": 500}, "learn.lr_schedule", "linear"),
        ("dqn", CARTPOLE, "other.eps.decay", 10_000),
        ("dqn", CARTPOLE | {"max_env_step": 500}, "other.eps.decay", 100),
        ("dqn", CARTPOLE | {"policy.model.head_hidden_size": None}, "model.head_hidden_size", None),
    ],
)
def test_a_key_that_is_left_out_suits_the_problem(algo, given, key, expected):
    assert lookup(compile_config(load_config({"policy": {"type": algo}}, given)).policy, key) == expected


def test_di_engines_configs_get_none_of_them():
    main = {"max_env_step": 500, "policy": {"model": {"obs_shape": 4, "action_shape": 2}}}
    policy = compile_config(main, {"policy": {"type": "dqn"}}).policy
    assert (policy.reward_norm, policy.model.normalize_obs, policy.model.activation) == (False, False, "relu")
    assert (policy.learn.lr_schedule, policy.learn.learning_rate, policy.other.eps.decay) == ("constant", 1e-3, 10_000)


class SlowLearnSettings(DQNLearnSettings):
    learning_rate: float = 1e-5


class Slow(DQNPolicy):
    class Settings(DQNSettings):
        learn: SlowLearnSettings = SlowLearnSettings()


def test_a_subclass_that_declares_a_key_again_keeps_its_own_default():
    learn = compile_config(load_config({"policy": {"type": Slow}}, CARTPOLE)).policy.learn
    assert (learn.learning_rate, learn.batch_size) == (1e-5, 128)


def test_a_resumed_run_keeps_what_it_began_with():
    config = settings("dqn")
    config.policy.pop("other", None)
    rlpipe.train(config, steps=40, out="run", overrides={"policy.model.head_hidden_size": None})
    policy = read_config(rlpipe.train(config, steps=80, out="run", resume=True))["policy"]
    assert (policy["other"]["eps"]["decay"], policy["model"]["head_hidden_size"]) == (8, None)


@pytest.mark.parametrize(("model", "expected"), [({}, True), ({"v_min": 0, "v_max": 100}, False)])
def test_a_range_for_c51_is_in_the_envs_units(model, expected):
    config = load_config({"policy": {"type": "c51", "model": model}}, CARTPOLE)
    assert compile_config(config).policy.reward_norm is expected


def test_a_reports_labels_leave_out_defaults_that_follow_the_problem():
    for algo in ("dqn", "sac"):
        config = {"policy": {"type": algo, "eval": {"evaluator": {"eval_freq": 0}}}}
        rlpipe.train(config, env="CartPole-v1" if algo == "dqn" else "Pendulum-v1", steps=16, out=f"runs/{algo}")
    assert labels_of(read_groups(["runs/dqn", "runs/sac"])) == [
        "env_id CartPole-v1, policy.type dqn",
        "env_id Pendulum-v1, policy.type sac",
    ]
