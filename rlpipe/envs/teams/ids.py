"""Ids of PettingZoo envs: `pettingzoo:ID` in its registry, `pettingzoo:module:ID`, or `pettingzoo:module`."""

import importlib
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from rlpipe.envs.teams.checks import TURN_BASED
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import search_current_folder
from rlpipe.utils.lazy import require

PREFIX = "pettingzoo:"

_MODULE = re.compile(r"\w+(\.\w+)*")


def module_of(env_id: str) -> str:
    """The module that has, or registers, the env of this id."""
    module, _, name = env_id.removeprefix(PREFIX).rpartition(":")
    if module:
        return module
    if _MODULE.fullmatch(name):
        return name
    return "mpe2" if name.startswith("mpe/") else "pettingzoo"


def is_registered(name: str) -> bool:
    """Whether PettingZoo, if it has been imported, has a parallel env of that id."""
    return name in getattr(sys.modules.get("pettingzoo"), "parallel_registry", ())


def factory_of(env_id: str) -> Callable[..., Any]:
    """Return a function that makes the parallel env. It can be sent to a worker."""
    require("pettingzoo", "pettingzoo")
    search_current_folder()
    module, name = module_of(env_id), env_id.rpartition(":")[2]
    if not (name and _MODULE.fullmatch(module)):
        raise UsageError(f"{env_id} names no env; write it as in {PREFIX}sisl/multiwalker-v10")
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"Cannot import the env's module {module}: {error}. Check its name, or install it") from None
    if env_id != PREFIX + module:
        return partial(_make, _registered(name))
    if not hasattr(found, "parallel_env"):
        problem = f"has only env(), so it {TURN_BASED}" if hasattr(found, "env") else "has no parallel_env; add one"
        raise UsageError(f"The module {module} {problem}")
    return partial(_make, partial(_from_module, module))


def _registered(name: str) -> Callable[..., Any]:
    pettingzoo = importlib.import_module("pettingzoo")
    if not hasattr(pettingzoo, "parallel_registry"):
        raise UsageError(f"PettingZoo {pettingzoo.__version__} has no registry; upgrade it, or name the env's module")
    unknown = importlib.import_module("pettingzoo.env_registry.exceptions").PettingZooRegistryError
    try:
        return partial(pettingzoo.make, "parallel", pettingzoo.spec("parallel", name))
    except unknown as error:
        cause = str(error).partition(" Available environments")[0]
    try:
        pettingzoo.spec("aec", name)
    except unknown:
        raise UsageError(
            f"Cannot make the env {name!r}: {cause}\npettingzoo.pprint_registry() lists the ids. "
            f"For one that your module registers, write {PREFIX}module:{name}"
        ) from None
    raise UsageError(f"The env {name} {TURN_BASED}")


def _from_module(module: str, /, **kwargs: Any) -> Any:
    return importlib.import_module(module).parallel_env(**kwargs)


def _make(make: Callable[..., Any], /, render_mode: str | None = None, **kwargs: Any) -> Any:
    return make(**kwargs) if render_mode is None else make(render_mode=render_mode, **kwargs)
