"""Making envs and managers from the config's `env` section."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.atari import AtariEnv, is_atari, make_vector_atari
from rlpipe.envs.managers.autoreset import Vector
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.serial import SerialEnvManager
from rlpipe.envs.managers.subprocess import SubprocessEnvManager
from rlpipe.envs.managers.vector import VectorEnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.wrappers import Env, wrapper
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import search_current_folder
from rlpipe.utils.lazy import missing_extra
from rlpipe.utils.machine import usable_cores

_EXTRAS = {"Box2D": "box2d", "MuJoCo": "mujoco"}  # as Gymnasium names what is missing


def make_env(cfg: Mapping[str, Any]) -> EnvAdapter:
    settings = EnvSettings.parse(cfg, "env")
    wrappers = _wrappers(settings)
    if is_atari(settings.env_id):
        env: Env = AtariEnv(settings)
    else:
        with _making(settings) as env_id:
            env = gymnasium.make(env_id, **settings.kwargs)
    for wrap in wrappers:
        env = wrap(env)
    return EnvAdapter(env)


def make_manager(cfg: Mapping[str, Any], count: int, *, training: bool = False) -> EnvManager:
    """The manager that `env.manager.type` names. Only for `training` do Atari envs clip rewards and end at a life."""
    cfg = {**cfg, "is_train": training}
    settings = EnvSettings.parse(cfg, "env")
    kind, atari = settings.manager.type, is_atari(settings.env_id)
    if kind == "vector":
        settings.manager.refuse_restarts()
        if settings.wrappers:
            raise UsageError("env.wrappers wrap single envs; set env.manager.type to base or subprocess")
        make = make_vector_atari if atari else _make_vector
        return VectorEnvManager(partial(make, settings), count, clip_rewards=atari and training)
    if kind == "auto":
        pays = atari and count > 1 and usable_cores() > 1 and os.name == "posix"
        kind = "subprocess" if pays or settings.manager.max_restarts else "base"
    manager = SubprocessEnvManager if kind == "subprocess" else SerialEnvManager
    return manager([partial(make_env, cfg)] * count, cfg.get("manager"))


def _wrappers(settings: EnvSettings) -> list[Callable[[Env], Env]]:
    if settings.wrappers:
        search_current_folder()
    return [wrapper(entry) for entry in settings.wrappers]


def _make_vector(settings: EnvSettings, count: int) -> Vector:
    with _making(settings) as env_id:
        return gymnasium.make_vec(env_id, count, **settings.kwargs)


@contextmanager
def _making(settings: EnvSettings) -> Iterator[str]:
    """Yield an id that Gymnasium can find, and explain its refusals."""
    if settings.env_id is None:
        raise UsageError("env.env_id is missing; set it to a Gymnasium id such as CartPole-v1, or pass --env")
    if settings.frame_stack not in (None, 1):
        raise UsageError(
            f"env.frame_stack is for Atari ids such as PongNoFrameskip-v4 and ALE/Pong-v5, not {settings.env_id}; "
            "remove it, and add {FrameStackObservation: {stack_size: 4}} to env.wrappers"
        )
    if ":" in settings.env_id:
        search_current_folder()
    try:
        yield settings.env_id
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        for package, extra in _EXTRAS.items():
            if isinstance(error, gymnasium.error.DependencyNotInstalled) and package in str(error):
                raise missing_extra(package, extra) from None
        raise UsageError(
            f"Cannot make the env {settings.env_id!r}: {error}\n"
            "Give an id that Gymnasium has registered, or module:Id for an env that a module in this folder registers."
        ) from None
    except TypeError as error:
        if not settings.kwargs:
            raise
        raise UsageError(f"{settings.env_id} does not take env.kwargs {settings.kwargs}: {error}") from None
