"""The real `gym`, in both of its APIs. `make install` puts 0.25 in a folder of its own, beside the installed 0.26."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

OLD_GYM = Path(sys.prefix, "gym-0.25")

SCRIPT = """
import json, sys
import gym, gymnasium
import numpy as np
from rlpipe.envs import DingEnvWrapper, SerialEnvManager

class Ancient(gym.Env):
    observation_space = gym.spaces.Dict(a=gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.MultiBinary(2)]))
    action_space = gym.spaces.MultiDiscrete([2, 2])

    def reset(self):
        return {"a": (0, np.zeros(2))}

    def step(self, action):
        return {"a": (1, action)}, 1, True, {}

def play(make, steps):
    envs = SerialEnvManager([make])
    envs.reset([3])
    rng = np.random.default_rng(0)
    played = [envs.step(envs.description.actions.sample(1, rng)) for _ in range(steps)]
    return envs, played

found = {"version": gym.__version__}
for name in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1"):
    envs, ours = play(lambda: DingEnvWrapper(gym.make(name, max_episode_steps=20)), 70)
    _, theirs = play(lambda: gymnasium.make(name, max_episode_steps=20), 70)
    found[name] = {
        "same": all(np.allclose(a, b, atol=1e-4) for x, y in zip(ours, theirs) for a, b in zip(x[:5], y[:5])),
        "terminates": any(step.terminated[0] for step in ours),
        "truncates": any(step.truncated[0] for step in ours),
        "replay problem": envs.replay(envs.state_dict(), ours[-1].obs),
    }
step = play(Ancient, 1)[1][0]
found["ancient"] = [step.next_obs.a["0"].tolist(), step.terminated.tolist(), step.truncated.tolist()]
print(json.dumps(found))
"""


@pytest.mark.parametrize("version", ["0.25", "0.26"])
def test_gyms_envs_behave_as_gymnasiums(version):
    if version == "0.25" and not OLD_GYM.is_dir():
        pytest.skip(f"{OLD_GYM} is missing; run make install")
    path = os.pathsep.join([str(OLD_GYM)] * (version == "0.25") + [os.environ["PYTHONPATH"]])
    done = subprocess.run([sys.executable, "-c", SCRIPT], env={**os.environ, "PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    found = json.loads(done.stdout.splitlines()[-1])
    assert found.pop("version").startswith(version)
    assert found.pop("ancient") == [[[False, True]], [True], [False]]
    for name, seen in found.items():
        assert seen == {"same": True, "terminates": name == "CartPole-v1", "truncates": True, "replay problem": None}


@pytest.mark.slow
def test_a_script_that_logs_through_ditk_trains_on_a_gym_env():
    script = """
import gym
from ditk import logging
from rlpipe.config import compile_config, load_config
from rlpipe.envs import BaseEnvManagerV2, DingEnvWrapper
from rlpipe.framework import task
from rlpipe.framework.middleware import *
from rlpipe.policy import PPOPolicy

logging.getLogger().setLevel(logging.INFO)
cfg = compile_config(load_config("cartpole_ppo", {"max_env_step": 2048, "exp_name": "[/odd] name"}))
policy, envs = PPOPolicy(cfg.policy), BaseEnvManagerV2([lambda: DingEnvWrapper(gym.make("CartPole-v0"))] * 2)
with task.start():
    task.use(StepCollector(cfg, policy.collect_mode, envs))
    task.use(gae_estimator(cfg, policy.collect_mode))
    task.use(multistep_trainer(policy.learn_mode, log_freq=1))
    task.run()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env={**os.environ, "COLUMNS": "300"}
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("update 40 ") == 1
    assert "[/odd] name" in done.stdout + done.stderr
