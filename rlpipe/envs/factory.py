"""Making envs and managers from the config's `env` section."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import SyncVectorEnv, VectorEnv

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.atari import PLAIN_ID, AtariEnv, is_atari, make_vector_atari
from rlpipe.envs.blame import raised_at
from rlpipe.envs.box2d import FreshWorld, is_bipedal_walker
from rlpipe.envs.callables import FactoryId, call_factory, class_of, takes, with_factory
from rlpipe.envs.guards import no_exit, time_limit
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.driver import Vector
from rlpipe.envs.managers.serial import SerialEnvManager
from rlpipe.envs.managers.subprocess import SubprocessEnvManager
from rlpipe.envs.managers.vector import VectorEnvManager
from rlpipe.envs.options import EnvOptions, options_of
from rlpipe.envs.settings import EnvSettings, ManagerSettings, Section, evaluation_env
from rlpipe.envs.simulators import kept
from rlpipe.envs.simulators.adapters import adapter_for
from rlpipe.envs.simulators.registered import is_isaac_lab_id, is_mani_skill_id, make_registered
from rlpipe.envs.simulators.sizes import simulator_size
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.teams.ids import PREFIX, is_registered
from rlpipe.envs.teams.parallel import is_multi_agent
from rlpipe.envs.wrappers import Env, wrapper
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.imports import search_current_folder
from rlpipe.utils.lazy import missing_extra
from rlpipe.utils.machine import usable_cores

_EXTRAS = {"Box2D": "box2d", "MuJoCo": "mujoco"}  # as Gymnasium names what is missing
_NO_SINGLE_FORM = (
    "{} has only a vector form, so it cannot run or record video as a single env; set env.manager.type to vector"
)


class _FoundSimulator(UsageError):
    """What was to be a single env is a simulator. It is now shared, so the next manager will be a vector one."""


def make_manager(cfg: Section, count: int | None = None, *, evaluation: bool = False) -> EnvManager:
    """Make a manager of `count` envs from the config's `env` section, of the type that `env.manager.type` names.

    They are envs for collecting, by default `collector_env_num` of them. With `evaluation` they are by default
    `evaluator_env_num`, and `eval_env_id` applies, but not Atari's reward clipping and episodic life.
    A simulator may dictate another number.
    """
    settings = evaluation_env(cfg) if evaluation else EnvSettings.parse(cfg, "env")
    settings = with_callable(settings).model_copy(update={"is_train": not evaluation})
    if count is None and evaluation:
        count = min(settings.evaluator_env_num, settings.n_evaluator_episode)
    elif count is None:
        count = settings.collector_env_num
    elif not isinstance(count, int) or count < 1:
        raise UsageError(f"count is {count!r}, but it should be a number of envs, of at least 1")
    kind, options = _manager_type(settings, count), options_of(settings)
    if batch_manager := _batch_manager(settings):
        return batch_manager(lambda: _make_bare(settings), count, options)
    if kind != "vector":
        manager = SubprocessEnvManager if kind == "subprocess" else SerialEnvManager
        return manager([_single_factory(settings)] * count, settings.manager, options=options)
    settings.manager.refuse_restarts()
    if settings.wrappers and not _is_simulator(settings):
        raise UsageError("env.wrappers wrap single envs; set env.manager.type to base or subprocess")
    count = simulator_size(settings, count)
    clips = settings.is_train and is_atari(settings)
    return VectorEnvManager(partial(_make_vector, settings), count, clip_rewards=clips, options=options)


def open_manager(cfg: Section, count: int) -> EnvManager:
    """Like `make_manager` for an evaluation, but make the first env now, since it may call for another manager."""
    with suppress(_FoundSimulator), ExitStack() as on_failure:
        envs = on_failure.enter_context(closing(make_manager(cfg, count, evaluation=True)))
        _ = envs.description
        if not (isinstance(envs, SerialEnvManager) and _batch_manager(with_callable(evaluation_env(cfg)))):
            on_failure.pop_all()
            return envs
    return make_manager(cfg, count, evaluation=True)


def configure_manager(envs: EnvManager, cfg: Section, *, state: bool = False) -> EnvManager:
    """Give a manager that a script made the options of the config's `env` section, and return it.

    `state` asks a multi-agent env for its global state.
    """
    if not isinstance(envs, EnvManager):
        raise UsageError(f"Expected an env manager, such as SerialEnvManager([make_env] * 8), but got {envs!r}")
    options = options_of(EnvSettings.parse(cfg, "env"), state)
    if replace(envs.options, state=state) not in (EnvOptions(state=state), options):
        raise UsageError(
            f"The manager has {envs.options}, but the config's env section has {options}; "
            "set these keys in the config, and make a new manager without options"
        )
    envs.reopen(options)
    return envs


def make_env(cfg: Section) -> EnvAdapter:
    """Make one env in this process. An env meant for workers is first tried in one, which can be killed if it hangs."""
    settings = with_callable(cfg)
    make = _single_factory(settings)
    if settings.manager.asks_for_workers:
        with closing(SubprocessEnvManager([make], settings.manager)) as trial:
            _ = trial.description
    who = f"While being made, {settings.env_id}"
    with time_limit(who, settings.manager.timeout_in_process), no_exit(who):
        return make()


@contextmanager
def trial_env(cfg: Section) -> Iterator[EnvDescription]:
    """Make an env for the length of the block, to learn its spaces.

    A vector env has the size that collecting needs, since it may be a simulator, which is then kept for the run.
    """
    settings, single = with_callable(cfg), None
    if not has_only_vector_form(settings):
        with suppress(_FoundSimulator):
            single = make_env(settings)
    with closing(single or make_manager(settings)) as env:
        yield env.description
        if isinstance(env, VectorEnvManager) and env.simulator:
            kept.keep_as_spare(env.simulator, settings)


def with_callable(cfg: Section) -> EnvSettings:
    """Resolve the `env` section's callable in this process, since a worker has neither the script nor the notebook."""
    settings = EnvSettings.parse(cfg, "env")
    if settings.env_id is None:
        return settings
    module = settings.env_id.removeprefix(PREFIX).rpartition(":")[0]
    # An import may hang, so it is left to the workers if there are any, which can be killed.
    if module and not isinstance(settings.env_id, FactoryId) and not settings.manager.asks_for_workers:
        who = f"While being made, {settings.env_id}"
        with time_limit(who, settings.manager.timeout_in_process), no_exit(who), _making(settings):
            importlib.import_module(module)
    return settings.model_copy(update={"env_id": with_factory(settings.env_id), "eval_env_id": None})


