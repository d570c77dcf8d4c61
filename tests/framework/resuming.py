"""Small runs to break off and resume, and the comparison with one that was never broken off."""

import json
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import rlpipe
from rlpipe.config import compile_config, load_config
from rlpipe.framework import task
from rlpipe.framework.router.plan import free_ports
from rlpipe.framework.session.session import Session
from rlpipe.policy import OfflineSettings
from rlpipe.policy.registry import algorithm
from rlpipe.recipes import pipeline
from rlpipe.run import Run
from rlpipe.run.snapshot import slots
from tests.framework.router.helpers import LOOPBACK
from tests.games import TICTACTOE
from tests.recorded import random_play

STEPS = 640

REPLAY = {
    "policy.learn.lr_schedule": "constant",
    "policy.random_collect_size": 48,
    "policy.learn.update_per_collect": 2,
    "policy.other.replay_buffer.replay_buffer_size": 150,  # so that the ring wraps
}
DQN = {
    "policy.type": "dqn",
    **REPLAY,
    "policy.nstep": 3,
    "policy.learn.target_update_freq": 7,
    "policy.other.eps": {"type": "linear", "start": 1.0, "end": 0.1, "decay": 400},
}
PPO = {"policy.type": "ppo", "policy.learn.lr_schedule": "constant", "policy.learn.epoch_per_collect": 1}
PPG = {
    "policy.type": "ppg",
    "policy.learn.update_per_collect": 2,
    "policy.learn.aux_freq": 3,
    "policy.learn.aux_train_epoch": 1,
    "policy.other.replay_buffer.policy": {"replay_buffer_size": 16, "max_use": 3},
    "policy.other.replay_buffer.value": {"replay_buffer_size": 48, "max_use": 9},
}
CONTINUOUS = {"env.env_id": "Pendulum-v1", "env.kwargs.max_episode_steps": 30}
RECORDED = {"policy.dataset": "data.npz", "policy.learn.update_per_collect": 16}
MEMORY = {"policy.model.rnn": "gru", "policy.model.rnn_size": 4, "policy.learn.sequence_length": 2}
SEQUENCES = {**MEMORY, "policy.learn.burn_in": 2}
LIMITED = {"env.env_id": "tests.experts:Throttle", "policy.constraints": {"fuel": 2}}
GAME = {"env.env_id": TICTACTOE, "games": {"pool_every": 40, "pool_size": 3, "pool_share": 0.5}}

