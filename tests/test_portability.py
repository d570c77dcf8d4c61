"""Only Linux is tested. This takes away what Windows lacks, which covers what macOS lacks too."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib, os, pkgutil, select, signal, socket, sys

# These have their own code for each system, and choose it by its real name.
import filelock, gymnasium, pynng, subprocess, tensorboardX, torch._dynamo

for name in "fcntl grp pty pwd resource termios".split():
    sys.modules[name] = None
POSIX_ONLY = {
    os: "fork killpg getuid geteuid getpgid setsid sched_getaffinity sysconf uname memfd_create fdatasync pread"
    " posix_fallocate register_at_fork O_ASYNC O_DIRECTORY WNOHANG",
    signal: "SIGKILL SIGHUP SIGALRM SIGPIPE SIGCHLD SIGSTOP SIGCONT SIGUSR1 SIGQUIT alarm setitimer pthread_sigmask",
    select: "poll epoll POLLIN",
    socket: "AF_UNIX",
}
for module, names in POSIX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)

import rlpipe
from tests.framework.resuming import newest_slot
from tests.kit import same_weights

PROGRAMS = ("rlpipe.__main__", "rlpipe.envs.managers.worker")  # the second is started only where the system is POSIX
for module in pkgutil.walk_packages(rlpipe.__path__, "rlpipe."):
    if module.name not in PROGRAMS:
        importlib.import_module(module.name)

for preset in ("cartpole_ppo", "cartpole_dqn"):
    run = rlpipe.resume(rlpipe.train(preset, steps=1024), steps=2048)
    assert run.summary["env_step"] >= 2048 and run.summary["train_iter"] > 0
    saved = newest_slot(run.path).read()["parts"]["shared policy"]["model"]
    assert same_weights(rlpipe.load_policy(run, checkpoint="last").policy.weights(), saved)
"""


@pytest.mark.slow
def test_it_imports_trains_and_resumes_without_what_only_posix_has():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
