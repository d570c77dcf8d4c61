"""Two machines: network namespaces of the test's own, joined by a veth pair and to nothing else."""

import shutil
import subprocess
from pathlib import Path

import pytest

from rlpipe.run import Run
from tests.framework.router.helpers import Command

EXAMPLE = "launch", "--package", Path(__file__).parents[3] / "examples", "--main", "dqn_distributed.main"
FIRST, SECOND = "192.0.2.1", "192.0.2.2"


def machine(stack, *unshare):
    """The command prefix that enters a new namespace, and the id of the process that keeps it."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    holder = stack.enter_context(subprocess.Popen([*unshare, "--net", "sh", "-c", "echo; cat"], text=True, **pipes))
    if not holder.stdout.readline():
        pytest.skip(f"network namespaces are not allowed here: {holder.stderr.read().strip()}")
    return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"], holder.pid


def ip(within, commands):
    return subprocess.run([*within, "ip", "-batch", "-"], input=commands, text=True, capture_output=True)


@pytest.fixture
def machines(stack):
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    first, _ = machine(stack, "unshare", "--user", "--map-root-user")
    second, pid = machine(stack, *first, "unshare")
    if (made := ip(first, f"link add cable type veth peer name cable netns {pid}")).returncode:
        pytest.skip(f"a veth pair is not allowed here: {made.stderr.strip()}")
    for within, address in (first, FIRST), (second, SECOND):
        ip(within, f"link set lo up\naddress add {address}/30 dev cable\nlink set cable up").check_returncode()
    return first, second


@pytest.mark.slow
def test_the_example_solves_cartpole_on_two_machines_through_a_partition(stack, machines):
    first, second = machines
    job = Command(stack, *EXAMPLE, "--parallel-workers", 2, "--node-ids", 0, "--ports", 50515, within=first)
    addresses = [job.address(0), job.address(1)]
    assert addresses == [f"tcp://{FIRST}:50515", f"tcp://{FIRST}:50516"]
    options = "--topology", "alone", "--node-ids", 2, "--ports", 50517, "--attach-to", ",".join(addresses)
    remote = Command(stack, *EXAMPLE, "--parallel-workers", 2, *options, within=second)

    job.says("has joined as collector", 2)
    ip(second, "link set cable down").check_returncode()
    job.says("learner: Node [23] is silent", 2)
    ip(second, "link set cable up").check_returncode()
    assert job.status() == remote.status() == 0

    (folder,) = Path("runs").iterdir()
    summary = Run(folder).summary
    assert summary["status"] == "solved"
    assert [summary["nodes"][node_id]["joins"] for node_id in "23"] == [1, 1]
    assert summary["transitions_sent"] == summary["env_step"] + summary["transitions_queued"]
