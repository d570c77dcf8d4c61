"""Check a config's unknown keys, to tell typos and misplaced keys from the user's own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlpipe.config.ding import keys as ding_keys
from rlpipe.config.schema import TOP_LEVEL_KEYS
from rlpipe.utils.settings import Settings, folded, is_section
from rlpipe.utils.spelling import keys_named, nearest

RAN_WITH = "keys_that_the_run_had"
"""A temporary config key, from `keep_stored_settings` to `review_keys`: the unknown keys that a resumed run has had.

They are no errors, even if a setting with such a name has been added since.
"""


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    """One message for each refused key. It starts with the dotted key."""
    unused: list[str] = field(default_factory=list)
    """Unknown keys under `env` or `policy`, and DI-engine's that are not honoured."""


def review_keys(config: dict[str, Any], schema: type[Settings]) -> Findings:
    """Check each key of `config` that `schema` lacks, and remove DI-engine's unused keys from `policy.model`."""
    findings = Findings()
    known = list(schema_keys(schema))
    ran_with = config.pop(RAN_WITH, ())
    for path, section, siblings in list(unknown_keys(config, schema)):
        prefix, _, key = path.rpartition(".")
        value = section[key]
        allowed = ding_keys.ONLY_VALUES.get(path)
        if allowed and value not in allowed:
            findings.errors.append(f"{path} is {value!r}, but this algorithm supports only {allowed[0]!r}")
        elif allowed or path in ding_keys.IGNORED or path in ding_keys.NOT_HONOURED:
            if path in ding_keys.NOT_HONOURED and value not in ding_keys.NOT_HONOURED[path]:
                findings.unused.append(path)
            if prefix == "policy.model":
                del section[key]
        elif path in ran_with:
            if prefix and prefix != "policy.model":
                findings.unused.append(path)
        elif (near := nearest(key, siblings)) and (prefix or _is_top_level_typo(key, value, near, schema)):
            findings.errors.append(f"{path} is not a setting; did you mean {path.removesuffix(key)}{near}?")
        elif places := _right_places(path, value, known):
            findings.errors.append(f"{path} is in the wrong section; move it to {' or '.join(places)}")
        elif prefix and prefix.partition(".")[0] not in ("env", "policy"):
            findings.errors.append(f"{path} is not a setting; {prefix} has {', '.join(siblings)}")
        elif prefix and prefix != "policy.model":  # the model's keys are for whichever model is built from them
            findings.unused.append(path)
    return findings


def schema_keys(schema: type[Settings], prefix: str = "") -> Iterator[str]:
    """The dotted path of every section and setting."""
    for name in schema.model_fields:
        yield prefix + name
        if section := _section(schema, name):
            yield from schema_keys(section, f"{prefix}{name}.")


def is_free_form(path: str) -> bool:
    """Whether a dotted key is passed on as it is: an argument of an env, wrapper or tracker, or the user's own key."""
    if path.partition(".")[0] not in TOP_LEVEL_KEYS:
        return True
    return "kwargs." in path or path.startswith(("env.info_keys.", "env.wrappers.", "trackers."))


def _section(schema: type[Settings], name: str) -> type[Settings] | None:
    kind = schema.model_fields[name].annotation
    return kind if is_section(kind) else None


def unknown_keys(
    values: dict[str, Any], schema: type[Settings], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    """Yield the dotted path of each key that `schema` lacks, its section, and the keys that the section may have."""
    for key, value in values.items():
        if key not in schema.model_fields:
            yield prefix + key, values, list(schema.model_fields)
        elif (section := _section(schema, key)) and isinstance(value, dict):
            yield from unknown_keys(value, section, f"{prefix}{key}.")


def _is_top_level_typo(key: str, value: Any, near: str, schema: type[Settings]) -> bool:
    """Whether a top-level key is a misspelling of `near`, rather than the user's own, as `ens` is beside `env`."""
    section = _section(schema, near)
    if folded(key) == near:
        return True
    if isinstance(value, dict):  # a section is recognised by most of its keys
        return section is not None and 2 * sum(name in section.model_fields for name in value) > len(value)
    if section is not None:
        return False
    # Two changes turn a short word such as `seed` into many real words, so allow only one, or a swap.
    return len(near) > 4 or nearest(key, [near], max_changes=1) is not None or sorted(folded(key)) == sorted(near)


def _right_places(path: str, value: Any, known: list[str]) -> list[str]:
    """The settings that have the same name as the unknown key `path`, in other sections."""
    prefix, _, key = path.rpartition(".")
    places = keys_named(key, known)
    if not prefix and isinstance(value, dict) and not key.endswith("kwargs"):
        # The user's own section may share its name with a single setting, such as `optimizer`.
        sections = {each.rpartition(".")[0] for each in known}
        return [place for place in places if place in sections]
    return places
