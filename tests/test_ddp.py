"""Data-parallel ranks, and an actor-learner job, under the real torchrun."""

import itertools
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import rlpipe
from rlpipe.compute import threads
from rlpipe.compute.devices import choose_device
from rlpipe.config.dump import as_yaml
from rlpipe.framework.middleware import StepCollector
from rlpipe.framework.router.plan import free_ports
from rlpipe.run import Run
from rlpipe.utils import DDPContext, DistContext, get_rank, get_world_size, torchrun
from tests.framework.router.helpers import LOOPBACK, Torchrun, free_address, until
from tests.kit import build, counters, mean_return, run, settings

EXAMPLE = Path(__file__).parents[1] / "examples" / "ppo_ddp.py"


def assert_one_solved_run():
    (folder,) = Path("runs").iterdir()
    assert Run(folder).summary["status"] == "solved"
    assert Run(folder).summary["best_eval_return"] >= 475
    assert mean_return(folder) > 300


def test_without_torchrun_multi_gpu_is_a_world_of_one():
    assert DDPContext is DistContext
    with DistContext():
        assert (get_rank(), get_world_size()) == (0, 1)
        summary = rlpipe.train(settings("ppo", {"policy.multi_gpu": True}), steps=24).summary
    assert (summary["env_step"], summary["train_iter"]) == (24, 3)


def test_half_of_torchruns_variables_are_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(rlpipe.UsageError, match="start this with torchrun"):
        rlpipe.train(settings())


@pytest.mark.slow
def test_two_ranks_share_gradients_statistics_and_decisions(stack):
    assert Torchrun(stack, "--nproc-per-node", 2, "-m", "tests.ranks", "scenarios").status() == 0


@pytest.mark.slow
def test_a_script_may_open_a_group_that_takes_only_gpu_tensors(stack):
    job = Torchrun(stack, "--nproc-per-node", 2, "-m", "tests.ranks", "the_scripts_own_group_takes_no_cpu_tensor")
    assert job.status() == 0


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, 1), ({"TORCHELASTIC_RUN_ID": "none"}, 8), ({"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "1"}, 1)],
)
def test_a_rank_takes_its_share_of_the_cores_though_torchrun_allows_one_thread(monkeypatch, variables, expected):
    """Torchrun sets `OMP_NUM_THREADS` only for several processes. Otherwise the user has."""
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    for name, value in {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2", **variables}.items():
        monkeypatch.setenv(name, value)
    seen, large = [], {"policy.model.encoder_hidden_size_list": [800, 800]}
    with threads.torch_threads(1):
        cfg, policy = build("ppo", large)
        run(StepCollector(cfg, policy.collect_mode, counters(3)), lambda ctx: seen.append(torch.get_num_threads()))
    assert seen == [expected]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_example_solves_cartpole_on_two_ranks(stack):
    assert Torchrun(stack, "--nproc-per-node", 2, EXAMPLE).status() == 0
    assert_one_solved_run()


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cartpole_ppo", "cartpole_dqn"])
def test_two_nodes_solve_cartpole(stack, preset):
    first, second = Torchrun.two_nodes(stack, "-m", "rlpipe", "train", preset)
    assert first.status() == second.status() == 0
    assert_one_solved_run()
    assert "Solved after" in first.log
    assert "Solved after" not in second.log


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_on_the_other_node(stack):
    first, second = Torchrun.two_nodes(stack, "-m", "tests.ranks", "rank_1_dies")
    assert first.status() == second.status() == 1
    assert "Rank 0 has lost another rank" in first.log


@pytest.mark.slow
def test_a_stuck_rank_ends_the_job_on_both_nodes_and_says_where_it_is(stack):
    first, second = Torchrun.two_nodes(stack, "-m", "tests.ranks", "rank_1_hangs")
    assert first.status() == second.status() == 1
    assert "rank 1 is stuck" in first.log or "Rank 0 has lost another rank" in first.log  # whichever notices first
    assert "rank 1 is stuck" in second.log
    assert "in wait_for_ever" in second.log


@pytest.mark.slow
def test_a_rank_that_never_joins_is_not_awaited_in_silence(stack):
    job = Torchrun(stack, "--nproc-per-node", 2, "-m", "tests.ranks", "rank_1_never_joins")
    assert job.status() == 1
    assert "rank 1 is stuck" in job.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "message"),
    [("rank_1_hangs_in_the_scripts_own_group", "rank 1 is stuck"), ("a_gpu_never_finishes_its_collective", "hangs")],
)
def test_other_hangs_end_the_job_too(stack, what, message):
    job = Torchrun(stack, "--nproc-per-node", 2, "-m", "tests.ranks", what)
    assert job.status() == 1 and "No rank has made progress for 3 s" in job.log and message in job.log


