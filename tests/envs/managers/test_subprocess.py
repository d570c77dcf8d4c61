import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pynng
import pytest

from rlpipe import RunError, UsageError
from rlpipe.envs import SerialEnvManager, SubprocessEnvManager
from rlpipe.envs.factory import make_manager
from rlpipe.envs.managers.step import EnvsRestarted
from rlpipe.framework.middleware import StepCollector, eps_greedy_handler
from rlpipe.functional import episode_continues
from tests.envs.faulty import Faulty
from tests.envs.helpers import assert_same_trajectory, trajectory
from tests.kit import build, run
from tests.shop import Shop
from tests.toys import Counter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")

ZEROS = np.zeros(4, int)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def noted_pids():
    return {int(path.suffix[1:]) for path in Path().glob("pid.*")}


def survivors():
    """Of the processes that `Faulty` has noted."""
    alive = []
    for pid in noted_pids():
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z":
                alive.append(pid)
        except (FileNotFoundError, ProcessLookupError):
            pass
    return alive


def one_of_four(fault, index=2, once=False, **cfg):
    env_fn = [partial(Faulty, fault if each == index else None, once) for each in range(4)]
    return SubprocessEnvManager(env_fn, {"workers": 2, **cfg})


@pytest.mark.parametrize(("env_id", "workers"), [("CartPole-v1", 2), ("Pendulum-v1", 1), ("FrozenLake-v1", 3)])
def test_trajectories_are_those_of_the_in_process_manager(env_id, workers):
    env_fn = [lambda: gymnasium.make(env_id, max_episode_steps=25)] * 5
    ours = trajectory(SubprocessEnvManager(env_fn, {"workers": workers}), 80, seed=1)
    assert_same_trajectory(ours, trajectory(SerialEnvManager(env_fn), 80, seed=1))
    assert {index for step in ours[1] for index in step.episodes} == set(range(5))


def test_workers_start_on_first_use_close_their_envs_and_leave_nothing():
    descriptors = set(os.listdir("/proc/self/fd"))  # noqa: PTH208
    envs = one_of_four(None)
    assert not noted_pids()
    envs.reset(range(4))
    assert len(survivors()) == 2
    envs.close()
    envs.close()
    assert not survivors()
    assert Path("closed").read_text() == "xxxx"
    assert set(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208
    envs.reset(range(4))
    del envs
    assert not survivors()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)Env 2 .*raised ValueError.*Traceback.*faulty\.py.*in step"),
        ("exit", "Env 2 stopped.*exited with status 3"),
        ("kill", "Env 2 stopped.*killed by SIGKILL"),
        ("hang", "Env 2 hung.*env.manager.step_timeout"),
    ],
)
def test_a_failure_at_step_7_names_its_env_and_leaves_no_process(fault, message):
    envs = one_of_four(fault, step_timeout=2 if fault == "hang" else 60)
    envs.reset(range(4))
    for _ in range(6):
        envs.step(ZEROS)
    with pytest.raises(RunError, match=message):
        envs.step(ZEROS)
    wait_until(lambda: not survivors())


