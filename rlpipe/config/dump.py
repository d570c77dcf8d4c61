"""Serialise a config to plain data, dotted keys or YAML."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import yaml

from rlpipe.envs.settings import TUPLE, with_tuples


def as_data(value: Any, prefix: str = "") -> Any:
    """Convert `value` to types that YAML and JSON support. Any other object becomes its `str`.

    `prefix` is its path in a config. A tuple that goes to an env or a wrapper is marked, to be read back as one.
    """
    if isinstance(value, Mapping):
        return {str(key): as_data(item, f"{prefix}{key}.") for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        items = [as_data(item, f"{prefix}{index}.") for index, item in enumerate(value)]
        is_argument = re.match(r"env\.(kwargs|wrappers)\..", prefix)
        return {TUPLE: items} if is_argument and isinstance(value, tuple) else items
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a nested config into a dict by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in with_tuples(dict(config)).items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: as_data(value)}
    return flat


def as_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(as_data(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Writes a list on one line, and quotes the text that our reader might take for something else."""


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    is_plain = re.fullmatch(r"(?!(?i:none|null|true|false|yes|no|on|off)$)[A-Za-z_/][\w/.-]*", text, re.ASCII)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))
