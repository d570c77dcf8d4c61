"""`policy.storage`: experience as tensors on the policy's device, which here is the CPU."""

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe.config import compile_config
from rlpipe.data import Batch, BufferMiddleware, ReplayBuffer
from rlpipe.data.batch import leaves, to_arrays
from rlpipe.framework import Task, current_task
from rlpipe.framework import middleware as mw
from rlpipe.framework.middleware import collector, middleware
from rlpipe.policy import actor_critic, estimate_advantages
from rlpipe.recipes import pipeline
from tests.compute.helpers import experience, make
from tests.framework.resuming import ALGORITHMS, DQN, config
from tests.kit import build, counters, same_weights

DEVICE = {"policy.storage": "device"}
PONG = {"env.env_id": "PongNoFrameskip-v4", "env.manager.type": "base", "env.kwargs.max_episode_steps": 20}
CASES = {**ALGORITHMS, "dqn-frames": {**DQN, **PONG, "policy.model.encoder_hidden_size_list": [2, 2, 2, 4]}}


def last(result):
    return rlpipe.load_policy(result, checkpoint="last").policy.weights()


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


def kinds_seen(*more, buffer_middleware=None):
    cfg, policy = build("dqn", DEVICE)
    buffer, seen = ReplayBuffer(100), set()
    if buffer_middleware:
        buffer.use(buffer_middleware)

    @middleware(takes_tensors=True)
    def look(ctx):
        seen.update(type(leaf) for path, leaf in leaves(Batch(a=ctx.trajectories, b=ctx.train_data)) if path != "b.row")
        current_task().finish = True

    stages = [mw.eps_greedy_handler(cfg), mw.StepCollector(cfg, policy.collect_mode, counters(3, 4)), *more]
    with Task().start() as task:
        for each in (*stages, mw.data_pusher(cfg, buffer), mw.OffPolicyLearner(cfg, policy, buffer), look):
            task.use(each)
        task.run()
    return seen


def test_experience_is_in_tensors_only_if_every_middleware_that_may_read_it_says_so(caplog):
    class Pusher(mw.data_pusher):
        pass

    assert kinds_seen() == kinds_seen(middleware(reads=["env_step"], writes=[])(lambda ctx: None)) == {torch.Tensor}
    assert not caplog.messages
    assert kinds_seen(lambda ctx: None) == {np.ndarray}
    assert kinds_seen(middleware(reads=["trajectories"], writes=[], name="bonus")(lambda ctx: None)) == {np.ndarray}
    assert kinds_seen(Pusher(build()[0], ReplayBuffer(8))) == {np.ndarray}
    assert kinds_seen(buffer_middleware=type("Tally", (BufferMiddleware,), {"__module__": __name__})()) == {np.ndarray}
    assert [each.split()[6] for each in caplog.messages] == ["<lambda>", "bonus", "Pusher", "Tally"]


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
