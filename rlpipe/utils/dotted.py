"""Get and set values in nested dicts by dotted key."""

from collections.abc import Mapping
from typing import Any

from rlpipe.utils.errors import UsageError


def lookup(config: Any, key: str) -> Any:
    """The value at `key`, or None."""
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def has(config: Any, key: str) -> bool:
    """Whether `key` is there, even as None."""
    prefix, _, name = key.rpartition(".")
    section = lookup(config, prefix) if prefix else config
    return isinstance(section, Mapping) and name in section


def take(config: dict[str, Any], key: str) -> Any:
    """Remove and return the value at `key`, or None."""
    prefix, _, name = key.rpartition(".")
    section = lookup(config, prefix) if prefix else config
    return section.pop(name, None) if isinstance(section, dict) else None


def assign(config: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for depth, section in enumerate(sections, 1):
        if config.get(section) is None:
            config[section] = {}
        config = config[section]
        if not isinstance(config, dict):
            raise UsageError(f"Cannot set {key}, because {'.'.join(sections[:depth])} is a value and not a section")
    config[name] = value


def fill(config: dict[str, Any], key: str, value: Any) -> None:
    """Assign `value`, unless `key` has one."""
    if lookup(config, key) is None:
        assign(config, key, value)


def move(config: dict[str, Any], old: str, new: str) -> None:
    if (value := take(config, old)) is not None:
        if lookup(config, new) not in (None, value):
            raise UsageError(f"{old} and {new} are the same setting, but differ; keep one of them")
        assign(config, new, value)
