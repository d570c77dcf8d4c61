"""`init_from`: a new run that starts from another's weights."""

import copy
import shutil

import pytest
import torch

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.framework import current_task
from rlpipe.run import Run
from tests.framework.resuming import ALGORITHMS, DQN, PPO, config, crashed, outcome
from tests.kit import same_weights

QUICK = {"max_env_step": 96, "snapshot.every_seconds": None}
OWN_MODEL = {"policy.model.normalize_obs": True, "policy.model.activation": "tanh"}


def first_state(cfg, **arguments):
    """The policy's weights and whole state before its first update."""
    seen = []

    def look(ctx):
        policy = current_task().setup.policies[0]
        seen.append((policy.weights(), copy.deepcopy(policy.state_dict())))

    rlpipe.train(cfg, middleware=[look], **arguments)
    return seen[0]


@pytest.mark.parametrize(("algo", "target"), [("dqn", "target_network"), ("sac", "target_critic"), ("ppo", None)])
def test_the_weights_the_normaliser_and_the_architecture_carry_over(algo, target):
    source = rlpipe.train(config(ALGORITHMS[algo], QUICK, OWN_MODEL)).weights_path("last")
    weights, state = first_state(config(ALGORITHMS[algo], QUICK, {"seed": 1}), init_from=source)
    assert same_weights(weights, rlpipe.load_policy(source).policy.weights())
    assert any(name.endswith("count") and value.min() == 96 for name, value in weights.items())
    for name, value in state[target]["network"].items() if target else ():
        assert value.equal(weights[name if algo == "dqn" else f"critic.{name}"])


def test_a_critic_keeps_its_unit_where_the_new_returns_vary_less():
    source = rlpipe.train(config(PPO, QUICK)).weights_path("last")
    tuned = rlpipe.train(config(PPO, QUICK, {"env.kwargs.max_episode_steps": 1}), init_from=source)
    before, after = (rlpipe.load_policy(each, checkpoint="last").policy.value_scale for each in (source, tuned))
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.env_id": "Acrobot-v1"}, "init_from.*same spaces"),
        ({"policy.model.activation": "elu"}, "activation is elu, but the weights in init_from have tanh"),
        (DQN, "not built like the one in init_from.*ppo"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_a_folder_is_made(changes, message, tmp_path):
    source = rlpipe.train(config(PPO, QUICK))
    with pytest.raises(UsageError, match=message):
        rlpipe.train(config(DQN if changes is DQN else PPO, changes), init_from=source, out="new")
    assert not (tmp_path / "new").exists()


def test_untrained_weights_are_warned_of(caplog):
    source = crashed(config(PPO, {"policy.eval.evaluator.eval_freq": 1000}), 32, "source")
    rlpipe.train(config(PPO, QUICK), init_from=source.weights_path("best"))
    assert "best.safetensors has untrained weights" in caplog.text


def test_a_resume_needs_the_source_only_to_start_over():
    cfg = config(PPO, {"max_env_step": 160, "policy.init_from": rlpipe.train(config(PPO, QUICK), out="source").path})
    rlpipe.train(cfg, out="whole")
    crashed(cfg, 16, "parts")
    crashed(cfg, 80, "parts")
    shutil.rmtree("source")
    rlpipe.resume("parts")
    assert outcome("parts") == outcome("whole")


def test_the_flag_and_di_engines_load_path_mean_the_same():
    source = rlpipe.train("cartpole_ppo", steps=1024).weights_path("last")
    ways = {"flag": ["--init-from", str(source)], "key": ["--set", f"policy.load_path={source}"], "neither": []}
    for name, words in ways.items():
        assert main(["train", "cartpole_ppo", "--steps", "1024", "--out", name, *words]) == 0
    flag, key, neither = (rlpipe.load_policy(Run.open(x), checkpoint="last").policy.weights() for x in ways)
    assert same_weights(flag, key) and not same_weights(flag, neither)
