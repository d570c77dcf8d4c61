"""Envs, their spaces, and the managers that step many at once. Only `TorchEnv` imports torch."""

import gymnasium
import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

gymnasium.register(
    "rlpipe/CartPole-v1", "rlpipe.envs.torch_env.classic:CartPole", reward_threshold=475.0, max_episode_steps=500
)
gymnasium.register("rlpipe/Pendulum-v1", "rlpipe.envs.torch_env.classic:Pendulum", max_episode_steps=200)
