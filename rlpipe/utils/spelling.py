"""Suggestions for misspelt config keys and keyword arguments."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable

from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import folded


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is probably a typo of, or None.

    At most two letters may differ. Long names such as `learning_rate_actor` and `learning_rate` are
    similar without one being a typo of the other.
    """
    typed = folded(name)
    names = {each.lower(): each for each in known}
    changes = {match: _changed_letters(typed, match) for match in difflib.get_close_matches(typed, names, cutoff=0.65)}
    best = min(changes, key=lambda match: changes[match], default=None)
    return names[best] if best is not None and changes[best] <= 2 else None


def _changed_letters(a: str, b: str) -> int:
    opcodes = difflib.SequenceMatcher(None, a, b).get_opcodes()
    return sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in opcodes if tag != "equal")


def keys_named(name: str, keys: Iterable[str]) -> list[str]:
    """Return the dotted keys that end in `name`. RND's are left out: `weight` or `batch_size` seldom means those."""
    return [key for key in keys if key.rpartition(".")[2] == name and ".rnd_exploration." not in key]


def refuse_unknown(section: str, unknown: Iterable[str], known: Collection[str]) -> None:
    """Raise one `UsageError` for the `unknown` keys of a section, if there are any."""
    errors = []
    for key in unknown:
        near = nearest(key, known)
        fix = f"did you mean {section}.{near}?" if near else f"{section} has {', '.join(known)}"
        errors.append(f"{section}.{key} is not a setting; {fix}")
    if errors:
        raise UsageError("\n".join(errors))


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
        elif keys := keys_named(name, settings):
            fix = f"move it to overrides, as {' or '.join(keys)}"
        else:
            fix = f"it takes {', '.join(known)}"
        raise UsageError(f"{name} is not a keyword of {function.__name__}(); {fix}")
