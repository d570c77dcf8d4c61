"""Write a config as YAML."""

import io
import re
import sys
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML, Node
from ruamel.yaml.representer import SafeRepresenter

from rlpipe.utils.plain import as_data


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
