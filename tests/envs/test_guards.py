"""Envs that exit or hang outside a worker's step."""

import signal
from functools import partial

import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rlpipe
from rlpipe import RunError
from rlpipe.cli import main
from rlpipe.envs import SerialEnvManager, SubprocessEnvManager, VectorEnvManager
from rlpipe.envs.factory import make_manager
from rlpipe.utils.signals import Stopped
from tests.envs.helpers import trajectory
from tests.envs.unruly import Quitter
from tests.kit import settings
from tests.toys import Counter

QUITTER = "tests.envs.unruly:Quitter-v0"


@pytest.mark.parametrize("where", ["make", "reset", "step", "close"])
@pytest.mark.parametrize("manager", [SerialEnvManager, lambda fns: VectorEnvManager(lambda n: SyncVectorEnv(fns), 1)])
def test_sys_exit_in_an_env_is_a_failure(manager, where):
    with pytest.raises(RunError, match=r"(?i)env.* called sys\.exit\(0\)"):
        trajectory(manager([partial(Quitter, where)]), 1)


def test_sys_exit_in_a_worker_is_reported_with_its_traceback():
    with pytest.raises(RunError, match=r"(?s)Env 1 .* called sys\.exit\(0\).*in step"):
        trajectory(SubprocessEnvManager([Counter, partial(Quitter, "step")], {"workers": 1}), 1)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_an_async_vector_env_whose_worker_exits_fails_and_closes(order):
    env_fns = [Counter, partial(Quitter, "step")][::order]
    with pytest.raises(RunError, match="at step 1, lost a worker"):
        trajectory(VectorEnvManager(lambda n: AsyncVectorEnv(env_fns, context="spawn"), 2), 1)


@pytest.mark.parametrize("where", ["make", "step", "close"])
def test_the_command_fails_and_names_the_env_that_exits(where, capsys):
    assert main(["train", "--algo", "ppo", "--env", QUITTER, "--set", f"env.kwargs.where={where}"]) == 1
    assert "Quitter-v0 called sys.exit(0)" in capsys.readouterr().err


def test_a_second_signal_during_a_step_is_not_blamed_on_the_env():
    with pytest.raises(Stopped):
        trajectory(SerialEnvManager([partial(Quitter, "step", "stop")]), 1)


@pytest.mark.parametrize(
    ("manager", "fault", "seconds"),
    [("auto", "hang", 0.2), ("vector", "hang", 0.2), pytest.param("subprocess", "deadlock", 3, marks=pytest.mark.slow)],
)
def test_a_constructor_that_hangs_ends_the_run(manager, fault, seconds):
    env = {"env_id": QUITTER, "kwargs": {"where": "make", "fault": fault}}
    env["manager"] = {"type": manager, "reset_timeout": seconds}
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(RunError, match=r"hung.*env\.manager\.reset_timeout"):
        rlpipe.train(settings("dqn", {"env": env}))
    with pytest.raises(RunError, match=r"hung.*env\.manager\.reset_timeout"):
        trajectory(make_manager(env, 1), 0)
    assert signal.getsignal(signal.SIGALRM) is handler


def test_a_first_reset_that_hangs_in_this_process_names_its_env():
    with pytest.raises(RunError, match=r"Env 1 .*hung"):
        trajectory(SerialEnvManager([Counter, partial(Quitter, "reset", "hang")], {"reset_timeout": 0.5}), 0)
