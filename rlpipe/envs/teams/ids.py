"""Ids of PettingZoo envs: `pettingzoo:ID` in its registry, `pettingzoo:module:ID`, or `pettingzoo:module`."""

import importlib
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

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
    """Whether PettingZoo, if it has been imported, has an env of that id."""
    return any(name in getattr(sys.modules.get("pettingzoo"), f"{kind}_registry", ()) for kind in ("parallel", "aec"))


def factory_of(env_id: str) -> Callable[..., Any]:
    """Return a function that makes the parallel env, or else the turn-based one. It can be sent to a worker."""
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
    for function in ("parallel_env", "env"):
        if hasattr(found, function):
            return partial(_make, partial(_from_module, module, function))
    raise UsageError(f"The module {module} has no parallel_env, nor env for a turn-based game; add one")


def _registered(name: str) -> Callable[..., Any]:
    pettingzoo = importlib.import_module("pettingzoo")
    unknown = importlib.import_module("pettingzoo.env_registry.exceptions").PettingZooRegistryError
    for kind in ("parallel", "aec"):
        try:
            return partial(pettingzoo.make, kind, pettingzoo.spec(kind, name))
        except unknown as error:
            cause = str(error).partition(" Available environments")[0]
    raise UsageError(
        f"Cannot make the env {name!r}: {cause}\npettingzoo.pprint_registry() lists the ids. "
        f"For one that your module registers, write {PREFIX}module:{name}"
    )


def _from_module(module: str, function: str, /, **kwargs: Any) -> Any:
    return getattr(importlib.import_module(module), function)(**kwargs)


def _make(make: Callable[..., Any], /, render_mode: str | None = None, **kwargs: Any) -> Any:
    return make(**kwargs) if render_mode is None else make(render_mode=render_mode, **kwargs)
