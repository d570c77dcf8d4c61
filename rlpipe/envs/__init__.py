"""Envs, their spaces, and the managers that step many at once. Only `TorchEnv` imports torch."""

import gymnasium
import lazy_loader

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.atari import AtariEnv
from rlpipe.envs.box2d import FreshWorld
from rlpipe.envs.ding import (
    BaseEnvManagerV2,
    DingEnvWrapper,
    EnvSupervisor,
    EvalEpisodeReturnWrapper,
    SubprocessEnvManagerV2,
)
from rlpipe.envs.episode import Episode
from rlpipe.envs.factory import configure_manager, make_manager
from rlpipe.envs.faults import bounds_problems, changed_rows
from rlpipe.envs.images import ScaleImages
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.serial import SerialEnvManager
from rlpipe.envs.managers.step import EnvsRestarted, Step
from rlpipe.envs.managers.subprocess import SubprocessEnvManager
from rlpipe.envs.managers.vector import VectorEnvManager
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.recorded.experience import RecordedExperience
from rlpipe.envs.spaces.description import EnvDescription

__getattr__ = lazy_loader.attach(__name__, submod_attrs={"torch_env.base": ["TorchEnv"]})[0]

gymnasium.register(
    "rlpipe/CartPole-v1", "rlpipe.envs.torch_env.classic:CartPole", reward_threshold=475.0, max_episode_steps=500
)
gymnasium.register("rlpipe/Pendulum-v1", "rlpipe.envs.torch_env.classic:Pendulum", max_episode_steps=200)

__all__ = [
    "AtariEnv",
    "BaseEnvManagerV2",
    "DingEnvWrapper",
    "EnvAdapter",
    "EnvDescription",
    "EnvManager",
    "EnvOptions",
    "EnvSupervisor",
    "EnvsRestarted",
    "Episode",
    "EvalEpisodeReturnWrapper",
    "FreshWorld",
    "RecordedExperience",
    "ScaleImages",
    "SerialEnvManager",
    "Step",
    "SubprocessEnvManager",
    "SubprocessEnvManagerV2",
    "TorchEnv",
    "VectorEnvManager",
    "bounds_problems",
    "changed_rows",
    "configure_manager",
    "make_manager",
]
