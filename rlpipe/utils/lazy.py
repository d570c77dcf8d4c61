"""Import the packages that only an extra installs."""

import importlib
from typing import Any

from rlpipe.utils.errors import UsageError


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