ALGORITHMS = {
    "dqn": DQN,
    "ppo": PPO,
    "ppo-continuous": {**PPO, **CONTINUOUS, "policy.model.normalize_obs": True, "policy.learn.lr_schedule": "linear"},
    "ppg": PPG,
    "sac": {"policy.type": "sac", **REPLAY, **CONTINUOUS},
    "td3": {"policy.type": "td3", **REPLAY, **CONTINUOUS, "policy.learn.actor_update_freq": 3},
    "dqn-priorities-quantiles": {**DQN, "policy.priority": True, "policy.model.num_quantiles": 3},
    "dqn-masks": {**DQN, "env.env_id": "Taxi-v4", "env.kwargs.max_episode_steps": 30},
    "dqn-stacked": {**DQN, "env.frame_stack": 3},
    "dqn-hindsight": {**DQN, "policy.nstep": 1, "policy.her": True, "env.env_id": "tests.goals:FourBits"},
    "sac-hindsight-on-device": {
        **REPLAY,
        "policy.type": "sac",
        "policy.her": True,
        "policy.storage": "device",
        "env.env_id": "tests.goals:Reach",
    },
    "dqn-compiled": {**DQN, "policy.compile": True},
    "ppo-compiled": {**PPO, "policy.compile": True, "policy.learn.batch_size": 6, "policy.learn.lr_schedule": "linear"},
    "ppo-recurrent": {**PPO, "policy.model.rnn": "lstm", "policy.learn.sequence_length": 4, "policy.reward_norm": True},
    "ppo-kl-radam": {**PPO, "policy.learn.lr_schedule": "kl", "policy.learn.optimizer": "torch.optim:RAdam"},
    "dqn-on-device": {**DQN, "policy.storage": "device", "policy.priority": True, "policy.reward_norm": True},
    "ppo-bf16": {
        **PPO,
        "policy.precision": "bf16",
        "policy.model.encoder_hidden_size_list": [32, 32],
        "policy.storage": "device",
    },
    "ppo-torch-env": {**PPO, "env.env_id": "rlpipe/CartPole-v1", "policy.compile": True, "async_mode": True},
    "dqn-torch-env": {
        **DQN,
        "env.env_id": "tests.torch_envs:Queues",
        "env.frame_stack": 2,
        "env.info_keys.waiting": "sum",
    },
    "impala": {"policy.type": "impala"},
    "dqn-async-compiled": {**DQN, "async_mode": True, "policy.compile": True},
    "ppo-async": {**PPO, "async_mode": True, "policy.model.normalize_obs": True},
    "bc": {"policy.type": "bc", **RECORDED, "policy.learn.lr_schedule": "cosine"},
    "discrete-cql": {"policy.type": "discrete_cql", **RECORDED, "policy.nstep": 3, "policy.priority": True},
    "cql": {"policy.type": "cql", **RECORDED, **CONTINUOUS, "policy.reward_norm": True},
    "iql": {"policy.type": "iql", **RECORDED, **CONTINUOUS, "policy.storage": "device"},
    "td3bc": {"policy.type": "td3bc", **RECORDED, **CONTINUOUS},
    "dqn-with-dataset": {**DQN, "policy.dataset": "data.npz", "policy.priority": True},
    "mappo": {**PPO, "policy.type": "mappo", "env.env_id": "tests.teams:Comings", "policy.learn.batch_size": 32},
    "ippo-particles": {
        **PPO,
        "policy.type": "ippo",
        "policy.model.normalize_obs": True,
        "env.env_id": "pettingzoo:mpe2.simple_speaker_listener_v4",
    },
    "c51": {**DQN, "policy.type": "c51", "policy.priority": True, "policy.model.n_atom": 5},
    "iqn": {**DQN, "policy.type": "iqn", "policy.model.num_quantiles": 3},
    "pqn": {**PPO, "policy.type": "pqn", "policy.other.eps.decay": 400},
    "discrete-sac": {"policy.type": "discrete_sac", **REPLAY},
    "ddpg": {"policy.type": "ddpg", **REPLAY, **CONTINUOUS},
    "tqc": {"policy.type": "tqc", **REPLAY, **CONTINUOUS, "policy.model.num_quantiles": 4},
    "dqn-rnd": {**DQN, "policy.rnd_exploration.weight": 0.5},
    "ppo-rnd-async": {**PPO, "policy.rnd_exploration.weight": 0.5, "async_mode": True},
    "r2d2": {**DQN, **SEQUENCES, "policy.type": "r2d2", "policy.model.rnn_inputs": ["action", "reward"]},
    "dqn-own-cell-with-dataset": {
        **DQN,
        **SEQUENCES,
        "policy.model.rnn": "tests.cells:FastWeights",
        "policy.dataset": "data.npz",
        "env.frame_stack": 2,
    },
    "sac-recurrent": {"policy.type": "sac", **REPLAY, **CONTINUOUS, **SEQUENCES, "policy.rnd_exploration.weight": 0.5},
    "td3-recurrent": {"policy.type": "td3", **REPLAY, **SEQUENCES, "env.env_id": "rlpipe/Pendulum-v1"},
    "impala-recurrent": {"policy.type": "impala", **MEMORY, "policy.model.rnn_inputs": ["reward"]},
    "mappo-recurrent": {
        **PPO,
        **MEMORY,
        "policy.type": "mappo",
        "env.env_id": "tests.teams:Comings",
        "policy.learn.batch_size": 32,
    },
    "bc-recurrent": {"policy.type": "bc", **RECORDED, **SEQUENCES, "policy.model.rnn_inputs": ["action"]},
    "dagger": {"policy.type": "dagger", **REPLAY, "policy.expert": "tests.experts:balance"},
    "gail": {
        **PPO,
        "policy.type": "gail",
        "policy.dataset": "data.npz",
        "policy.reward_model_kwargs": {"update_per_collect": 1},
    },
    "ppo-limited": {**PPO, **LIMITED, "policy.learn.critic_warmup": 100},
    "sac-limited": {
        "policy.type": "sac",
        **REPLAY,
        **LIMITED,
        "policy.learn.critic_warmup": 100,
        "policy.learn.clone_weight": 1,
    },
    "ppo-game": {**PPO, **GAME, **MEMORY, "games.opponents": ["self", "self", "random"]},
    "dqn-game-async": {**DQN, **GAME, "async_mode": True},
    "ippo-game": {**PPO, **GAME, "policy.type": "ippo", "env.env_id": "tests.games:Pennies"},
    "own": {**DQN, "policy.type": "tests.own:Ensemble", "policy.model.encoder": "tests.own:Features"},
}
"""Each of these is broken off by an exception, and by SIGKILL. A new algorithm needs only a row here."""