@pytest.mark.parametrize("fault", ["raise", "exit", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_restart_makes_up_no_transition_and_loses_none_of_other_workers(fault):
    with closing(one_of_four(fault, 3, once=True, max_restarts=1, step_timeout=2 if fault == "hang" else 60)) as envs:
        envs.reset(range(4))
        for _ in range(6):
            envs.step(ZEROS)
        with pytest.raises(EnvsRestarted) as caught:
            envs.step(ZEROS)
        assert (caught.value.indices, caught.value.obs[:, 0].tolist()) == ([2, 3], [6, 6, 0, 0])
        steps = [envs.step(ZEROS) for _ in range(10)]
    assert steps[0].next_obs[:, 0].tolist() == [7, 7, 1, 1]
    assert [step.episodes for step in steps if step.episodes] == [
        {0: (10, 10, {}), 1: (10, 10, {})},
        {2: (10, 10, {}), 3: (10, 10, {})},
    ]
    wait_until(lambda: not survivors())


def test_restarts_run_out():
    envs = one_of_four("raise", max_restarts=1)
    envs.reset(range(4))
    with pytest.raises(RunError, match=r"(?s)Env 2 .*All 1 of env.manager.max_restarts"):
        for _ in range(20):
            try:
                envs.step(ZEROS)
            except EnvsRestarted:
                continue
    assert not survivors()


@pytest.mark.parametrize("manager", [SerialEnvManager, SubprocessEnvManager])
def test_every_player_can_be_asked(manager):
    with closing(manager([lambda: gymnasium.make("CartPole-v1")] * 3, {"workers": 2})) as envs:
        answers = envs.ask_runners("reset", [(5,), (6,), (7,)])
        assert np.array_equal(answers, envs.reset([5, 6, 7]))
        assert envs.ask_runners("episode") == [(0, 0, {})] * 3


def test_workers_start_beside_an_open_socket_and_outlive_the_thread_that_started_them():
    with pynng.Rep0(listen="inproc://beside"), closing(SubprocessEnvManager([Counter])) as envs:
        starter = threading.Thread(target=envs.reset, args=([0],))
        starter.start()
        starter.join()
        assert envs.step(ZEROS[:1]).next_obs.tolist() == [[1]]


def test_bad_factories_and_settings_are_explained():
    lock = threading.Lock()
    for env_fn, error, message in [
        ([lambda: lock], UsageError, "env 0 cannot be sent to a worker"),
        ([lambda: "CartPole-v1"], UsageError, "gymnasium.Env"),
        ([Counter, lambda: gymnasium.make("CartPole-v1")], UsageError, "Env 1 .*make the two agree"),
        ([Counter, lambda: 1 / 0], RunError, "(?s)Env 1 could not be made.*Traceback"),
    ]:
        with pytest.raises(error, match=message):
            trajectory(SubprocessEnvManager(env_fn, {"workers": 2}), 0)
    with pytest.raises(UsageError, match=r"set env\.manager\.type to subprocess"):
        SerialEnvManager([Counter], {"max_restarts": 1})


@pytest.mark.parametrize(
    ("manager", "expected"),
    [
        ({}, SerialEnvManager),
        ({"type": "subprocess"}, SubprocessEnvManager),
        ({"max_restarts": 1}, SubprocessEnvManager),
    ],
)
def test_the_config_chooses_the_manager(manager, expected):
    assert type(make_manager({"env_id": "CartPole-v1", "manager": manager}, 2)) is expected


@contextmanager
def script(body):
    """A user's script with no `__main__` guard, in a process group of its own as under a shell."""
    Path("script.py").write_text(
        "import os, signal, sys, gymnasium, numpy as np\n"
        "from rlpipe.envs import SubprocessEnvManager\n"
        "from tests.envs.faulty import Faulty\n" + body
    )
    with subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            process.kill()


def test_workers_load_neither_the_script_nor_torch_and_know_the_ids_that_it_registers():
    body = """
print("script", flush=True)
class Mine(Faulty):
    def observe(self):
        return np.float32(["torch" in sys.modules])
gymnasium.register("Mine-v0", Mine)
envs = SubprocessEnvManager([lambda: gymnasium.make("Mine-v0")] * 2, {"workers": 2})
print(envs.reset([0, 1]).tolist())
"""
    with script(body) as process:
        assert process.communicate()[0] == "script\n[[0.0], [0.0]]\n"
    assert len(noted_pids()) == 2 and not survivors()  # though the script never called close


@pytest.mark.slow_after_first
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_nothing_outlives_the_parent_even_an_env_that_is_stuck_or_its_child(number):
    body = """
signal.signal(signal.SIGINT, signal.default_int_handler)
envs = SubprocessEnvManager([Faulty, lambda: Faulty("hang")], {"workers": 2})
envs.reset([0, 1])
while True:
    envs.step(np.zeros(2, int))
"""
    with script(body) as process:
        wait_until(Path("failed").exists)
        assert len(survivors()) == 3
        assert "/dev/shm" not in Path(f"/proc/{process.pid}/maps").read_text()  # a named block could be left behind
        process.send_signal(number)
        process.wait()
    wait_until(lambda: not survivors())


def test_a_parent_that_handles_ctrl_c_or_a_job_wide_sigterm_keeps_its_workers():
    body = """
signal.signal(signal.SIGINT, lambda *_: None)
envs = SubprocessEnvManager([Faulty])
envs.reset([0])
os.killpg(0, signal.SIGINT)
os.kill(next(int(name[4:]) for name in os.listdir() if name.startswith("pid.")), signal.SIGTERM)
print([envs.step(np.zeros(1, int)).next_obs.item() for _ in range(3)])
"""
    with script(body) as process:
        assert process.communicate()[0] == "[1.0, 2.0, 3.0]\n"


def test_a_collector_cuts_the_stream_at_each_restart_and_records_only_real_steps():
    cfg, policy = build("dqn", {"policy.collect.n_sample": 28})
    envs = SubprocessEnvManager([Faulty, partial(Faulty, "raise")], {"workers": 2, "max_restarts": 2})
    rollout = run(eps_greedy_handler(cfg), StepCollector(cfg, policy.collect_mode, envs))[0].trajectories
    assert rollout.obs[..., 0].T.tolist() == [[*range(10), *range(4)], [*range(6), *range(6), 0, 1]]
    assert (rollout.next_obs == rollout.obs + 1).all() and not rollout.terminated.any()
    continues = episode_continues(rollout.terminated, rollout.truncated, rollout.stream)
    assert [np.flatnonzero(~linked).tolist() for linked in continues.T] == [[9, 13], [5, 11, 13]]


class Mortal(Shop):
    def pid(self):
        return os.getpid()


@pytest.mark.slow
def test_a_worker_that_dies_while_idle_is_restarted_by_whoever_asks_next():
    def kill():
        os.kill(envs.call("pid", indices=1)[0], signal.SIGKILL)

    with closing(SubprocessEnvManager([Mortal] * 2, {"workers": 2, "max_restarts": 2})) as envs:
        envs.call("promote")
        kill()  # before any episode
        assert envs.get_attr("level") == [1, 1]
        envs.reset([0, 1])
        envs.step(ZEROS[:2])
        kill()
        assert [history is None for history in envs.state_dict()["envs"]] == [False, True]
        assert envs.call("promote") == [2, 2]
        with pytest.raises(EnvsRestarted) as caught:
            envs.step(ZEROS[:2])
        assert caught.value.indices == [1]
        envs.step(ZEROS[:2])
        assert envs.get_attr("time") == [2, 1]
        kill()
        with pytest.raises(RunError, match="are used up"):
            envs.get_attr("time")
