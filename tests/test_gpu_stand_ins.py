"""Choosing GPUs, TF32, metrics, replay and snapshots, with stand-ins. tests/test_cuda.py has the same on a GPU."""

import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rlpipe
from rlpipe.compute.backend import Compute
from rlpipe.compute.devices import choose_device
from rlpipe.data import ReplayBuffer, memory
from rlpipe.data.batch import to_arrays
from rlpipe.data.buffer import frame_stores
from rlpipe.framework import Task, overlap
from rlpipe.framework.session.state import TaskState, savable
from rlpipe.policy.updates import finish_updates
from rlpipe.recipes import pipeline
from rlpipe.run.snapshot import slots
from rlpipe.utils import torchrun
from rlpipe.utils.distributed import Heartbeat
from tests.framework.resuming import DQN, PPO, config
from tests.gpu import OnGpu, stacked_frames
from tests.kit import build, run

META, cudnn, matmul = torch.device("meta"), torch.backends.cudnn, torch.backends.cuda.matmul


def see_gpus(monkeypatch, count):
    for name, value in {"is_available": True, "device_count": count, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)


@pytest.mark.parametrize(
    ("role", "index", "name", "expected"),
    [
        ("learner", 0, "auto", "cuda:0"),
        ("learner", 2, "auto", "cuda:0"),
        ("collector", 1, "auto", "cuda:1"),
        ("collector", 2, "auto", "cpu"),
        ("evaluator", 2, None, "cpu"),
        ("collector", 2, "cuda", "cuda:0"),
    ],
)
def test_a_node_that_only_acts_shares_no_gpu_unless_told_to(monkeypatch, role, index, name, expected):
    see_gpus(monkeypatch, 2)
    monkeypatch.setenv("RLPIPE_WORKER", str(index))
    with Task().start() as task:
        task.add_role(role)
        assert choose_device(name, True) == torch.device(expected)


@pytest.mark.parametrize(
    ("backend", "uuids", "is_refused"),
    [
        ("cpu:gloo,cuda:nccl", "aa", True),
        ("cuda:nccl", "aa", True),
        ("cuda:nccl", "ab", False),
        ("cuda:gloo", "aa", False),
    ],
)
def test_two_ranks_on_one_gpu_are_refused_where_nccl_would_fail(monkeypatch, stack, backend, uuids, is_refused):
    def start_rank(rank):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=uuids[rank]))
        torchrun.claim_gpu(choose_device("auto", False))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    stack.callback(dist.destroy_process_group)
    see_gpus(monkeypatch, 1)
    monkeypatch.setattr(torchrun, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_backend_config", lambda: backend)
    start_rank(0)
    refusal = pytest.raises(rlpipe.UsageError, match=r"Ranks 0 and 1 .* cuda:0.* lower --nproc-per-node")
    with refusal if is_refused else nullcontext():
        start_rank(1)
    start_rank(0)  # as in a second run


def test_the_watchdog_asks_about_a_collective_on_that_collectives_gpu(monkeypatch):
    current, contexts = threading.local(), set()

    @contextmanager
    def device(index):
        current.index = index
        yield
        del current.index

    monkeypatch.setattr(torch.cuda, "device", device)
    event = SimpleNamespace(device=3, query=lambda: contexts.add(getattr(current, "index", 0)))
    assert Heartbeat(enqueued=event).waiting and contexts == {3}


def tf32_flags():
    return [each.fp32_precision == "tf32" for each in (matmul, cudnn.conv, cudnn.rnn)]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "tf32"])
@pytest.mark.parametrize("script_sets_a_new_flag", [False, True])
def test_only_the_precision_tf32_allows_tf32(monkeypatch, stack, precision, script_sets_a_new_flag):
    """Torch's CPU build has the same flags."""
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    stack.callback(setattr, cudnn, "allow_tf32", True)
    if script_sets_a_new_flag:
        cudnn.conv.fp32_precision = "ieee"
    compute, before, allowed = Compute(), tf32_flags(), precision == "tf32"
    compute.device, compute.precision = torch.device("cuda", 0), precision
    with compute.running():
        assert tf32_flags() == [allowed] * 3
        assert (cudnn.allow_tf32, matmul.allow_tf32) == (allowed, allowed)  # reading these must not raise
    assert tf32_flags() == before and torch.get_float32_matmul_precision() == "highest"


def test_metrics_from_a_gpu_may_have_any_shape_of_one_number():
    def means(**metrics):
        return finish_updates(policy, [{name: torch.tensor(x).as_subclass(OnGpu) for name, x in metrics.items()}])

    _, policy = build()
    assert means(loss=0.5, alpha=[2.0], count=[[3]]).items() >= {"loss": 0.5, "alpha": 2, "count": 3}.items()
    with pytest.raises(rlpipe.UsageError, match="The metric errors should be one number"):
        means(loss=0.5, errors=[1.0, 2.0])