def config(*changes):
    """CartPole, 16 steps an iteration, and a snapshot after each. Offline, updates take the place of steps."""
    base = {
        "max_env_step": STEPS,
        "snapshot": {"every_seconds": 0},
        "metrics": {"every_steps": 40},
        "checkpoint": {"train_freq": 15, "keep": 2},
        "env": {"env_id": "CartPole-v1", "collector_env_num": 2, "evaluator_env_num": 1, "n_evaluator_episode": 1},
        "policy": {
            "num_threads": 1,
            "model": {"encoder_hidden_size_list": [8]},
            "collect": {"n_sample": 16},
            "learn": {"batch_size": 8},
            "eval": {"evaluator": {"eval_freq": 25}},
        },
    }
    cfg = load_config(base, {key: value for change in changes for key, value in change.items()})
    if "dataset" in cfg.policy and not Path("data.npz").exists():
        np.savez("data.npz", **random_play(cfg.env.env_id))
    if issubclass(algorithm(cfg.policy.type).Settings, OfflineSettings):
        cfg.policy.max_updates = cfg.pop("max_env_step")
    return cfg


def outcome(path):
    """All that a run leaves, times aside."""
    run = Run(Path(path))
    return {
        "weights": {file.name: _tensors_and_header(file) for file in run.checkpoint_dir.glob("*.safetensors")},
        "metrics": [{**row, "wall_seconds": None} for row in run.metrics],
        "summary": {key: value for key, value in run.summary.items() if not key.endswith("seconds")},
    }


def _tensors_and_header(file):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[end:], json.loads(data[8:end])


def newest_slot(path, rank=0):
    written = [slot for slot in slots(Path(path), rank) if slot.path.exists()]
    return max(written, key=lambda slot: slot.label()["serial"])


@contextmanager
def at_step(env_step, action):
    """Call `action` after the first iteration to reach `env_step`, before any snapshot of that iteration."""
    original, pending = Session.after_iteration, [action]

    def after_iteration(self, ctx):
        if self.setup.clock.now(ctx) >= env_step and pending:
            pending.pop()()
        original(self, ctx)

    with patch.object(Session, "after_iteration", after_iteration):
        yield


class Crash(Exception):
    pass


def crash():
    raise Crash


def crashed(cfg, env_step, out="broken"):
    """Start or go on in `out`, and fail at `env_step`."""
    try:
        with at_step(env_step, crash):
            rlpipe.train(cfg, out=out, resume=True)
    except Crash:
        return Run(Path(out))
    raise AssertionError("the run ended before its crash")


def start(stack, cfg, out, ranks=1, pause_at=float("inf")):
    """Start or go on in `out`, as real processes. At the step `pause_at` they stop, and wait to be killed.

    They fork from a server that has imported torch, which saves seconds on each.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    job = {"WORLD_SIZE": ranks, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_ports(LOOPBACK, 1)[0]}
    job["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    processes = []
    for rank in range(ranks):
        variables = {**os.environ, **{name: str(value) for name, value in {**job, "RANK": rank}.items()}}
        processes.append(process := context.Process(target=_train, args=[cfg, out, variables, pause_at]))
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
    return processes


def statuses(processes):
    for process in processes:
        process.join(200)
    return [process.exitcode for process in processes]


def finish(stack, cfg, out, ranks=1):
    assert statuses(start(stack, cfg, out, ranks)) == [0] * ranks, log(out)


def log(out):
    return Path(f"{out}.log").read_text()


def _train(cfg, out, variables, pause_at):
    os.environ.update(variables)
    os.dup2(os.open(f"{out}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    with at_step(pause_at, signal.pause):
        rlpipe.train(cfg, out=out, resume=True)


def node():
    """A script's learner, as node 0, or its collector. The job goes on until the file `end` exists."""
    os.environ["RLPIPE_RESUME"] = "auto"
    with task.start():
        task.add_role("collector" if task.router.node_id else "learner")
        for middleware in pipeline(compile_config(load_config("dqn.yaml")), exchanges=True):
            task.use(middleware)
        if task.has_role("learner"):
            Path("learner.pid").write_text(str(os.getpid()))
            task.use(lambda ctx: setattr(task, "finish", Path("end").exists()))
        task.run()
