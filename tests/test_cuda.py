"""Learning on a GPU. `make test-gpu` runs these."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe.compute.tensors import to_tensors
from rlpipe.config import compile_config, load_config
from rlpipe.data import ReplayBuffer
from rlpipe.data.batch import Batch, leaves
from rlpipe.framework import Task
from rlpipe.policy.registry import algorithm
from rlpipe.policy.updates import finish_updates
from rlpipe.recipes import pipeline
from rlpipe.run import Run
from rlpipe.run.snapshot import slots
from tests.compute import hazards
from tests.compute.helpers import CASES, learn, make
from tests.framework.resuming import ALGORITHMS, config
from tests.framework.router.helpers import Command, Torchrun
from tests.gpu import stacked_frames
from tests.kit import build, run, same_weights, settings
from tests.ranks import transitions

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]

CUDA = {"policy.cuda": True}
CONFIGS = Path(__file__).parents[1] / "configs"
PRESETS = sorted(path.stem for env in ("cartpole", "pendulum") for path in CONFIGS.glob(f"{env}_*.yaml"))


@pytest.mark.parametrize("preset", [*PRESETS, "pong_ppo_cpu"])
def test_each_algorithm_updates_its_weights_on_the_gpu(preset):
    cfg = compile_config(load_config(preset, {**CUDA, "policy.eval.evaluator.eval_freq": 0}))
    policy = algorithm(cfg.policy.type)(cfg.policy)
    before = policy.weights()
    iterations = 2 + cfg.policy.get("random_collect_size", 0) // cfg.policy.collect.n_sample
    assert run(*pipeline(cfg, policy), steps=iterations)[-1].train_iter
    assert not same_weights(policy.weights(), before)
    assert all(tensor.is_cuda for tensor in policy.model.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cartpole_dqn", "cartpole_ppo", "cartpole_ppg"])
def test_cartpole_is_solved_on_the_gpu(preset):
    assert rlpipe.train(preset, overrides=CUDA).summary["status"] == "solved"


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_cuda_graphs_give_what_plain_torch_does(case, precision, caplog):
    policies = [make(case, device="cuda", precision=precision, tape=tape) for tape in (True, False)]
    for policy in policies:
        with policy.compute_backend.running():
            for step in range(4):
                learn(case, policy, np.random.default_rng(step))
    assert policies[0].compute_backend.replays["updating"] and "plain torch" not in caplog.text
    torch.testing.assert_close(policies[0].weights(), policies[1].weights(), rtol=1e-3, atol=1e-4)


def test_a_graph_draws_new_noise_at_each_replay():
    policy, generator = make("ppo-continuous", device="cuda"), torch.Generator("cuda").manual_seed(0)
    actions = [policy.collect_mode(Batch(obs=np.zeros((4, 3), np.float32)), generator)["action"] for _ in range(3)]
    assert policy.compute_backend.replays["acting"] == 3 and len({each.tobytes() for each in actions}) == 3


@pytest.mark.parametrize("case", ["dqn-priorities-quantiles", "dqn-masks", "ppo-recurrent", "ppg", "sac"])
def test_experience_stays_on_the_gpu_and_a_run_resumes_there(case):
    on_device = config(ALGORITHMS[case], CUDA, {"policy.storage": "device"})
    cfg = compile_config(on_device)
    with Task().start() as task:
        seen = []
        for each in (*pipeline(cfg), lambda ctx: seen.append(ctx.trajectories)):
            task.use(each)
        task.run(2)
    assert all(leaf.is_cuda for _, leaf in leaves(seen[-1]))
    stopped = rlpipe.train(on_device, steps=160)
    assert rlpipe.resume(stopped, steps=320).summary["env_step"] == 320


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_an_update_on_the_gpu_is_the_one_on_the_cpu(algo):
    policies = build(algo)[1], build(algo, CUDA)[1]
    data = transitions(4, 2) if algo == "ppo" else transitions(4, 2).flatten()
    on_cpu, on_gpu = (policy.train_on(data, np.random.default_rng(0))[0] for policy in policies)
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-5, check_device=False)
    torch.testing.assert_close(policies[1].weights(), policies[0].weights(), rtol=1e-3, atol=1e-5)


def test_a_minibatch_is_moved_and_learned_from_without_synchronising(stack):
    _, policy = build("dqn", CUDA)
    data = transitions(4, 2).flatten()
    policy.update(policy.loss, to_tensors(data, policy.device))  # the first one sets up cuBLAS
    torch.cuda.set_sync_debug_mode("error")
    stack.callback(torch.cuda.set_sync_debug_mode, "default")
    policy.update(policy.loss, to_tensors(data, policy.device))


@pytest.mark.parametrize("tape", [True, False])
def test_an_lstm_that_flattens_its_parameters_learns(tape):
    hazards.check_that_it_learns_as_in_torch(hazards.Flattening, "cuda", tape)


def test_a_graph_keeps_its_cublas_workspace_when_others_are_destroyed():
    hazards.check_that_a_graph_outlives_others("cuda")


def test_the_garbage_collector_destroys_no_old_graph_during_a_capture():
    assert [hazards.replays_of_a_policy_that_is_then_dropped("cuda") for _ in range(20)] == [1] * 20


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_capture_that_fails_leaves_the_gpu_as_it_was(monkeypatch, is_foreseen):
    if not is_foreseen:
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    failed = hazards.check_that_it_learns_as_in_torch(partial(hazards.Noisy, 3, 2), "cuda")
    assert failed.compute.replays["updating"] == 0 and torch.cuda.current_stream() == torch.cuda.default_stream()
    assert hazards.replays_of_a_policy_that_is_then_dropped("cuda") == 1


def test_what_a_custom_backward_reads_is_watched(monkeypatch):
    hazards.check_that_a_backward_is_watched(monkeypatch, "cuda")


def test_fp32_convolutions_are_not_rounded_to_tf32():
    """TF32 keeps 10 bits, and so would turn each of these inputs into 1."""
    images, weight = torch.full((32, 64, 16, 16), 1 + 2**-12, device="cuda"), torch.ones(64, 64, 1, 1, device="cuda")
    with build("dqn", CUDA)[1].compute_backend.running():
        assert (torch.conv2d(images, weight) > 64.01).all()


def test_a_metric_may_have_the_shape_of_one_number():
    metrics = {"loss": torch.tensor(0.5, device="cuda"), "alpha": torch.tensor([2.0], device="cuda")}
    assert finish_updates(build("dqn", CUDA)[1], [metrics]).items() >= {"loss": 0.5, "alpha": 2}.items()


@pytest.mark.parametrize("case", ["dqn-masks", "ppo"])
def test_under_async_mode_a_run_resumes_on_the_gpu(case, caplog):
    def look(ctx):
        assert all(leaf.is_cuda for _, leaf in leaves(ctx.trajectories))
        ctx.count = getattr(ctx, "count", 0) + torch.ones(1, device="cuda")
        ctx.keep("count")

    cfg = config(ALGORITHMS[case], CUDA, {"policy.storage": "device", "async_mode": True})
    stopped = rlpipe.train(cfg, steps=160, middleware=[look])
    assert rlpipe.resume(stopped, steps=320, middleware=[look]).summary["env_step"] == 320
    assert "plain torch" not in caplog.text


def test_under_async_mode_acting_does_not_wait_for_the_learners_kernels():
    policy, inputs = make("ppo", device="cuda"), Batch(obs=np.zeros((4, 3), np.float32))
    policy.compute_backend.act_beside_the_learner()
    for _ in range(2):
        policy.eval_mode(inputs)
    torch.cuda._sleep(2 * 10**9)  # clock cycles
    policy.eval_mode(inputs)
    assert not torch.cuda.current_stream().query()


def test_replay_on_the_gpu_grows_and_is_saved_without_a_second_copy(tmp_path):
    steps, buffer, slot = stacked_frames(21_000), ReplayBuffer(20_000), slots(tmp_path, 0)[0]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for start in range(0, len(steps), 100):
        buffer.push(to_tensors(steps[start : start + 100], torch.device("cuda")))
    slot.write(buffer.storage.state_dict(), {})
    assert torch.cuda.max_memory_allocated() - before < 1.5 * 20_000 * 64 * 64  # the frames take 1.2 times that
    resumed = ReplayBuffer(20_000)
    resumed.storage.load_state_dict(slot.read())
    assert np.array_equal(resumed.take(np.arange(20_000, 21_000)).obs, steps.obs[20_000:, 0])


def test_a_collector_beyond_the_gpus_acts_on_the_cpu(monkeypatch):
    monkeypatch.setenv("RLPIPE_WORKER", str(torch.cuda.device_count()))
    with Task().start() as task:
        task.add_role("collector")
        assert build("dqn", CUDA)[1].device.type == "cpu"


@pytest.mark.slow
def test_more_ranks_than_gpus_are_refused(stack):
    command = "-m", "rlpipe", "train", "cartpole_ppo", "--set", "policy.cuda=true"
    job = Torchrun(stack, "--nproc-per-node", torch.cuda.device_count() + 1, *command)
    assert job.status() != 0 and "NCCL needs a GPU for each" in job.log


@pytest.mark.slow
def test_a_script_may_open_a_group_with_no_backend(stack):
    job = Torchrun(stack, "--nproc-per-node", 2, "-m", "tests.ranks", "the_scripts_own_group_takes_no_cpu_tensor")
    assert job.status() == 0


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_a_ranks_watchdog_opens_no_context_on_another_gpu(stack):
    assert Torchrun(stack, "--nproc-per-node", 2, "-m", "tests.ranks", "each_rank_has_one_context").status() == 0


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["dqn", "ppo", "ppg"])
def test_weights_and_snapshots_from_the_gpu_load_without_one(stack, algo):
    result = rlpipe.train(settings(algo, {**CUDA, "env.env_id": "CartPole-v1"}), steps=80)
    assert rlpipe.load_policy(result).policy.device.type == "cpu"
    without_gpu = ["env", "CUDA_VISIBLE_DEVICES="]
    assert Command(stack, "eval", result.path, within=without_gpu).status() == 0
    resumed = Command(stack, "resume", result.path, "--steps", 160, within=without_gpu)
    assert resumed.status() == 0
    assert "Resuming at env step 80" in resumed.log
    assert result.summary["train_iter"] == 20


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_two_ranks_solve_cartpole_over_nccl(stack):
    command = "-m", "rlpipe", "train", "cartpole_ppo", "--set", "policy.cuda=true", "--out", "run"
    assert Torchrun(stack, "--nproc-per-node", 2, *command).status() == 0
    assert Run(Path("run")).summary["status"] == "solved"
