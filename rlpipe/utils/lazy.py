"""Imports that wait until they are needed: torch alone takes over a second."""

import importlib
from collections.abc import Callable
from typing import Any

from rlpipe.utils.errors import UsageError


def lazy_exports(package: str, names_by_module: dict[str, list[str]]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package` that imports each name from its module on first use."""
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name]), name)

    return load


def require(module: str, extra: str) -> Any:
    """Import a module that only one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from None


def missing_extra(package: str, extra: str) -> UsageError:
    return UsageError(
        f"This needs {package}, which comes with rlpipe's {extra} extra; "
        f"in a clone of rlpipe, run: pip install '.[{extra}]'"
    )
