"""Weights files, and acting from them."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import RunError, UsageError
from rlpipe.data import Batch
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import middleware as mw
from rlpipe.model import VAC
from rlpipe.policy import PPOPolicy
from rlpipe.run.tensorfile import read_tensors
from rlpipe.run.weights import load_weights, save_weights
from tests.kit import build, run, same_weights, settings

PATH = Path("w.safetensors")
WEIGHTS = {"a": torch.tensor([1.0, 2.0]), "count": torch.tensor(3)}


def test_weights_and_header_come_back():
    save_weights(PATH, WEIGHTS, {"note": "x"})
    weights, header = read_tensors(PATH)
    assert same_weights(weights, WEIGHTS)
    assert header.pop("seal") and header == {"format": 2, "note": "x"}
    assert list(Path().iterdir()) == [PATH]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-3], lambda data: data[:-1] + b"\x01", lambda d: d.replace(b"note", b"nota")],
)
def test_a_damaged_file_is_refused(damage):
    save_weights(PATH, WEIGHTS, {"note": "x"})
    PATH.write_bytes(damage(PATH.read_bytes()))
    with pytest.raises(UsageError, match="is damaged"):
        read_tensors(PATH)


def test_a_newer_format_asks_for_an_upgrade():
    save_weights(PATH, WEIGHTS, {"format": 99})
    with pytest.raises(UsageError, match=r"format 99.*upgrade rlpipe"):
        read_tensors(PATH)


def test_nan_never_replaces_good_weights():
    save_weights(PATH, WEIGHTS, {})
    with pytest.raises(RunError, match="a holds NaN"):
        save_weights(PATH, {"a": torch.tensor([np.nan])}, {})
    assert same_weights(read_tensors(PATH)[0], WEIGHTS)


@pytest.mark.parametrize(("algo", "env_id"), [("dqn", "CartPole-v1"), ("ppg", "FrozenLake-v1"), ("ppo", "Pendulum-v1")])
def test_a_weights_file_alone_gives_legal_actions_and_moves_no_generator(algo, env_id):
    trained = rlpipe.train(settings(algo, {"env.env_id": env_id}), steps=16)
    shutil.move(trained.weights_path(), PATH)
    shutil.rmtree(trained.path)
    state = torch.get_rng_state()
    policy, env = rlpipe.load_policy(PATH), gymnasium.make(env_id)
    assert env.action_space.contains(policy.act(env.reset(seed=0)[0]))
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(UsageError, match="takes one observation"):
        policy.act(np.zeros((5, 5)))


def test_a_scripts_policy_acts_the_same_when_reloaded_though_its_model_is_not_the_configs():
    cfg, _ = build("ppo", {"env.env_id": "Pendulum-v1"})
    model = VAC(3, 1, action_space="continuous", encoder_hidden_size_list=[5], normalize_obs=True)
    policy, envs = PPOPolicy(cfg.policy, model), SerialEnvManager([lambda: gymnasium.make("Pendulum-v1")])
    learning = mw.gae_estimator(cfg, policy), mw.multistep_trainer(policy)
    run(mw.StepCollector(cfg, policy.collect_mode, envs), *learning, mw.CkptSaver(policy), steps=3)
    obs = np.array([[0.6, -0.8, 3]], np.float32)
    expected = 2 * policy.eval_mode(Batch(obs=obs))["action"][0]
    assert rlpipe.load_policy("run").act(obs[0]).tolist() == expected.tolist()


def test_best_is_the_default_and_last_the_fallback():
    trained = rlpipe.train(settings(), steps=16)
    best, last = (load_weights(trained.weights_path(name))[0] for name in ("best", "last"))
    assert same_weights(rlpipe.load_policy(trained.path).policy.weights(), best)
    trained.weights_path("best").unlink()
    assert same_weights(rlpipe.load_policy(trained.path).policy.weights(), last)
    with pytest.raises(UsageError, match="no checkpoint 'best'; it has last"):
        rlpipe.load_policy(trained.path, checkpoint="best")
    trained.weights_path("last").unlink()
    with pytest.raises(UsageError, match="holds no weights"):
        rlpipe.load_policy(trained.path)


def test_a_users_own_model_loads_into_a_new_instance():
    model = torch.nn.Linear(1, 2)
    trained = rlpipe.train(settings(), steps=16, model=model)
    loaded = rlpipe.load_policy(trained.path, checkpoint="last", model=torch.nn.Linear(1, 2))
    assert same_weights(loaded.policy.weights(), model.state_dict())
    assert loaded.act([2.0]) == model(torch.tensor([2.0])).argmax().item()
    with pytest.raises(UsageError, match=r"model=Linear\(\.\.\.\)"):
        rlpipe.load_policy(trained.path)
    with pytest.raises(UsageError, match="not built like"):
        rlpipe.load_policy(trained.path, model=torch.nn.Linear(1, 3))