def test_replay_on_a_device_grows_and_is_saved_without_a_second_copy(monkeypatch, tmp_path):
    def allocating(count, example, zeros=frame_stores.zeros):
        allocated.append(count)
        return zeros(count, example)

    def downloading(frames):
        downloaded.append(frames.nbytes)
        return to_arrays(frames)

    allocated, downloaded, steps, buffer = [], [], stacked_frames(300), ReplayBuffer(280)
    monkeypatch.setattr(frame_stores, "zeros", allocating)
    monkeypatch.setattr(frame_stores, "to_arrays", downloading)
    monkeypatch.setattr("rlpipe.run.snapshot._CHUNK_BYTES", 100_000)
    buffer.push(steps[:290])
    assert len(allocated) > 1 and sum(allocated) < 1.125 * 280 * 1.2  # an episode of 10 steps has 12 frames

    slot = slots(tmp_path, 0)[0]
    slot.write(savable(buffer.storage.state_dict(), "", set()), {})
    assert max(downloaded) <= 100_000 + 2 * 64 * 64 and sum(downloaded) > 2**20
    resumed = ReplayBuffer(280)
    resumed.storage.load_state_dict(slot.read())
    for each in (buffer, resumed):
        each.push(steps[290:])
        rows = each.take(np.arange(20, 300))
        assert rows.obs.equal(steps.obs[20:, 0]) and rows.next_obs.equal(steps.next_obs[20:, 0])


def test_replay_on_a_device_must_fit_in_the_host_too_if_a_resume_would_read_it_there(monkeypatch):
    """The run ends before the first push, which on the CPU has a check of its own."""
    changes = {"env.env_id": "CartPole-v1", "policy.storage": "device"}
    changes |= {"policy.other.replay_buffer.replay_buffer_size": 100_000}
    monkeypatch.setattr(memory, "memory_limit", lambda: 100_000 * 30)
    run(*pipeline(*build("dqn", changes | {"snapshot.enabled": False})), steps=0)
    with pytest.raises(rlpipe.UsageError, match="A replay buffer of 100,000 transitions needs"):
        run(*pipeline(*build("dqn", changes)), steps=0)


def test_a_snapshot_gives_a_gpus_tensors_back_on_the_device_and_others_on_the_cpu(tmp_path):
    tensors = [torch.arange(300_000.0).view(2, -1).T, torch.tensor(2), torch.ones(3, dtype=torch.bfloat16)]
    slot = slots(tmp_path, 0)[0]
    slot.write({"gpu": [each.as_subclass(OnGpu) for each in tensors], "cpu": tensors}, {})
    torch.testing.assert_close(slot.read(), {"gpu": tensors, "cpu": tensors}, rtol=0, atol=0)
    devices = {name: {each.device.type for each in values} for name, values in slot.read(META).items()}
    assert devices == {"gpu": {"meta"}, "cpu": {"cpu"}}


def test_kept_fields_and_a_middlewares_tensors_resume_on_the_device(monkeypatch):
    class Remembering:
        def __call__(self, ctx):
            if ctx.total_step:
                devices.append((self.last.device, ctx.last.device))
            self.last = ctx.last = torch.ones(2).as_subclass(OnGpu)
            ctx.keep("last")

    devices = []
    stopped = rlpipe.train(config(PPO), steps=16, middleware=[Remembering()])
    monkeypatch.setattr(TaskState, "device", META)
    rlpipe.resume(stopped, steps=32, middleware=[Remembering()])
    assert devices == [(META, META)]


@pytest.mark.parametrize(("before", "after"), [("device", "device"), ("host", "device"), ("device", "host")])
def test_under_async_mode_the_rollout_in_hand_resumes_where_experience_is_kept(monkeypatch, before, after):
    def upload(rollout, device):
        return rollout.map(lambda column: torch.as_tensor(column).as_subclass(OnGpu))

    def look(ctx):
        seen.append(type(ctx.trajectories.obs))
        ctx.trajectories = to_arrays(ctx.trajectories)

    seen = []
    stopped = rlpipe.train(config(DQN, {"async_mode": True, "policy.storage": before}), steps=16)
    monkeypatch.setattr(overlap, "to_tensors", upload)
    rlpipe.resume(stopped, steps=32, overrides={"policy.storage": after}, middleware=[look])
    assert seen == [OnGpu if after == "device" else np.ndarray]


def test_a_run_claims_its_gpu_before_any_middleware_starts(monkeypatch):
    monkeypatch.setattr("rlpipe.framework.session.session.claim_gpu", Mock(side_effect=rlpipe.UsageError("taken")))
    with pytest.raises(rlpipe.UsageError, match="taken"):
        rlpipe.train(config(PPO), out="run")
    assert not Path("run").exists()
