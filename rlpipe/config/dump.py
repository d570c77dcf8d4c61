"""Writing a config out."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml


def as_data(value: Any) -> Any:
    """`value` in the types that YAML and JSON have. A user's own object becomes its text."""
    if isinstance(value, Mapping):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every setting by its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: as_data(value)}
    return flat


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings that both configs have, with different values."""
    before, after = flattened(old), flattened(new)
    return {key: (value, after[key]) for key, value in before.items() if after.get(key, value) != value}


def as_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(as_data(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Writes a list on one line, and quotes the text that our reader might take for something else."""


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    is_plain = re.fullmatch(r"(?!(?i:none|null|true|false|yes|no|on|off)$)[A-Za-z_/][\w/.-]*", text, re.ASCII)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))
