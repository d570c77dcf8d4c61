"""Whole runs on datasets: their clock, their tools, and going on online."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.config import compile_config, load_config
from rlpipe.run import Run
from tests.data.test_datasets import Dial
from tests.framework.resuming import ALGORITHMS, config, outcome
from tests.kit import same_weights
from tests.recorded import random_play, two_episodes

SMALL = {"model": {"encoder_hidden_size_list": [16]}, "learn": {"batch_size": 4}}
PENDULUM = {"env_id": "Pendulum-v1", "kwargs": {"max_episode_steps": 20}, "n_evaluator_episode": 1}


def small(algo, **more):
    return {"policy": {"type": algo, **SMALL}, **more}


def test_a_run_counts_updates_and_evaluates_on_the_datasets_env(capsys):
    rlpipe.collect(env="CartPole-v1", dataset="me/random-v0", episodes=20)
    words = "train --algo cql --dataset me/random-v0 --updates 250 --out run --set metrics.every_steps=100"
    assert main([*words.split(), "--set", "policy.learn.lr_schedule=linear"]) == 0
    assert "Finished after 250 updates" in capsys.readouterr().out
    rows = Run(Path("run")).metrics
    assert [(row["env_step"], row["train_iter"]) for row in rows if "eval_return" in row] == [(0, 0), (0, 250)]
    rates = {row["train_iter"]: row["learning_rate"] for row in rows if "loss" in row}
    assert rates == pytest.approx({100: 1e-3, 200: 6e-4, 250: 2e-4})
    assert main(["eval", "run"]) == main(["resume", "run", "--updates", "300"]) == 0
    assert Run(Path("run")).summary["train_iter"] == 300


@pytest.mark.slow_after_first
@pytest.mark.parametrize("algo", ["bc", "iql", "td3bc"])
def test_a_cloned_policy_acts_in_the_envs_own_units(algo):
    data = two_episodes(actions=np.array([[5], [2.5], [2.5], [5], [2.5]]))
    overrides = {"policy.learn.learning_rate": 0.02, "policy.learn.lr_schedule": "linear"}
    overrides |= {"policy.learn.alpha": 0} if algo == "td3bc" else {}
    run = rlpipe.train(small(algo), env=Dial, dataset=data, updates=600, overrides=overrides)
    policy = rlpipe.load_policy(run, checkpoint="last")
    assert [policy.act([count]).item() for count in (0.0, 1.0)] == pytest.approx([5, 2.5], abs=0.15)


def test_without_an_env_nothing_is_evaluated_until_one_is_named(caplog):
    caplog.set_level(logging.INFO, "rlpipe")
    run = rlpipe.train(small("iql"), dataset=random_play("Pendulum-v1"), updates=10)
    assert "evaluation is skipped" in caplog.text and run.summary["best_eval_return"] is None
    with pytest.raises(UsageError, match="name one with --env"):
        rlpipe.evaluate(run)
    assert rlpipe.evaluate(run, env="Pendulum-v1", episodes=1).lengths == [200]


def test_a_policy_from_data_that_lacks_the_last_state_and_action_is_evaluated():
    data = two_episodes(observations=np.array([0, 1, 14, 0, 4]), next_observations=None)
    run = rlpipe.train(small("bc"), dataset=data, updates=5)
    assert len(rlpipe.evaluate(run, env="FrozenLake-v1", episodes=2).returns) == 2


def test_a_policy_from_stable_baselines_buffers_acts_in_their_env():
    data = {name: column.reshape(200, 1, -1) for name, column in random_play("CartPole-v1").items()}
    run = rlpipe.train(small("bc"), dataset=data, updates=1)
    assert len(rlpipe.evaluate(run, env="CartPole-v1", episodes=1).returns) == 1


def test_a_run_without_an_env_is_fine_tuned_on_new_data_but_not_resumed_in_other_spaces(caplog):
    first = rlpipe.train(small("td3bc"), dataset=(data := random_play("Pendulum-v1", 40)), updates=5)
    second = rlpipe.train(small("td3bc"), dataset=random_play("Pendulum-v1", 400), updates=5, init_from=first)
    assert second.summary["train_iter"] == 5 and "now scaled to" in caplog.text
    with pytest.raises(UsageError, match="or the env whose spaces"):
        rlpipe.resume(first, dataset=data, env="Pendulum-v1", updates=9)


def test_a_datasets_env_keeps_its_settings_when_it_is_named_and_a_slip_in_others_is_an_error():
    recorded = {"g": 2.0, "max_episode_steps": 5}
    rlpipe.collect(env="Pendulum-v1", dataset="me/moon-v0", episodes=2, overrides={"env.kwargs": recorded})
    run = rlpipe.train(small("bc"), dataset="me/moon-v0", env="Pendulum-v1", updates=1)
    assert load_config(run.config_path)["env"]["kwargs"] == recorded
    with pytest.raises(UsageError, match="gg"):
        rlpipe.train(small("bc"), dataset="me/moon-v0", updates=1, overrides={"env.kwargs.gg": 3})


def test_a_snapshot_does_not_copy_the_dataset_and_refuses_another():
    np.savez("data.npz", **(data := random_play("Pendulum-v1", 20_000)))
    run = rlpipe.train(small("bc"), dataset="data.npz", updates=10)
    assert sum(path.stat().st_size for path in run.snapshot_dir.rglob("*.safetensors")) < 100_000
    Path("data.npz").rename("moved.npz")
    with pytest.raises(UsageError, match="no dataset file"):
        rlpipe.resume(run, updates=20)
    assert rlpipe.resume(run, updates=20, dataset="moved.npz").summary["train_iter"] == 20
    before = outcome(run.path)
    data["rewards"][777] += 1
    np.savez("moved.npz", **data)
    with pytest.raises(UsageError, match=r"moved\.npz.*reward"):
        rlpipe.resume(run, updates=30)
    assert outcome(run.path) == before


def test_arrays_are_passed_again_on_resume():
    run = rlpipe.train(small("bc"), dataset=two_episodes(), updates=10)
    with pytest.raises(UsageError, match=r"rlpipe\.resume\(run, dataset=\.\.\.\)"):
        rlpipe.resume(run, updates=20)
    assert rlpipe.resume(run, updates=20, dataset=two_episodes()).summary["train_iter"] == 20


@pytest.mark.parametrize(("offline", "online"), [("bc", "ppo"), ("cql", "sac"), ("iql", "sac"), ("td3bc", "td3")])
def test_an_online_run_starts_from_an_offline_runs_weights(offline, online):
    first = rlpipe.train(small(offline, env=PENDULUM), dataset=random_play("Pendulum-v1"), updates=20, out="first")
    acted = []

    def note(ctx):
        inputs = rlpipe.data.Batch(obs=np.ones((1, 3), np.float32))
        acted.append(2 * rlpipe.framework.current_task().setup.policies[0].eval_mode(inputs)["action"].item())

    cfg = {"env": PENDULUM, "policy": {"type": online, "collect": {"n_sample": 8}}}
    rlpipe.train(cfg, init_from=first.weights_path("last"), steps=8, middleware=[note])
    assert acted == [pytest.approx(rlpipe.load_policy(first, checkpoint="last").act(np.ones(3)).item())]


def test_fine_tuning_keeps_the_statistics_of_the_features_that_varied_also_after_a_resume():
    data = random_play("Pendulum-v1")
    data["observations"][:, 0] = 1
    first = rlpipe.train(small("bc", env=PENDULUM), dataset=data, updates=1, out="first")
    cfg = {"env": PENDULUM, "policy": {"type": "ppo", "collect": {"n_sample": 16}, "learn": {"batch_size": 16}}}
    tuned = rlpipe.resume(rlpipe.train(cfg, init_from=first.weights_path("last"), steps=16), steps=48)
    before, after = (rlpipe.load_policy(run, checkpoint="last").policy.weights() for run in (first, tuned))
    names = [name for name in before if name.endswith((".shift", ".scale"))]
    assert names and all((before[name] == after[name]).tolist() == [False, True, True] for name in names)


def test_an_online_run_learns_from_its_dataset_from_the_first_step():
    def weights(scale):
        data = random_play("Pendulum-v1")
        data["rewards"] *= scale
        run = rlpipe.train(small("sac", env=PENDULUM), dataset=data, steps=8)
        assert run.summary["train_iter"] == 16  # the default update_per_collect
        return rlpipe.load_policy(run, checkpoint="last").policy.weights()

    assert same_weights(weights(1), weights(1)) and not same_weights(weights(1), weights(-1))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--algo bc --env CartPole-v1", "needs a dataset"),
        ("--algo bc --dataset data.npz --steps 10 --set policy.learn.batch_size=8", "give --updates"),
        ("--algo bc --dataset data.npz --collectors 2", "collects nothing"),
        ("--algo dqn --env CartPole-v1 --updates 10", "give dqn --steps"),
        ("--algo ppo --env CartPole-v1 --dataset data.npz", "train bc on the dataset"),
        ("--algo iql --env CartPole-v1 --dataset data.npz", "use one of bc, discrete_cql"),
        ("--algo bc --dataset data.npz", "has 200 transitions, but policy.learn.batch_size is 256"),
    ],
)
def test_what_does_not_go_together_is_refused(words, message, capsys):
    np.savez("data.npz", **random_play("CartPole-v1"))
    assert main(["train", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_sweep_and_its_report_go_by_updates():
    cfg = config(ALGORITHMS["iql"])
    rlpipe.sweep(cfg, out="sweep", seeds=[0, 1], updates=64, jobs=1)
    assert [Run(each.parent).summary["train_iter"] for each in Path("sweep").rglob("summary.json")] == [64, 64]
    assert main(["report", "sweep", "--out", "report.html"]) == 0
    page = Path("report.html").read_text()
    assert "pdates" in page and "nv steps" not in page


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bc", "discrete-cql", "iql"])
def test_an_export_acts_as_the_policy_does(name):
    import onnxruntime

    policy = rlpipe.load_policy(rlpipe.train(config(ALGORITHMS[name], {"max_env_step": 32})))
    obs = torch.randn(9, *policy.env.observation_space.shape, generator=torch.Generator().manual_seed(0)).numpy()
    (actions,) = onnxruntime.InferenceSession(policy.export("policy.onnx")).run(None, {"obs": obs})
    np.testing.assert_allclose(actions, policy.act_batch(obs), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "model", "normalizes"), [((3,), {}, True), ((3,), {"normalize_obs": False}, False), ((3, 2), {}, True)]
)
def test_iql_normalises_observations_unless_it_is_told_not_to(shape, model, normalizes):
    data = two_episodes(observations=np.zeros((5, *shape)), next_observations=None, actions=np.full(5, 0.5))
    cfg = compile_config({"policy": {"type": "iql", "dataset": data, "model": model}})
    assert cfg.policy.model.normalize_obs == normalizes


def swing_up(obs):
    """A Pendulum expert, which scores about -150: it pumps energy, and balances near the top."""
    cos, sin, speed = obs
    torque = -10 * np.arctan2(sin, cos) - 2 * speed if cos > 0.85 else -(speed**2 / 2 + 15 * (cos - 1)) * speed
    return np.float32([np.clip(torque, -2, 2)])


@pytest.mark.slow
def test_iqls_actor_clones_an_expert_whose_steps_are_mostly_easy():
    """With a standard deviation for each state, the calm steps at the top outweigh the swing-up."""
    data = random_play("Pendulum-v1", 10_000, limit=200, act=swing_up)
    model, learn = {"encoder_hidden_size_list": [64, 64], "normalize_obs": False}, {"batch_size": 128, "beta": 0}
    policy = {"type": "iql", "model": model, "learn": learn, "eval": {"evaluator": {"eval_freq": 0}}}
    run = rlpipe.train({"policy": policy}, env="Pendulum-v1", dataset=data, updates=3000)
    assert rlpipe.evaluate(run, checkpoint="last", episodes=10).mean_return > -300


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["cql", "iql", "td3bc"])
def test_the_defaults_match_a_noise_free_expert(algo):
    """Such data does not show how Q depends on the action, so an actor that follows Q scores below -500."""
    data = random_play("Pendulum-v1", 10_000, limit=200, act=swing_up)
    model, learn = {"encoder_hidden_size_list": [64, 64]}, {"batch_size": 128}
    policy = {"type": algo, "model": model, "learn": learn, "eval": {"evaluator": {"eval_freq": 0}}}
    run = rlpipe.train({"policy": policy}, env="Pendulum-v1", dataset=data, updates=3000)
    assert rlpipe.evaluate(run, checkpoint="last", episodes=10).mean_return > -300


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_cartpole_expert_is_cloned():
    expert = rlpipe.train("cartpole_ppo")
    rlpipe.collect(expert, dataset="me/expert-v0", episodes=20)
    for algo in ("bc", "cql"):
        cfg = {"env": {"stop_value": 450}, "policy": {"type": algo, "eval": {"evaluator": {"eval_freq": 500}}}}
        assert rlpipe.train(cfg, dataset="me/expert-v0", updates=10_000).summary["status"] == "solved"