def in_this_process(settings: EnvSettings) -> EnvSettings:
    """The same env, with the default manager settings: no workers and no time limit."""
    return settings.model_copy(update={"manager": ManagerSettings()})


def _manager_type(settings: EnvSettings, count: int) -> str:
    if settings.manager.type != "auto":
        return settings.manager.type
    if has_only_vector_form(settings):
        return "vector"
    workers_pay = is_atari(settings) and count > 1 and usable_cores() > 1 and os.name == "posix"
    return "subprocess" if workers_pay or settings.manager.max_restarts else "base"


def _batch_manager(settings: EnvSettings) -> Callable[..., EnvManager] | None:
    """What makes the env's own manager, if its class has one, as a `TorchEnv` does, and the settings allow it."""
    if settings.wrappers or settings.manager.asks_for_workers or settings.manager.type == "base":
        return None
    return getattr(class_of(settings.env_id or ""), "batch_manager", None)


def _is_simulator(settings: EnvSettings) -> bool:
    if kept.shared(settings):
        return True
    return not isinstance(settings.env_id, FactoryId) and (is_isaac_lab_id(settings) or is_mani_skill_id(settings))


def has_only_vector_form(settings: EnvSettings) -> bool:
    if _is_simulator(settings):
        return True
    if isinstance(settings.env_id, FactoryId):
        return takes(settings.env_id.factory, "num_envs")
    spec = gymnasium.registry.get((settings.env_id or "").rpartition(":")[2])
    return spec is not None and spec.entry_point is None


def _single_factory(settings: EnvSettings) -> Callable[[], EnvAdapter]:
    return partial(_make_single, in_this_process(settings))


def _make_single(settings: EnvSettings) -> EnvAdapter:
    settings = with_callable(settings)
    wrappers = _wrappers(settings)
    if has_only_vector_form(settings):
        raise UsageError(_NO_SINGLE_FORM.format(settings.env_id))
    env: Env = AtariEnv(settings) if is_atari(settings) else _make_unwrapped(settings)
    if is_bipedal_walker(env):
        env = FreshWorld(env)
    for wrap in wrappers:
        env = wrap(env)
    _refuse_simulator(env, settings)
    adapter = EnvAdapter(env, obs_keys=settings.obs_keys)
    adapter.description.set_channel_axis(settings.channel_axis)
    adapter.description.set_frame_stack(options_of(settings).frame_stack)
    return adapter


def _make_unwrapped(settings: EnvSettings) -> Any:
    """Make one env, without `env.wrappers`. One that keeps its own time limit gets any that was given for it."""
    with _making(settings) as env_id:
        if isinstance(env_id, FactoryId):
            env = call_factory(env_id, settings.kwargs)
        else:
            env = gymnasium.make(env_id, **settings.kwargs)
    if hasattr(type(inner := getattr(env, "unwrapped", env)), "batch_manager"):
        limit = settings.kwargs.get("max_episode_steps", env.spec and env.spec.max_episode_steps)
        if limit is not None:
            inner.max_episode_steps = None if limit == -1 else limit
    return env