@pytest.mark.slow
def test_two_nodes_go_on_from_the_snapshot_after_one_has_failed(stack):
    rendezvous = "--rdzv-backend", "c10d", "--rdzv-endpoint", free_address()[6:], "--local-addr", LOOPBACK
    command = "--nnodes", 2, *rendezvous, "--max-restarts", 3, "-m", "tests.ranks", "one_machine_fails_once"
    nodes = [Torchrun(stack, *command) for _ in range(2)]
    assert [node.status() for node in nodes] == [0, 0]
    assert "Resuming at env step 144" in nodes[0].log + nodes[1].log and Run(Path("run")).summary["env_step"] == 320


@pytest.mark.slow
def test_the_printed_commands_resume_a_job_on_two_nodes(stack):
    Path("ppo.yaml").write_text(as_yaml(settings("ppo", {"max_env_step": 10**6, "metrics.every_steps": 16})))
    nodes = Torchrun.two_nodes(stack, "-m", "rlpipe", "train", "ppo.yaml", "--out", "run")
    until(lambda: len(Run(Path("run")).metrics) > 2)
    for node in nodes:
        node.process.terminate()
    commands = [shlex.split(line) for line in nodes[0].says(r"torchrun (--nnodes.*)  # on machine", 2)]
    for node in nodes:
        node.status()
    steps, (port,) = Run(Path("run")).summary["env_step"] + 32, free_ports(LOOPBACK, 1)
    resumed = [Torchrun(stack, *words, "--steps", steps, port=port) for words in commands]
    assert [node.status() for node in resumed] == [0, 0] and Run(Path("run")).summary["env_step"] == steps


@pytest.mark.parametrize(
    ("variables", "device", "expected"),
    [
        ({}, "auto", 0),
        ({"RLPIPE_WORKER": "6"}, "auto", 2),
        ({"LOCAL_RANK": "1"}, "cuda", 1),
        ({"LOCAL_RANK": "1"}, "cuda:3", 3),
    ],
)
def test_the_nodes_of_a_job_spread_over_the_gpus(monkeypatch, variables, device, expected):
    for name, value in {"is_available": True, "device_count": 4, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert choose_device(device, False) == torch.device("cuda", expected)


@pytest.mark.slow
def test_an_actor_learner_job_finds_its_nodes_through_torchrun(stack):
    Path("dqn.yaml").write_text(as_yaml(settings("dqn", {"policy.eval.evaluator.eval_freq": 0, "max_env_step": 800})))
    nodes = Torchrun.two_nodes(stack, "-m", "rlpipe", "train", "dqn.yaml", "--out", "run", "--collectors", 1)
    assert [node.status() for node in nodes] == [0, 0]
    assert nodes[1].address(1).startswith("tcp://127.0.0.1:")

    summary = Run(Path("run")).summary
    assert (summary["env_step"], summary["train_iter"]) == (800, 100)
    assert summary["nodes"]["1"]["consumed"] == 800


def test_ranks_agree_on_one_name_at_each_meeting_whatever_earlier_attempts_left(monkeypatch):
    store, local = torch.distributed.HashStore(), threading.local()

    def meet(rank):
        local.rank, local.meetings = rank, itertools.count()
        return [torchrun.open_store(20) for _ in range(3)]

    class PerThread:
        def __next__(self):
            return next(local.meetings)

    monkeypatch.setattr(torchrun, "rendezvous", lambda _: iter([(store, local.rank, 4)]))
    monkeypatch.setattr(torchrun, "_meetings", PerThread())
    for _ in range(5):
        with ThreadPoolExecutor(4) as pool:
            for stores in zip(*pool.map(meet, range(4)), strict=True):
                assert [each.add("count", 1) for each in stores] == [1, 2, 3, 4]
