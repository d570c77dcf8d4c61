"""`policy.storage`: experience as tensors on the policy's device, which here is the CPU."""

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe.config import compile_config
from rlpipe.data import Batch
from rlpipe.data.batch import leaves, to_arrays
from rlpipe.framework import Task
from rlpipe.framework.middleware import collector
from rlpipe.policy import actor_critic, estimate_advantages
from rlpipe.recipes import pipeline
from tests.compute.helpers import experience, make
from tests.framework.resuming import ALGORITHMS, DQN, config
from tests.kit import build, run, same_weights

DEVICE = {"policy.storage": "device"}
PONG = {"env.env_id": "PongNoFrameskip-v4", "env.manager.type": "base", "env.kwargs.max_episode_steps": 20}
CASES = {**ALGORITHMS, "dqn-frames": {**DQN, **PONG, "policy.model.encoder_hidden_size_list": [2, 2, 2, 4]}}


def last(result):
    return rlpipe.load_policy(result, checkpoint="last").policy.weights()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", ["dqn-priorities-quantiles", "dqn-masks", "dqn-frames", "ppo-recurrent", "ppg", "sac"])
def test_a_run_on_the_device_is_the_run_on_the_host(case):
    changes = {"snapshot.every_seconds": None, "policy.eval.evaluator.eval_freq": 0}
    host, device = (rlpipe.train(config(CASES[case], changes, x), steps=240) for x in ({}, DEVICE))
    torch.testing.assert_close(last(device), last(host), rtol=1e-4, atol=1e-5)


def test_a_run_may_move_between_the_host_and_the_device():
    cfg = config(DQN, {"policy.nstep": 1, "snapshot.every_seconds": None})
    moved = rlpipe.resume(rlpipe.train(cfg, steps=160), steps=320, overrides=DEVICE)
    moved = rlpipe.resume(moved, steps=480, overrides={"policy.storage": "host"})
    assert same_weights(last(moved), last(rlpipe.train(cfg, steps=480)))


@pytest.mark.parametrize(("storage", "kind"), [("auto", np.ndarray), ("host", np.ndarray), ("device", torch.Tensor)])
def test_the_storage_key_alone_decides_between_arrays_and_tensors(storage, kind):
    (ctx,) = run(*pipeline(*build("dqn", {"policy.storage": storage}), middleware=[lambda ctx: None]))
    experience = Batch(a=ctx.trajectories, b=ctx.train_data)
    assert {type(leaf) for path, leaf in leaves(experience) if path != "b.row"} == {kind}


def test_each_frame_is_uploaded_once_as_uint8(monkeypatch):
    uploaded, original = [], collector.to_tensors

    def counting(values, device):
        uploaded.extend(leaf for _, leaf in leaves(values) if isinstance(leaf, np.ndarray) and leaf.ndim == 4)
        return original(values, device)

    monkeypatch.setattr(collector, "to_tensors", counting)
    cfg = compile_config(config(CASES["dqn-frames"], DEVICE, {"policy.eval.evaluator.eval_freq": 0}))
    with Task().start() as task:
        task.use(task.serial(*pipeline(cfg))).run(5)
    assert ({each.dtype for each in uploaded}, len(uploaded)) == ({np.dtype(np.uint8)}, 1 + 5 * 8)


@pytest.mark.parametrize("case", ["ppo", "ppo-recurrent"])
def test_advantages_estimated_as_on_a_gpu_are_those_from_numpy(case, monkeypatch):
    policy, steps = make(case, reward_norm=True), experience(case, np.random.default_rng(0))
    expected = estimate_advantages(policy, steps, revalue=True)
    monkeypatch.setattr(actor_critic, "CPU", torch.device("meta"))
    found = to_arrays(estimate_advantages(policy, steps.map(torch.from_numpy), revalue=True))
    for name in ("value", "advantage", "value_target"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)
