"""Reject unknown keyword arguments, with a "did you mean" hint."""

import inspect
from collections.abc import Callable, Collection, Iterable

from rlpipe.config.keys import homes_of, nearest
from rlpipe.utils.errors import UsageError


def check_keywords(
    function: Callable[..., object], given: Iterable[str], options: Iterable[str], settings: Collection[str] = ()
) -> None:
    """Raise `UsageError` if a name in `given` is neither a parameter of `function` nor in `options`.

    `settings` are dotted config keys, for suggesting that the name belongs in `overrides`.
    """
    parameters = inspect.signature(function).parameters.values()
    known = [*(each.name for each in parameters if each.kind is not each.VAR_KEYWORD), *options]
    for name in given:
        if name in known:
            continue
        if near := nearest(name, known):
            fix = f"did you mean {near}?"
        elif homes := [name] if name in settings else homes_of(name, settings):
            fix = f"move it to overrides, as {' or '.join(homes)}"
        else:
            fix = f"it takes {', '.join(known)}"
        raise UsageError(f"{name} is not a keyword of {function.__name__}(); {fix}")
