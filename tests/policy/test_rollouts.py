"""Whole rollouts in a TorchEnv: plain, taped and compiled."""

import logging
import shutil

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import RunError
from rlpipe.compute.capture import native
from rlpipe.data.batch import leaves
from rlpipe.envs import make_manager
from rlpipe.framework import current_task
from rlpipe.framework import middleware as mw
from rlpipe.policy import play_episodes
from rlpipe.recipes import collection
from tests.gpu import gpu
from tests.kit import build, run, settings
from tests.torch_envs import Clock, Queues

__all__ = ["gpu"]

compiles = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

CASES = {
    "cartpole": ("ppo", {"env.env_id": "rlpipe/CartPole-v1"}),
    "recurrent": (
        "ppo",
        {
            "env.env_id": "rlpipe/Pendulum-v1",
            "env.kwargs.max_episode_steps": 7,
            "policy.model.rnn": "gru",
            "policy.learn.sequence_length": 4,
        },
    ),
    "queues": ("dqn", {"env.env_id": Queues, "env.frame_stack": 2, "env.info_keys": {"waiting": "max"}}),
}


def collected(case, overrides=None, iterations=3):
    algo, own = CASES[case]
    more = (
        {"policy.collect.n_sample": 40, "policy.random_collect_size": 0}
        if algo == "dqn"
        else {"policy.collect.n_sample": 40}
    )
    cfg, policy = build(algo, {**own, **more, **(overrides or {})})
    contexts = run(*collection(cfg, policy), steps=iterations)
    return [(ctx.trajectories, ctx.finished_episodes) for ctx in contexts], policy


def assert_same(ours, theirs):
    for (steps, episodes), (their_steps, their_episodes) in zip(ours, theirs, strict=True):
        found, expected = dict(leaves(steps)), dict(leaves(their_steps))
        assert {k: (x.dtype, x.shape) for k, x in found.items()} == {k: (x.dtype, x.shape) for k, x in expected.items()}
        for name in found:
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)
        assert [each[1:] for each in episodes] == [each[1:] for each in their_episodes]
        assert [each.score for each in episodes] == pytest.approx([each.score for each in their_episodes], rel=1e-4)
    assert any(episodes for _, episodes in ours)


@pytest.mark.parametrize("case", CASES)
def test_a_whole_rollout_equals_one_that_is_taken_step_by_step(case, monkeypatch, caplog):
    whole, policy = collected(case)
    assert policy.compute_backend.replays["acting"] == 60 and not caplog.messages
    monkeypatch.setattr(mw.collector, "PureEnvs", type(None))
    assert_same(whole, collected(case, {"policy.tape": False})[0])


@compiles
@pytest.mark.parametrize("case", CASES)
def test_a_compiled_rollout_is_one_native_call_and_agrees_with_plain_torch(case, monkeypatch, caplog):
    calls, enter = [], native.Function._enter
    monkeypatch.setattr(native.Function, "_enter", lambda *given: calls.append(enter(*given)))
    assert_same(collected(case, {"policy.compile": True})[0], collected(case, {"policy.tape": False})[0])
    assert len(calls) == 3 and not caplog.messages


def test_on_a_gpu_each_step_replays_a_graph(gpu, caplog):
    graphed, policy = collected("queues", {"policy.storage": "host"})
    assert policy.compute_backend.replays["acting"] == 60 and gpu.replays and not caplog.messages
    assert_same(graphed, collected("queues", {"policy.storage": "host", "policy.tape": False})[0])


class Branching(Clock):
    def reward(self, state, action, next_state):
        return next_state["time"] * (2 if next_state["time"].max() > 1 else 1)


class Sorting(Clock):
    def reward(self, state, action, next_state):
        return torch.stack([next_state["time"], 4 - next_state["time"]], 1).sort(1).values[:, 0]


@pytest.mark.parametrize(
    ("env", "rewards", "line"),
    [
        (Branching, [1, 4, 6, 1], "The rollout runs in plain torch, because it branches on a tensor's values"),
        pytest.param(Sorting, [1, 2, 1, 1], "The rollout's compiled code stops for torch's sort", marks=compiles),
    ],
)
def test_what_cannot_be_compiled_runs_in_torch_with_a_line_that_says_why(env, rewards, line, caplog):
    caplog.set_level(logging.INFO)
    cfg, policy = build("ppo", {"env.env_id": env, "policy.compile": True})
    first, _ = run(*collection(cfg, policy), steps=2)
    assert first.trajectories.reward[:, 0].tolist() == rewards and caplog.text.count(line) == 1


def test_a_curriculum_takes_effect_at_once_whether_it_sets_a_tensor_or_a_number(caplog):
    def curriculum(ctx):
        current_task().envs.set_attr("pay", ctx.total_step)
        current_task().envs.set_attr("end", 2 if ctx.total_step < 8 else 4)

    cfg, policy = build("ppo", {"env.env_id": Clock})
    for pay, ctx in enumerate(run(curriculum, *collection(cfg, policy), steps=10)):
        steps = ctx.trajectories
        np.testing.assert_allclose(steps.reward, pay * (20 + 10 * steps.action[..., 0].clip(-1, 1)), rtol=1e-6)
        assert {each.length for each in ctx.finished_episodes} == {2 if pay < 8 else 4}
    assert not caplog.messages


@pytest.mark.parametrize("method", ["reward", "observation"])
def test_nan_fails_the_run_with_its_env_and_step(method):
    def reward(self, state, action, next_state):
        return (1.5 - next_state["time"]).log()

    def observation(self, state):
        return (1.5 - state["time"][:, None]).log()

    env = type("Broken", (Clock,), {method: {"reward": reward, "observation": observation}[method]})
    with pytest.raises(RunError, match=f"Env 0 of Broken, at step 2, returned an? {method}"):
        rlpipe.train(settings("ppo", {"policy.eval.evaluator.eval_freq": 0}), env=env, steps=8)


@pytest.mark.parametrize(("end", "length"), [(3, 3), (45, 45), (100, 70)])
def test_an_evaluation_plays_whole_episodes_up_to_its_limit(end, length):
    cfg, policy = build("ppo", {"env.env_id": Clock, "env.kwargs.end": end, "env.info_keys": {"time": "last"}})
    episodes = play_episodes(policy.eval_mode, make_manager(cfg.env), 5, max_steps=70)
    assert [(each.length, each.info["time"]) for each in episodes] == [(length, length)] * 5


@pytest.mark.parametrize("algo", ["ppg", "impala", "pqn", "c51", "iqn", "discrete_sac", "sac", "td3", "ddpg", "tqc"])
def test_every_algorithms_rollouts_are_replayed(algo, caplog):
    env = "Pendulum" if algo in ("sac", "td3", "ddpg", "tqc") else "CartPole"
    config = {"env": {"env_id": f"rlpipe/{env}-v1"}, "max_env_step": 9999, "policy": {"type": algo}}
    cfg = rlpipe.config.compile_config(config)
    policy = rlpipe.policy.registry.algorithm(algo)(cfg.policy)
    if "random_collect_size" in cfg.policy:
        cfg.policy.random_collect_size = 0
    (ctx,) = run(*collection(cfg, policy))
    assert policy.compute_backend.replays["acting"] == len(ctx.trajectories) and not caplog.messages
