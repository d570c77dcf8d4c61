"""Serialise a config to plain data, dotted keys or YAML."""

import io
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from ruamel.yaml import YAML, Node
from ruamel.yaml.representer import SafeRepresenter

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
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = as_data(value)
    return flat


def as_yaml(config: Mapping[str, Any]) -> str:
    """Write a config as YAML that means the same in versions 1.1 and 1.2, so that PyYAML can read it too."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = sys.maxsize
    text = io.StringIO()
    yaml.dump(as_data(config), text)
    return text.getvalue()


class _Representer(SafeRepresenter):
    def text(self, text: str) -> Node:
        """Quote any text that a reader might take for something else."""
        is_plain = re.fullmatch(r"(?!(?i:none|null|true|false|yes|no|on|off)$)[A-Za-z_/][\w/.-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')

    def number(self, number: float) -> Node:
        """Write `1.0e-08`, since YAML 1.1 takes `1e-08` for text."""
        node = self.represent_float(number)
        if "." not in node.value:
            node.value = node.value.replace("e", ".0e")
        return node

    def one_line_list(self, items: list[Any]) -> Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(float, _Representer.number)
_Representer.add_representer(list, _Representer.one_line_list)
