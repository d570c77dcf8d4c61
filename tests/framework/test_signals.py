"""One request to stop that reaches a process twice: from a cluster's scheduler, and forwarded by its parent."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from rlpipe.config.dump import as_yaml
from rlpipe.run import Run
from rlpipe.run.weights import load_weights
from rlpipe.utils.signals import StopRequest
from tests.framework.resuming import newest_slot
from tests.framework.router.helpers import LOOPBACK, Command, Torchrun, is_alive, until
from tests.kit import settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look at processes through /proc")


def descendants(pid):
    children = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(path.read_text().rpartition(") ")[2].split()[1]) == pid:
                children.append(int(path.parent.name))
    children.sort()
    return [each for child in children for each in (child, *descendants(child))]


def training(stack, kind, *arguments):
    """A job that has written some metrics, and all the processes below the one that was started."""
    changes = {"env.manager": {"type": "subprocess", "workers": 1}, "metrics.every_steps": 8}
    Path("dqn.yaml").write_text(as_yaml(settings("dqn", {**changes, "policy.eval.evaluator.eval_freq": 0})))
    job = kind(stack, *arguments, "dqn.yaml", "--out", "run")
    until(lambda: len(Run(Path("run")).metrics) > 3 or job.process.poll() is not None)
    return job, descendants(job.process.pid)


def assert_stopped_whole():
    run = Run(Path("run"))
    assert run.summary["status"] == "stopped"
    assert newest_slot("run").read()["ctx"]["env_step"] == run.summary["env_step"] > 0
    assert load_weights(run.weights_path("last"))[1]["env_step"] == run.summary["env_step"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_of_a_job_leaves_a_snapshot_and_the_last_weights(stack, number):
    job, below = training(stack, Command, "train", "--collectors", 1, "--address", LOOPBACK)
    assert len(below) > 2  # the learner, the collector and env workers
    for pid in (*below, job.process.pid):
        os.kill(pid, number)
    assert job.status() == 128 + number
    assert_stopped_whole()
    assert "Traceback" not in job.log
    until(lambda: not any(map(is_alive, below)))


@pytest.mark.slow
def test_sigterm_to_torchrun_and_all_its_ranks_leaves_a_snapshot_and_the_last_weights(stack):
    job, below = training(stack, Torchrun, "--nproc-per-node", 2, "-m", "rlpipe", "train")
    for pid in below:
        os.kill(pid, signal.SIGTERM)
    job.says("Stopping after this iteration")
    job.process.terminate()
    job.status()
    assert_stopped_whole()


def test_sigterm_twice_at_once_as_from_the_timeout_command_is_one_request():
    stop = StopRequest()
    with stop.listening(""):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert stop.signal == signal.SIGTERM
