"""Envs, their spaces, and the managers that step many at once. Nothing here imports torch."""

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.atari import AtariEnv
from rlpipe.envs.manager import EnvManager
from rlpipe.envs.serial import SerialEnvManager

DingEnvWrapper = EnvAdapter
BaseEnvManagerV2 = SerialEnvManager

__all__ = ["AtariEnv", "BaseEnvManagerV2", "DingEnvWrapper", "EnvAdapter", "EnvManager", "SerialEnvManager"]
