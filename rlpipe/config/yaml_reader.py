"""A YAML reader for configs that avoids PyYAML's pitfalls.

`yaml.safe_load` keeps the last of two equal keys, takes `1e-4` for text, `010` for 8 and `1:30` for 90, and expands
aliases without end. So PyYAML only parses here, and the values are built from its events.
"""

import re
from typing import Any

import yaml

from rlpipe.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import NUMBER_ADVICE

_WORDS = {
    **dict.fromkeys(["", "~", "null", "none"]),
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **{word: float(word.replace(".", "")) for word in (".inf", "+.inf", "-.inf", ".nan")},
}
_DIGITS = "[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99}(_[0-9]{1,9}){0,30}|0x[0-9a-f]{1,99})")
_FLOAT = re.compile(rf"[-+]?(({_DIGITS}\.({_DIGITS})?|\.{_DIGITS})(e[-+]?[0-9]+)?|{_DIGITS}e[-+]?[0-9]+)")
_AMBIGUOUS = re.compile(r"[-+]?([0-9.]+(,[0-9.]+)+(e[-+]?[0-9]+)?|[1-9][0-9]{0,2}(\.000)+)")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq", "python/tuple")}


def unquoted_value(text: str) -> Any:
    """What `text` means without quotes. Digits with a leading zero stay text, which a numeric setting still takes."""
    word = text.lower()
    if _AMBIGUOUS.fullmatch(word):
        raise UsageError(f"{text} is ambiguous; {NUMBER_ADVICE}, or put text in quotes")
    if _INTEGER.fullmatch(word):
        return int(word, 0)
    return float(word) if _FLOAT.fullmatch(word) else _WORDS.get(word, text)


def read_yaml(text: str) -> Any:
    """The one document in `text`, or None. Bad syntax raises `yaml.YAMLError`."""
    return _Reader(text).document()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events = yaml.parse(text, yaml.SafeLoader)
        self._anchors: dict[str, tuple[Any, int]] = {}  # a value, and how many values it holds
        self._count = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, ())) is not None:
                if found is not None:
                    raise _refusal(event, (), "a second document begins; remove the --- above it, or split the file")
                found = value
        return found

    def _value(self, event: Any, keys: tuple[str, ...]) -> Any:
        if len(keys) > MAX_DEPTH:
            raise _refusal(event, (), TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refusal(event, keys, f"*{event.anchor} needs a complete &{event.anchor} above it")
            value, count = self._anchors[event.anchor]
            self._add(count, event)
            return value
        if event.tag and event.tag not in _TAGS:
            raise _refusal(event, keys, f"a config holds plain values, not objects; remove the tag {event.tag}")
        before = self._count
        self._add(1, event)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(keys)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, (*keys, str(len(value)))))
        else:
            value = _scalar(event, keys)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, keys: tuple[str, ...]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        lines: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._key(event, keys)
            if key in lines and key != "<<":
                raise _refusal(event, (*keys, key), f"the key is repeated from line {lines[key]}; keep one of them")
            lines[key] = _line(event)
            value = self._value(next(self._events), (*keys, key))
            if key != "<<":
                own[key] = value
                continue
            for section in value if isinstance(value, list) else [value]:
                if not isinstance(section, dict):
                    raise _refusal(event, keys, "<< takes the alias of a section, or a list of them")
                merged = section | merged
        return merged | own

    def _key(self, event: Any, keys: tuple[str, ...]) -> str:
        start = event.start_mark.index
        if not isinstance(event, yaml.ScalarEvent):
            raise _refusal(event, keys, "a key should be a name, not a list, a section or an alias")
        key: str = event.value
        if event.style is None and re.match("[0-9]", key):
            # Inside braces, `a: 0,99` parses as `a: 0` and a key 99.
            if first := re.search("[-0-9.]+,$", self._text[max(0, start - 30) : start]):
                raise _refusal(event, keys, f"{first[0]}{key} is ambiguous; {NUMBER_ADVICE}")
            if key.isdigit():
                raise _refusal(event, keys, f"a key should be a name, not the number {key}")
        if event.style is None and key.startswith(("\u2018", "\u201c")):
            raise _refusal(event, keys, f"{key} has curly quotes; use straight quotes")
        if event.style is None and re.search("[:=]", key):
            raise _refusal(event, keys, f"{key} is read as one key; write `key: value`, with a space after the colon")
        return key

    def _add(self, count: int, event: Any) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise _refusal(event, (), TOO_MANY)


def _scalar(event: Any, keys: tuple[str, ...]) -> Any:
    is_text = event.tag.endswith(":str") if event.tag else event.style is not None
    if is_text:  # JSON escapes an emoji as two halves
        return event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    try:
        return unquoted_value(event.value)
    except UsageError as error:
        raise _refusal(event, keys, str(error)) from None


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _refusal(event: Any, keys: tuple[str, ...], cause: str) -> UsageError:
    return UsageError(f"line {_line(event)}{', ' * bool(keys)}{'.'.join(keys)}: {cause}")
