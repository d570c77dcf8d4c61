"""Time RLtools, with its own Pendulum in C++, on the work of an rlpipe config. It has no discrete actions.

A workload's first run builds it with g++, which takes a while. The builds are kept in RLtools' venv.
"""

import sys
import tempfile
from pathlib import Path

from stopwatch import Stopwatch

BUILDS = Path(sys.prefix, "builds")
NO_LIMIT = 10**9
ENVIRONMENT = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>

namespace envs = rl_tools::rl::environments;
template <class Number, class Index>
using ENVIRONMENT_FACTORY = envs::Pendulum<envs::pendulum::Specification<Number, Index>>;
"""


def ppo(policy, envs):
    learn, collect = policy["learn"], policy["collect"]
    return {
        "ON_POLICY_RUNNER_STEPS_PER_ENV": collect["n_sample"] // envs,
        "BATCH_SIZE": learn["batch_size"],
        "N_EPOCHS": learn["epoch_per_collect"],
        "GAMMA": collect["discount_factor"],
        "ACTION_ENTROPY_COEFFICIENT": learn["entropy_weight"],
        "INITIAL_ACTION_STD": 2.0,  # as in its own benchmark
    }


def sac(policy, envs):
    """An iteration steps each env once and makes one update, so the workload must too."""
    learn = policy["learn"]
    return {
        "ACTOR_BATCH_SIZE": learn["batch_size"],
        "CRITIC_BATCH_SIZE": learn["batch_size"],
        "CRITIC_POLYAK": 1 - learn["target_theta"],
        "ALPHA": learn["alpha"],
        "N_WARMUP_STEPS": policy["random_collect_size"] // envs,
        "REPLAY_BUFFER_CAP": 100_000,
    }


def build(name, config):
    """Compile the training loop, or load it if it has been built with the same settings."""
    BUILDS.mkdir(exist_ok=True)
    (BUILDS / "environment.h").write_text(ENVIRONMENT)
    tempfile.tempdir = str(BUILDS)  # RLtools puts its cache there when it is imported
    import rltools

    policy, envs = config["policy"], config["env"]["collector_env_num"]
    algorithm, settings = {"ppo": (rltools.PPO, ppo), "sac": (rltools.SAC, sac)}[policy["type"]]
    width, _ = policy["model"]["encoder_hidden_size_list"]  # its networks have two hidden layers of one width, and ReLU
    return algorithm(
        {"path": str(BUILDS), "observation_dim": 3, "action_dim": 1},
        interface_name=name,
        enable_evaluation=False,
        STEP_LIMIT=NO_LIMIT,
        N_ENVIRONMENTS=envs,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        OPTIMIZER_ALPHA=policy["learn"]["learning_rate"],
        **settings(policy, envs),
    )


if __name__ == "__main__":
    watch = Stopwatch()
    loop = build(watch.job["workload"], watch.config).State(0)
    steps = 0
    while not watch.lap(steps):
        loop.step()
        steps += watch.config["policy"]["collect"]["n_sample"]
    watch.report()
