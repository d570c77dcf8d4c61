"""Stand-ins for Isaac Lab and ManiSkill, with the interfaces and the limits that their sources show.

In both, an observation is the env's age, and a number drawn at its reset. A step pays the age that it reaches.
Env i lasts `length + i % 2` steps. Even envs then terminate, and odd ones are truncated.
"""

import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.registration import WrapperSpec
from gymnasium.vector.utils import batch_space

MADE = []
"""Every simulator of this process."""

_STATE = spaces.Box(-np.inf, np.inf, (2,))


class Ages(gymnasium.Env):
    def __init__(self, num_envs, length):
        self.num_envs, self.is_open, self.seeds, self.gravity = num_envs, True, [], 9.8
        self.limit, self.terminates = length + torch.arange(num_envs) % 2, torch.arange(num_envs) % 2 == 0
        self.state = torch.zeros(num_envs, 2)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        MADE.append(self)

    def restart(self, indices):
        assert self.is_open
        self.state[indices, 0], self.state[indices, 1] = 0, torch.rand(len(indices))

    def advance(self, actions):
        assert self.is_open and actions.shape == (self.num_envs, 1) and isinstance(actions, torch.Tensor)
        self.state[:, 0] += 1
        over = self.state[:, 0] >= self.limit
        return self.state[:, 0].clone(), over & self.terminates, over & ~self.terminates

    def close(self):
        self.is_open = False


class IsaacEnv(Ages):
    """One to a process, even after `close`. It seeds torch, resets itself, and keeps writing to one `extras`."""

    __module__ = "isaaclab.envs"
    is_vector_env = True
    single_observation_space = spaces.Dict(policy=_STATE, critic=spaces.Box(-np.inf, np.inf, (3,)))

    def __init__(self, cfg, render_mode=None, **kwargs):
        if MADE:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        self.cfg, self.extras = cfg, {"log": {}}
        self.single_action_space = spaces.Discrete(2) if cfg.discrete else spaces.Box(-np.inf, np.inf, (1,))
        if cfg.seed is not None:
            torch.manual_seed(cfg.seed)
        super().__init__(cfg.scene.num_envs, cfg.task.length)

    def observe(self):
        return {"policy": self.state, "critic": torch.ones(self.num_envs, 3)}

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        torch.manual_seed(seed)
        self.restart(torch.arange(self.num_envs))
        return self.observe(), self.extras

    def step(self, action):
        reward, terminated, truncated = self.advance(action)
        if len(over := (terminated | truncated).nonzero()[:, 0]):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {name: each.clone() for name, each in self.observe().items()}
            self.restart(over)
        return self.observe(), reward, terminated, truncated, self.extras


def parse_env_cfg(task_name, device="cuda:0", num_envs=None):
    scene, sim, task = SimpleNamespace(num_envs=num_envs), SimpleNamespace(device=device), SimpleNamespace(length=3)
    return SimpleNamespace(scene=scene, sim=sim, task=task, seed=None, compute_final_obs=False, discrete=False)


class ManiSkillEnv(Ages):
    """It never resets itself. One env starts PhysX for the CPU, and several that for the GPU; never both."""

    __module__ = "mani_skill.envs.sapien_env"
    single_observation_space, single_action_space = _STATE, spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs=1, length=3):
        if any((each.num_envs == 1) != (num_envs == 1) for each in MADE):
            raise RuntimeError("GPU PhysX can only be enabled once before any other code involving PhysX")
        super().__init__(num_envs, length)

    def reset(self, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.restart((options or {}).get("env_idx", torch.arange(self.num_envs)))
        return self.state, {}

    def step(self, action):
        reward, terminated, truncated = self.advance(action)
        return self.state, reward, terminated, truncated, {"success": terminated}


def _make(env_id, **kwargs):
    return ManiSkillEnv(**kwargs)


def _make_vec(env_id, **kwargs):
    raise AssertionError("gymnasium.make_vec refuses an id that has additional_wrappers, as these have")


_make.__module__ = "mani_skill.utils.registration"
gymnasium.register(
    "AgeCube-v1",
    partial(_make, env_id="AgeCube-v1"),
    vector_entry_point=partial(_make_vec, env_id="AgeCube-v1"),
    disable_env_checker=True,
    additional_wrappers=[WrapperSpec("MSTimeLimit", "gymnasium:Wrapper", {})],
)
for name in ("Isaac-Age-v0", "Isaac-Other-v0"):
    gymnasium.register(name, IsaacEnv, disable_env_checker=True, kwargs={"env_cfg_entry_point": "tasks:AgeCfg"})


def install(monkeypatch):
    """Start as a new process would, with Isaac Lab's function for configs."""
    MADE.clear()
    monkeypatch.setattr("rlpipe.envs.simulators.kept._shared", [])
    monkeypatch.setattr("rlpipe.envs.simulators.kept._spare", [])
    utils = ModuleType("isaaclab_tasks.utils")
    utils.parse_env_cfg = parse_env_cfg
    monkeypatch.setitem(sys.modules, utils.__name__, utils)