def _make_bare(settings: EnvSettings) -> Any:
    """Make an env for its own manager, which steps no wrapper."""
    env = _make_unwrapped(settings)
    if not _batch_manager(settings):  # `class_of` has now seen what the function makes of these arguments
        raise UsageError(
            f"{settings.env_id} made a bare TorchEnv before, and now a wrapped or other env; "
            "have it always make the same kind, or set env.manager.type to base"
        )
    return env.unwrapped


def _refuse_simulator(env: Any, settings: EnvSettings) -> None:
    if adapter_for(env):
        kept.as_simulator(env, settings, has_own_size=True)
        raise _FoundSimulator(_NO_SINGLE_FORM.format(settings.env_id))


def _wrappers(settings: EnvSettings) -> list[Callable[[Env], Env]]:
    if settings.wrappers:
        search_current_folder()
    return [wrapper(entry) for entry in settings.wrappers]


def _make_vector(settings: EnvSettings, count: int, seed: int | None = None) -> Vector:
    """Make the vector env, unless a simulator has been kept for it. `seed` is for one that takes it only now."""
    if simulator := kept.take(settings, count):
        return simulator
    env: Any = _new_vector(settings, count, {} if seed is None else {"seed": seed})
    for wrap in _wrappers(settings):
        env = wrap(env)
    return cast(Vector, kept.as_simulator(env, settings))


def _new_vector(settings: EnvSettings, count: int, seeding: dict[str, int]) -> Any:
    with time_limit(f"While being made, the vector env of {settings.env_id}", settings.manager.timeout_in_process):
        if is_atari(settings):
            return make_vector_atari(settings, count)
        with _making(settings) as env_id:
            if isinstance(env_id, FactoryId):
                if has_only_vector_form(settings):
                    seeding = seeding if takes(env_id.factory, "seed") else {}
                    return call_factory(env_id, {**seeding, **settings.kwargs, "num_envs": count})
                return SyncVectorEnv([partial(_for_vector, env_id, settings)] * count)
            if is_isaac_lab_id(settings):
                kept.refuse_second_isaac_lab(f"{env_id} with env.kwargs {settings.kwargs}")
            if _is_simulator(settings):
                return make_registered(settings, count)
            if not has_only_vector_form(settings):
                return gymnasium.make_vec(env_id, count, **settings.kwargs)
            spec = gymnasium.spec(env_id.rpartition(":")[2])  # `make_vec` would overwrite a spec that EnvPool needs
            entry: Any = spec.vector_entry_point
            limit = {} if spec.max_episode_steps is None else {"max_episode_steps": spec.max_episode_steps}
            create = entry if callable(entry) else load_env_creator(entry)
            seeding = seeding if takes(create, "seed") else {}
            env = create(num_envs=count, **(limit | seeding | spec.kwargs | settings.kwargs))
            if isinstance(env, VectorEnv) and env.unwrapped.spec is None:
                env.unwrapped.spec = spec
            return env


def _for_vector(env_id: FactoryId, settings: EnvSettings) -> Any:
    env = call_factory(env_id, settings.kwargs)
    _refuse_simulator(env, settings)
    if is_multi_agent(env):
        raise UsageError(f"{env_id} has several agents; set env.manager.type to base or subprocess")
    return env


@contextmanager
def _making(settings: EnvSettings) -> Iterator[str]:
    """Yield an id that Gymnasium can find, and turn Gymnasium's errors into `UsageError`s."""
    if settings.env_id is None:
        raise UsageError("env.env_id is missing; set it to a Gymnasium id such as CartPole-v1, or pass --env")
    if ":" in settings.env_id:
        search_current_folder()
    try:
        yield settings.env_id
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        for package, extra in _EXTRAS.items():
            if isinstance(error, gymnasium.error.DependencyNotInstalled) and package in str(error):
                raise missing_extra(package, extra) from None
        message = (
            f"Cannot make the env {settings.env_id!r}: {error}{raised_at(error)}\n"
            "Give an id that Gymnasium has registered; or for a module in this folder, module:Id for an id that it "
            "registers, or module:Class."
        )
        if PLAIN_ID.fullmatch(settings.env_id) and "ale_py" not in sys.modules:
            message += " An Atari id needs the atari extra: pip install '.[atari]'"
        if is_registered(settings.env_id):
            message += f" PettingZoo has this id, so write {PREFIX}{settings.env_id}"
        raise UsageError(message) from None
    except (UsageError, RunError):
        raise
    except Exception as error:
        where = raised_at(error)
        if isinstance(error, TypeError) and settings.kwargs and (not where or "keyword argument" in str(error)):
            raise UsageError(f"{settings.env_id} does not take env.kwargs {settings.kwargs}: {error}{where}") from None
        raise RunError(f"{settings.env_id} could not be made: {error!r}{where}") from error
