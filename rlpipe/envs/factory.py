"""Making envs and managers from the config's `env` section."""

import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import SyncVectorEnv, VectorEnv

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.atari import PLAIN_ID, AtariEnv, is_atari, make_vector_atari
from rlpipe.envs.box2d import FreshWorld, is_bipedal_walker
from rlpipe.envs.callables import FactoryId, call_factory, takes, with_factory
from rlpipe.envs.guards import no_exit, time_limit
from rlpipe.envs.managers.autoreset import Vector
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.serial import SerialEnvManager
from rlpipe.envs.managers.subprocess import SubprocessEnvManager
from rlpipe.envs.managers.vector import VectorEnvManager
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.teams.parallel import PREFIX, is_multi_agent
from rlpipe.envs.wrappers import Env, wrapper
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import search_current_folder
from rlpipe.utils.lazy import missing_extra
from rlpipe.utils.machine import usable_cores

log = logging.getLogger(__name__)

_EXTRAS = {"Box2D": "box2d", "MuJoCo": "mujoco"}  # as Gymnasium names what is missing


def make_env(cfg: Mapping[str, Any]) -> EnvAdapter:
    """Make one env in this process. An env meant for workers is first tried in one, which can be killed if it hangs."""
    settings = EnvSettings.parse(cfg := with_callable(cfg), "env")
    if settings.manager.type == "subprocess" or settings.manager.max_restarts:
        with closing(SubprocessEnvManager([partial(_make_single, cfg)], cfg.get("manager"))) as trial:
            _ = trial.description
    who = f"While being made, {settings.env_id}"
    with time_limit(who, settings.manager.timeout_in_process), no_exit(who):
        return _make_single(cfg)


@contextmanager
def trial_env(cfg: Mapping[str, Any]) -> Iterator[EnvDescription]:
    """Make an env for the length of the block, to learn its spaces."""
    is_vector = has_only_vector_form(EnvSettings.parse(cfg := with_callable(cfg), "env"))
    with closing(make_manager(cfg, 1) if is_vector else make_env(cfg)) as env:
        yield env.description


def make_manager(cfg: Mapping[str, Any], count: int, *, training: bool = False) -> EnvManager:
    """Make the manager that `env.manager.type` names. `training` turns on Atari's reward clipping and episodic life."""
    manager = _manager({**with_callable(cfg), "is_train": training}, count, training)
    manager.configure(EnvSettings.parse(cfg, "env"))
    return manager


def with_callable(cfg: Mapping[str, Any]) -> Mapping[str, Any]:
    """Resolve the `env` section's callable in this process, since a worker has neither the script nor the notebook."""
    settings = EnvSettings.parse(cfg, "env")
    if settings.env_id is None:
        return cfg
    module = settings.env_id.removeprefix(PREFIX).rpartition(":")[0]
    has_workers = settings.manager.type == "subprocess" or settings.manager.max_restarts  # which can be killed
    if module and not isinstance(settings.env_id, FactoryId) and not has_workers:
        who = f"While being made, {settings.env_id}"
        with time_limit(who, settings.manager.timeout_in_process), no_exit(who), _making(settings):
            importlib.import_module(module)
    return {**cfg, "env_id": with_factory(settings.env_id), "eval_env_id": None}


def _manager(cfg: Mapping[str, Any], count: int, training: bool) -> EnvManager:
    settings = EnvSettings.parse(cfg, "env")
    kind, atari = settings.manager.type, is_atari(settings)
    if atari and settings.compat_0_1 and "max_episode_steps" in settings.kwargs:
        log.warning(
            "Atari ignores env.kwargs.max_episode_steps, as in version 0.1; set env.compat_0_1 to false to use it"
        )
    if kind == "vector" or (kind == "auto" and has_only_vector_form(settings)):
        settings.manager.refuse_restarts()
        if settings.wrappers:
            raise UsageError("env.wrappers wrap single envs; set env.manager.type to base or subprocess")
        make = partial(_make_vector, settings)
        return VectorEnvManager(make, count, clip_rewards=atari and training, obs_keys=settings.obs_keys)
    if kind == "auto":
        pays = atari and count > 1 and usable_cores() > 1 and os.name == "posix"
        kind = "subprocess" if pays or settings.manager.max_restarts else "base"
    manager = SubprocessEnvManager if kind == "subprocess" else SerialEnvManager
    return manager([partial(_make_single, cfg)] * count, cfg.get("manager"))


