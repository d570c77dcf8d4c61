"""Making envs and managers from the config's `env` section."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.atari import AtariEnv, is_atari
from rlpipe.envs.manager import EnvManager
from rlpipe.envs.serial import SerialEnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.utils.errors import UsageError


def make_env(cfg: Mapping[str, Any]) -> EnvAdapter:
    settings = EnvSettings.parse(cfg, "env")
    if settings.env_id is None:
        raise UsageError("env.env_id is missing; set it to a Gymnasium id such as CartPole-v1, or pass --env")
    if is_atari(settings.env_id):
        return EnvAdapter(AtariEnv(settings))
    if ":" in settings.env_id and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return EnvAdapter(gymnasium.make(settings.env_id, **settings.kwargs))
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise UsageError(
            f"Cannot make the env {settings.env_id!r}: {error}\n"
            "Give an id that Gymnasium has registered, or module:Id for an env that a module in this folder registers."
        ) from None
    except TypeError as error:
        if not settings.kwargs:
            raise
        raise UsageError(f"{settings.env_id} does not take env.kwargs {settings.kwargs}: {error}") from None


def make_manager(cfg: Mapping[str, Any], count: int, *, training: bool = False) -> EnvManager:
    return SerialEnvManager([partial(make_env, {**cfg, "is_train": training})] * count, cfg.get("manager"))
