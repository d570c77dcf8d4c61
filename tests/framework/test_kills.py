"""Resuming real processes: after SIGKILL, on several ranks, and as the learner of a job."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from rlpipe.config.dump import as_yaml
from rlpipe.run import Run
from rlpipe.utils import arrays
from tests.framework.resuming import (
    ALGORITHMS,
    DQN,
    PPO,
    STEPS,
    config,
    finish,
    log,
    newest_slot,
    outcome,
    start,
    statuses,
)
from tests.framework.router.helpers import LOOPBACK, Command, free_address, until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="these fork and send signals")]

WORKERS = {"env.manager": {"type": "subprocess", "workers": 2}}
LANDER = {"env.env_id": "LunarLander-v3"}
HOPPER = {"env.env_id": "Hopper-v5", "policy.model.normalize_obs": True}
PONG = {
    "env.env_id": "PongNoFrameskip-v4",
    "env.kwargs.max_num_frames_per_episode": 400,  # so that games end and begin within the run
    "env.manager.type": "base",
    "policy.model.encoder_hidden_size_list": [4, 4, 4, 8],
    "policy.eval.evaluator.eval_freq": 0,
}

KILLED = {
    **{name: ([changes], 1) for name, changes in ALGORITHMS.items()},
    "dqn-workers": ([DQN, WORKERS], 1),
    "mappo-mixed-workers": ([ALGORITHMS["mappo"], WORKERS, {"env.env_id": "pettingzoo:tests.teams"}], 1),
    "ppo-game-workers": ([ALGORITHMS["ppo-game"], WORKERS], 1),
    "dqn-lander": ([DQN, LANDER], 1),
    "ppo-lander-workers": ([PPO, LANDER, WORKERS], 1),
    "ppo-hopper": ([PPO, HOPPER], 1),
    "ppo-hopper-workers": ([PPO, HOPPER, WORKERS], 1),
    "dqn-pong": ([DQN, PONG, {"policy.other.replay_buffer.replay_buffer_size": 200}], 1),  # large enough for chunks
    "ppo-sticky-pong-workers": ([PPO, PONG, WORKERS, {"env.env_id": "ALE/Pong-v5"}], 1),
    **{
        f"{name}-2-ranks": ([ALGORITHMS[name]], 2)
        for name in (
            "dqn",
            "ppo",
            "ppg",
            "ppo-async",
            "td3bc",
            "ippo-particles",
            "dqn-rnd",
            "r2d2",
            "dagger",
            "gail",
            "ppo-limited",
            "ppo-game",
        )
    },
    "dqn-hindsight-async-2-ranks": ([ALGORITHMS["dqn-hindsight"], {"async_mode": True}], 2),
}
IN_CI = {
    *("dqn", "ppo", "sac", "dqn-async-compiled", "ppo-torch-env", "dqn-workers", "dqn-pong", "ppo-hopper"),
    *(f"{name}-2-ranks" for name in ("dqn", "ppo-async", "r2d2", "gail", "ppo-limited", "ppo-game")),
}
"""One of each kind of state. Every algorithm is also broken off by an exception, in `test_resume.py`."""
CASES = [pytest.param(name, marks=() if name in IN_CI else pytest.mark.exhaustive) for name in KILLED]


def wait_for_step(processes, out, env_step):
    def reached():
        assert all(process.is_alive() for process in processes), log(out)
        return any((row["env_step"] or row["train_iter"]) >= env_step for row in Run(Path(out)).metrics)

    until(reached)


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_is_killed_again_and_again_equals_one_that_never_was(stack, name):
    changes, ranks = KILLED[name]
    chance = random.Random(name)
    finish(stack, config(*changes, {"snapshot.enabled": False}), "whole", ranks)
    for quarter in range(3):
        # The pause keeps a fast run from ending before its kill. Usually the kill comes first.
        env_step = STEPS * quarter // 4 + chance.randrange(64, 96)
        cfg = config(*changes, {"snapshot.every_seconds": 0.03 if quarter == 1 else 0})
        processes = start(stack, cfg, "killed", ranks, pause_at=env_step + 96)
        wait_for_step(processes, "killed", env_step)
        time.sleep(chance.uniform(0, 0.02))
        for process in chance.sample(processes, ranks):
            process.kill()
        assert -signal.SIGKILL in statuses(processes)
    finish(stack, config(*changes), "killed", ranks)

    assert outcome("killed") == outcome("whole")
    assert log("killed").count("Resuming at ") == 3
    assert "start anew" not in log("killed")


def policy_and_counters(out, rank):
    state = newest_slot(out, rank).read()
    policy = state["parts"]["shared policy"]
    del policy["compute_backend"]["captures"]  # only rank 0 evaluates, and so tapes that
    del policy["reward_scale"]["sums"], policy["observation_statistics"]["waiting"]  # these are of the rank's own envs
    return b"".join(arrays.encode([policy, state["ctx"]]))


@pytest.mark.parametrize(
    ("before", "after", "said"), [(1, 2, "new ranks start with fresh"), (2, 1, "ranks that are gone")]
)
def test_another_number_of_ranks_keeps_the_weights_the_optimiser_and_the_counters(stack, before, after, said):
    half = config(DQN, {"max_env_step": STEPS // 2})
    finish(stack, half, "run", before)
    saved = policy_and_counters("run", 0)
    finish(stack, half, "run", after)  # it has no step left, so its snapshot holds just what it has loaded
    assert [policy_and_counters("run", rank) for rank in range(after)] == [saved] * after
    assert f"changes from {before} to {after}" in log("run") and said in log("run")

    updates = Run(Path("run")).summary["train_iter"]
    finish(stack, config(DQN), "run", after)
    assert Run(Path("run")).summary["train_iter"] > updates
    assert len({policy_and_counters("run", rank) for rank in range(after)}) == 1


def test_a_signal_to_one_rank_stops_all_and_damage_on_one_takes_all_back(stack):
    processes = start(stack, config(PPO, {"max_env_step": 10**9}), "run", 2)
    wait_for_step(processes, "run", 128)
    os.kill(processes[1].pid, signal.SIGTERM)
    assert statuses(processes) == [128 + signal.SIGTERM] * 2
    stopped = Run(Path("run")).summary["env_step"]

    damaged = newest_slot("run", 1).path
    damaged.write_bytes(damaged.read_bytes()[:-1])
    cfg = config(PPO, {"max_env_step": stopped + 128})
    finish(stack, cfg, "run", 2)
    assert f"{damaged} is damaged" in log("run")
    assert f"Resuming at env step {stopped - 32}\n" in log("run")
    finish(stack, cfg, "whole", 2)
    assert outcome("run") == outcome("whole")


def test_ranks_that_died_during_their_first_snapshot_start_over(stack):
    finish(stack, config(PPO), "whole", 2)
    finish(stack, config(PPO, {"max_env_step": 32}), "run", 2)
    shutil.rmtree("run/snapshot/rank1")
    Path("run/summary.json").unlink()
    finish(stack, config(PPO), "run", 2)
    assert "starts over" in log("run")
    assert outcome("run") == outcome("whole")


def test_a_running_collector_rejoins_a_learner_that_was_stopped_and_one_that_was_killed(stack):
    cfg = config(DQN, {"exp_name": "run", "max_env_step": None, "policy.eval.evaluator.eval_freq": 0})
    Path("dqn.yaml").write_text(as_yaml(cfg))
    address, run = free_address(), Run(Path("run"))
    launch = "launch", "--main", "tests.framework.resuming.node", "--peer-timeout", 200
    collector = Command(stack, *launch, "--node-ids", 1, "--attach-to", address)

    def learner():
        job = Command(stack, *launch, "--address", LOOPBACK, "--ports", address.rpartition(":")[2])
        job.says("Node 1 has joined as collector")
        rows = len(run.metrics)
        until(lambda: len(run.metrics) > rows + 3)
        return job

    first = learner()
    first.process.send_signal(signal.SIGTERM)
    assert first.status() == 128 + signal.SIGTERM
    assert f"RLPIPE_RESUME={run.path.resolve()}" in first.log
    stopped = run.summary["env_step"]

    second = learner()
    assert f"Resuming at env step {stopped}\n" in second.log
    os.kill(int(Path("learner.pid").read_text()), signal.SIGKILL)
    assert second.status() == 1

    third = learner()
    Path("end").touch()
    assert third.status() == collector.status() == 0
    assert "Restart" not in collector.log
    summary, steps = run.summary, [row["env_step"] for row in run.metrics]
    assert steps == sorted(set(steps))
    assert summary["nodes"]["1"]["joins"] == 3
    assert summary["transitions_consumed"] == summary["env_step"] > stopped
