import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from rlpipe.cli import ditask, main
from rlpipe.framework import current_task, launch, task
from rlpipe.framework.router import launcher
from rlpipe.utils.errors import UsageError
from tests.framework.router.helpers import LOOPBACK, Command, freeze, is_alive, thaw, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at processes through /proc")

MAINS = "tests.framework.router.mains"


def start(stack, function, workers, *options):
    return Command(stack, "launch", "--main", f"{MAINS}.{function}", "--parallel-workers", workers, *options)


def pid(job, node_id, life=1):
    return int(job.says(rf"node {node_id} \w+: pid (\d+)\n", life)[life - 1])


def network_sockets(pid):
    """The local addresses of a process's TCP and UDP sockets, as the kernel spells them."""
    files = {os.path.realpath(path).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6", "udp", "udp6") if (path := Path(f"/proc/{pid}/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in files}


def test_launching_from_python_links_a_star_and_leaves_logging_to_the_user(capfd):
    results = launch(f"{MAINS}.neighbours", parallel_workers=3, topology="star", node_ids=5, labels="a,b")
    assert results == ["[[6, 7], ['a', 'b']]", "[[5], ['a', 'b']]", "[[5], ['a', 'b']]"]
    log = capfd.readouterr().err
    assert "node 5: NNG listen on ipc://" in log
    assert "my format, node 7: hello" in log


@pytest.mark.slow
def test_a_function_may_use_the_default_task_but_not_what_cannot_be_copied():
    assert launch(lambda: str(task is current_task() and sorted(task.labels)), labels="a") == ["['a', 'node.0']"]
    with socket.socket() as opened, pytest.raises(UsageError, match="make that object inside main"):
        launch(lambda: opened)


def test_ditask_runs_a_function_from_a_package(monkeypatch):
    Path("code").mkdir()
    Path("code/script.py").write_text("def main():\n    open('ran', 'w').close()")
    monkeypatch.setattr("sys.argv", ["ditask", "--package", "code", "--main", "script.main"])
    assert ditask() == 0
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--main", "absent.main"], "there is no module absent"),
        (["--main", "os.absent"], "is no function"),
        (["--main", "os.getpid", "--package", "absent"], "is not a folder"),
        (["--main", "os.getpid", "--address", LOOPBACK, "--ports", "TAKEN"], "in use"),
    ],
)
def test_bad_usage_is_refused_without_a_traceback(arguments, cause, capfd):
    with socket.create_server((LOOPBACK, 0)) as taken:
        assert main(["launch", *(each.replace("TAKEN", str(taken.getsockname()[1])) for each in arguments)]) == 2
    log = capfd.readouterr().err
    assert cause in log
    assert "Traceback" not in log


@pytest.mark.parametrize(
    ("number", "function", "options", "addresses"),
    [
        pytest.param(signal.SIGINT, "idle", [], set(), marks=pytest.mark.slow),
        (signal.SIGTERM, "idle", ["--protocol", "tcp"], {"0100007F"}),
        pytest.param(signal.SIGKILL, "stubborn", [], set(), marks=pytest.mark.slow),
        (signal.SIGKILL, "idle", [], set()),
    ],
)
def test_no_worker_listens_beyond_loopback_or_outlives_its_launcher(stack, number, function, options, addresses):
    job = start(stack, function, 2, *options)
    workers = [pid(job, 0), pid(job, 1)]
    for worker in workers:
        assert network_sockets(worker) == addresses
        assert os.getsid(worker) == worker

    job.process.send_signal(number)
    assert job.status() == (-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not any(map(is_alive, workers)))
    assert "Traceback" not in job.log


@pytest.mark.slow
def test_a_deterministic_error_ends_the_job_after_restarts_with_back_off(stack):
    job = start(stack, "broken_collector", 2, "--max-restarts", 2)
    assert job.status() == 1
    assert re.findall(r"Restart (\d) of 2 in (\S+) s", job.log) == [("1", "0.5"), ("2", "1.0")]
    assert "return 1 / 0" in job.log
    assert "error: Node 1 collector failed: ZeroDivisionError" in job.log
    assert not is_alive(pid(job, 0))


@pytest.mark.slow
def test_collectors_come_and_go_but_a_dead_learner_ends_the_job(stack):
    job = start(stack, "idle", 4, "--max-restarts", 1)
    workers = [pid(job, node_id) for node_id in range(4)]
    os.kill(workers[1], signal.SIGKILL)
    job.says("node 0 learner: 1 joined", 2)
    job.says("node 2 collector: 1 joined", 2)
    os.kill(pid(job, 1, life=2), signal.SIGKILL)
    job.says("SIGKILL .*. It has no restarts left; the job goes on")
    os.kill(workers[2], signal.SIGTERM)
    job.says("Node 2 collector was stopped; the job goes on")

    os.kill(workers[0], signal.SIGKILL)
    assert job.status() == 1
    assert "error: Node 0 learner was killed by SIGKILL" in job.log
    assert not any(map(is_alive, workers))


@pytest.mark.slow
def test_a_frozen_node_is_dropped_and_returns_to_those_that_it_dials_and_those_that_dial_it(stack):
    job = start(stack, "idle", 3, "--peer-timeout", 4)
    job.says(r": \d joined", 6)
    freeze(stack, pid(job, 1))
    job.says(": 1 silent", 2)
    thaw(pid(job, 1))
    job.says(r": \d joined", 10)
    Path("end").touch()
    assert job.status() == 0


@pytest.mark.slow
def test_the_learners_error_is_the_jobs_though_another_exits_first(capfd):
    assert main(["launch", "--main", f"{MAINS}.misused_learner", "--parallel-workers", "2"]) == 2
    assert "error: Node 0 learner failed: the true cause" in capfd.readouterr().err


@pytest.mark.slow
def test_the_learner_may_take_its_time_at_the_end_but_a_straggler_may_not(monkeypatch):
    monkeypatch.setattr(launcher, "_LINGER_SECONDS", 0.1)
    assert launch(f"{MAINS}.slow_last_save", parallel_workers=3) == ["saved", None, None]


@pytest.mark.slow
def test_a_worker_that_calls_exit_still_delivers_its_messages():
    launch(f"{MAINS}.send_and_exit", parallel_workers=2)


@pytest.mark.parametrize(("typed", "meant"), [("parallel_worker", "parallel_workers"), ("packge", "package")])
def test_a_mistyped_keyword_gets_a_suggestion(typed, meant):
    with pytest.raises(UsageError, match=f"did you mean {meant}"):
        launch("os.getpid", **{typed: 2})
