"""Users' classes by name. A config or a weights file holds `module:Name` in place of the class."""

import importlib
import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

named: dict[str, Any] = {}
"""The definitions that `name_of` has named, since those of a script, a notebook or a function cannot be imported."""

_ALWAYS_IMPORTABLE = ("__main__", "rlpipe", "torch")
"""Whoever reads a run has these, so storing their folders would only put this machine's paths into shared files."""


def name_of(definition: Any) -> str:
    """The `module:Name` of a class or a function, for `import_name`."""
    name = f"{definition.__module__}:{definition.__qualname__}"
    named[name] = definition
    return name


def as_name(value: Any) -> Any:
    """Convert a class or a function to its `module:Name`, and return any other value unchanged."""
    return name_of(value) if callable(value) and hasattr(value, "__qualname__") else value


def as_function_name(value: Any) -> Any:
    """Name any callable. One such as a partial or a bound method gets a name that only this process can resolve."""
    if not callable(value) or inspect.isfunction(value) or isinstance(getattr(value, "__self__", None), type):
        return as_name(value)
    return as_name(lambda observation: value(observation))


def import_name(name: str, key: str) -> Any:
    """Import `module:Name` from the Python path or the current folder. `key` is the setting that gave it."""
    if name in named:
        return named[name]
    module, _, attribute = name.partition(":")
    if "<" in attribute or (module == "__main__" and not hasattr(sys.modules[module], attribute.split(".")[0])):
        raise UsageError(
            f"{key} is {name}, which was defined in a script or a function and so cannot be imported; "
            "define it again before this call, or move it to the top level of a module"
        )
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) or module.endswith(".py"):
        raise UsageError(f"{key} is {name!r}; write module:Name, as in agents.a2c:A2C for A2C in agents/a2c.py")
    search_current_folder()
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        absent = f"{module}.".startswith(f"{error.name}.")
        fix = "run this from the folder that holds it, or add that folder to PYTHONPATH" if absent else "fix that error"
        raise UsageError(f"{key} is {name}, but {module} cannot be imported ({error}); {fix}") from None
    try:
        return reduce(getattr, attribute.split("."), found)
    except AttributeError:
        where = getattr(found, "__file__", None) or module
        raise UsageError(f"{key} is {name}, but {where} defines no {attribute}; check the name") from None


def search_current_folder() -> None:
    _search(str(Path.cwd()))


def folders_of(names: Iterable[object]) -> dict[str, str]:
    """For each `module:Name` among `names`, the folder from which its top-level module was imported."""
    folders = {}
    for name in names:
        module = name.partition(":")[0] if isinstance(name, str) and ":" in name else "__main__"
        file = getattr(sys.modules.get(module), "__file__", None)
        top = module.partition(".")[0]
        if file and top not in _ALWAYS_IMPORTABLE:
            depth = module.count(".") + (Path(file).stem == "__init__")
            folders[top] = str(Path(file).absolute().parents[depth])
    return folders


def search_folders(folders: Mapping[str, str]) -> None:
    """Make modules importable from where `folders_of` found them, unless they can be imported already."""
    for module, folder in folders.items():
        search_current_folder()
        if module not in sys.modules and importlib.util.find_spec(module) is None:
            log.info("Looking for the module %s in %s, where the run found it", module, folder)
            _search(folder)


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
