"""Envs that have no Gymnasium id: a class, or any other callable that makes one."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from rlpipe.envs.blame import raised_at
from rlpipe.envs.teams.ids import PREFIX, factory_of
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import import_name

Factory = Callable[..., Any]

_made: WeakValueDictionary[int, Any] = WeakValueDictionary()
_classes: WeakKeyDictionary[Factory, type] = WeakKeyDictionary()  # of the env that each function has made


class FactoryId(str):
    """An `env.env_id` that was given as a callable: its name, for `config.yaml`, with the callable as `factory`."""

    factory: Factory


def as_env_id(value: Any) -> Any:
    """Convert a callable to a `FactoryId`: `module:Name` if it can be imported, and otherwise `<Name>`."""
    if hasattr(value, "step") and not isinstance(value, type):
        kind = type(getattr(value, "unwrapped", value)).__name__
        raise ValueError(f"each env must be a new one: give its class or a function, such as lambda: {kind}(...)")
    if not callable(value):
        return value
    module, path = getattr(value, "__module__", None), getattr(value, "__qualname__", type(value).__name__)
    name = f"<{path.rpartition('.')[2].strip('<>')}>"
    with suppress(AttributeError, KeyError):
        if reduce(getattr, path.split("."), sys.modules[module or ""]) == value:
            name = f"{module}:{path}"
            if _specs_named(path):
                name += "()"  # to set it apart from the registered id of that name
    env_id = FactoryId(name)
    env_id.factory = value
    return env_id


def is_importable(env_id: str | None) -> bool:
    """Whether another process could make this env from its id alone."""
    return not (env_id or "").startswith(("<", "__main__:"))


def with_factory(env_id: str) -> str:
    """Return a `FactoryId` if the id names a callable. `module:Id` is unchanged if the module registers that id."""
    module, _, name = env_id.rpartition(":")
    if isinstance(env_id, FactoryId) or not (module or env_id.startswith("<")):
        return env_id
    if env_id.startswith(PREFIX):
        found = FactoryId(env_id)
        found.factory = factory_of(env_id)
        return found
    defined = getattr(sys.modules.get(module), name.removesuffix("()").partition(".")[0], None)
    if any(_comes_from(spec, module, defined) for spec in _specs_named(name)):
        return env_id
    if defined is not None:
        found = FactoryId(env_id)
        found.factory = import_name(env_id.removesuffix("()"), "The env")
        if hasattr(found.factory, "step") and not isinstance(found.factory, type):
            raise UsageError(f"{env_id} is one env, but each must be a new one; name its class or a function")
        return found
    if not is_importable(env_id):
        raise UsageError(
            f"The env {env_id} was defined in a script or a notebook, so it cannot be found from here. "
            "In Python, pass it again as env=; to rlpipe eval, name it as --env module:Class"
        )
    return env_id


def _specs_named(name: str) -> list[EnvSpec]:
    return [spec for spec in gymnasium.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]


def _comes_from(spec: EnvSpec, module: str, defined: object) -> bool:
    """Whether that module may have registered the id, rather than only define a class of the same name."""
    entry = spec.entry_point or spec.vector_entry_point
    source = entry if isinstance(entry, str) else getattr(entry, "__module__", module)
    packages = {re.split("[.:]", each)[0] for each in (module, getattr(defined, "__module__", module))}
    return defined is None or re.split("[.:]", source)[0] in packages


def takes(factory: Factory, name: str) -> bool:
    """Whether `factory` has a parameter of that name."""
    with suppress(TypeError, ValueError):
        return name in inspect.signature(factory).parameters
    return False


def class_of(env_id: str) -> object:
    """The class of the env that an id makes, where that is known without making one, and otherwise None."""
    with suppress(Exception):  # making the env reports any fault
        if isinstance(env_id, FactoryId):
            return env_id.factory if isinstance(env_id.factory, type) else _classes[env_id.factory]
        spec = gymnasium.registry[env_id.rpartition(":")[2]]
        if not spec.additional_wrappers:
            return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return None


def call_factory(env_id: FactoryId, kwargs: Mapping[str, Any]) -> Any:
    """Make the env. As in `gymnasium.make`, the argument `max_episode_steps` adds a time limit."""
    kwargs, factory = dict(kwargs), env_id.factory
    limit = None if takes(factory, "max_episode_steps") else kwargs.pop("max_episode_steps", None)
    try:
        env = factory(**kwargs)
    except Exception as error:
        where = raised_at(error)
        fix = "fix that error" if where else "its arguments come from env.kwargs"
        raise UsageError(
            f"The env {env_id}, called with {kwargs or 'no arguments'}, raised {error!r}{where}; {fix}"
        ) from error
    if not hasattr(env, "step"):
        raise UsageError(f"Expected a gymnasium.Env from {env_id}, but it returned {env!r:.80}; have it return the env")
    inner = getattr(env, "unwrapped", env)
    if _made.get(id(inner)) is inner:
        raise UsageError(
            f"{env_id} returned the same env twice; have each call make a new one, as lambda: MyEnv() does"
        )
    _made[id(inner)] = inner
    with suppress(TypeError):  # a callable object may be unhashable
        _classes[factory] = type(env)
    if limit in (None, -1):
        return env
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"env.kwargs.max_episode_steps needs a single gymnasium.Env, but {env_id} gave {env!r}")
    return TimeLimit(env, limit)
