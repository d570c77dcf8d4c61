"""Errors for a step whose reward, `terminated` or `truncated` is not one number for each env or agent."""

from typing import Any

import numpy as np

from rlpipe.utils.errors import UsageError


def as_number(value: Any, what: str, env: str) -> float:
    """Convert a scalar, or an array of one element. `what` is its name in the error, such as `reward`."""
    try:
        return float((value if hasattr(value, "item") else np.asarray(value)).item() + 0)  # adding 0 refuses text
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The {what} of {env} is {value!r:.80}, but it should be one number{_fix(what)}") from None


def one_for_each(values: Any, count: int, what: str, env: str) -> Any:
    """Return a vector env's array or tensor with the shape `[count]`."""
    shape = tuple(values.shape)
    if shape == (count,):
        return values
    if np.prod(shape) != count:
        raise UsageError(
            f"The {what} of {env} has shape {shape}, but it should be one number for each of {count} envs{_fix(what)}"
        )
    return values.reshape(count)


def _fix(what: str) -> str:
    if not what.startswith("reward"):
        return "; return a single flag"
    return "; combine several objectives into one, in the env or with a wrapper such as MO-Gymnasium's LinearReward"