def has_only_vector_form(settings: EnvSettings) -> bool:
    if isinstance(settings.env_id, FactoryId):
        return takes(settings.env_id.factory, "num_envs")
    spec = gymnasium.registry.get((settings.env_id or "").rpartition(":")[2])
    return spec is not None and spec.entry_point is None


def _make_single(cfg: Mapping[str, Any]) -> EnvAdapter:
    settings = EnvSettings.parse(with_callable({**cfg, "manager": {}}), "env")
    wrappers = _wrappers(settings)
    if has_only_vector_form(settings):
        raise UsageError(
            f"{settings.env_id} has only a vector form, so it cannot run or record video as a single env; "
            "set env.manager.type to vector"
        )
    if is_atari(settings):
        env: Env = AtariEnv(settings)
    else:
        with _making(settings) as env_id:
            if isinstance(env_id, FactoryId):
                env = call_factory(env_id, settings.kwargs)
            else:
                env = gymnasium.make(env_id, **settings.kwargs)
    if is_bipedal_walker(env) and not settings.compat_0_1:
        env = FreshWorld(env)
    for wrap in wrappers:
        env = wrap(env)
    return EnvAdapter(env, obs_keys=settings.obs_keys)


def _wrappers(settings: EnvSettings) -> list[Callable[[Env], Env]]:
    if settings.wrappers:
        search_current_folder()
    return [wrapper(entry) for entry in settings.wrappers]


def _make_vector(settings: EnvSettings, count: int) -> Vector:
    with time_limit(f"While being made, the vector env of {settings.env_id}", settings.manager.timeout_in_process):
        if is_atari(settings):
            return make_vector_atari(settings, count)
        with _making(settings) as env_id:
            if isinstance(env_id, FactoryId):
                if has_only_vector_form(settings):
                    return cast(Vector, call_factory(env_id, {**settings.kwargs, "num_envs": count}))
                return SyncVectorEnv([partial(_for_vector, env_id, settings.kwargs)] * count)
            if not has_only_vector_form(settings):
                return gymnasium.make_vec(env_id, count, **settings.kwargs)
            spec = gymnasium.spec(env_id.rpartition(":")[2])  # `make_vec` would overwrite a spec that EnvPool needs
            entry: Any = spec.vector_entry_point
            limit = {} if spec.max_episode_steps is None else {"max_episode_steps": spec.max_episode_steps}
            env: Any = (entry if callable(entry) else load_env_creator(entry))(
                num_envs=count, **limit | spec.kwargs | settings.kwargs
            )
            if isinstance(env, VectorEnv) and env.unwrapped.spec is None:
                env.unwrapped.spec = spec
            return cast(Vector, env)


def _for_vector(env_id: FactoryId, kwargs: Mapping[str, Any]) -> Any:
    if is_multi_agent(env := call_factory(env_id, kwargs)):
        raise UsageError(f"{env_id} has several agents; set env.manager.type to base or subprocess")
    return env


@contextmanager
def _making(settings: EnvSettings) -> Iterator[str]:
    """Yield an id that Gymnasium can find, and turn Gymnasium's errors into `UsageError`s."""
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
        may_be_atari = PLAIN_ID.fullmatch(settings.env_id) and "ale_py" not in sys.modules
        raise UsageError(
            f"Cannot make the env {settings.env_id!r}: {error}\n"
            "Give an id that Gymnasium has registered; or for a module in this folder, module:Id for an id that it "
            "registers, or module:Class."
            + (" An Atari id needs the atari extra: pip install '.[atari]'" if may_be_atari else "")
        ) from None
    except TypeError as error:
        if not settings.kwargs:
            raise
        raise UsageError(f"{settings.env_id} does not take env.kwargs {settings.kwargs}: {error}") from None
