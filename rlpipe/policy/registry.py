"""The algorithm registry: from `policy.type` to a class, and back."""

import inspect
from collections.abc import Mapping
from typing import Any

from rlpipe.policy.base import ALGORITHMS, Policy
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import folders_of, import_name, name_of, search_folders
from rlpipe.utils.settings import folded


def algorithm(name: object) -> type[Policy[Any]]:
    """The class that `policy.type` names."""
    if isinstance(name, str) and ":" in name:
        kind = import_name(name.strip(), "policy.type")
    elif (kind := ALGORITHMS.get(folded(str(name)))) is None:
        found = "policy.type is missing" if name is None else f"There is no algorithm {name!r}"
        raise UsageError(f"{found}; choose from {', '.join(sorted(ALGORITHMS))}, or name your own as module:Class")
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise UsageError(f"policy.type is {name}, which is not a subclass of rlpipe.policy.Policy")
    if inspect.isabstract(kind):
        raise UsageError(
            f"policy.type is {name}, which lacks {', '.join(sorted(kind.__abstractmethods__))}; define them"
        )
    return kind


def type_name(policy: Policy[Any]) -> str:
    """The `policy.type` to save with this policy's weights, so that they load into a class that acts the same."""
    kind, given = type(policy), policy.settings.type or ""
    if ":" in given and algorithm(given) is kind:
        return given
    named = next((base for base in kind.__mro__ if vars(base).get("names")), kind)
    if named is kind:
        return kind.names[0] if kind.names else name_of(kind)
    acts_alike = all(getattr(kind, each, None) is getattr(named, each, None) for each in ("greedy", "Model"))
    return kind.names[0] if acts_alike and policy.acting is getattr(named, "acting", None) else name_of(kind)


def locate_code(policy: Policy[Any]) -> dict[str, Any] | None:
    """Where the classes behind this policy came from, for `find_code` in another process or folder."""
    settings, own = policy.settings, name_of(type(policy))
    model = getattr(policy.model, "settings", settings.model)
    parts = [getattr(model, name, None) for name in ("encoder", "rnn")]
    folders = folders_of(
        [settings.type, own, settings.learn.optimizer, *parts, settings.reward_model, settings.get("expert")]
    )
    return {"class": own, "folders": folders} if folders else None


def find_code(name: object, code: Mapping[str, Any] | None) -> None:
    """Prepare for `algorithm(name)`, and for building that policy, with what `locate_code` returned."""
    if code:
        search_folders(code.get("folders", {}))
        if code["class"] and ":" not in str(name) and name not in ALGORITHMS:
            import_name(code["class"], "The run's algorithm")  # which registers its names
