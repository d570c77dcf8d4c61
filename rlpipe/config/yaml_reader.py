"""Read YAML 1.2 with ruamel.yaml, and refuse what is valid YAML but probably not what was meant."""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from rlpipe.config.formats import ODD_SPACE, not_utf8, syntax_error
from rlpipe.config.keys import is_free_form
from rlpipe.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import NUMBER_ADVICE

_TAG = "tag:yaml.org,2002:"
_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null"}
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?([0-9.]+(,[0-9.]+)+([eE][-+]?[0-9]+)?|[1-9][0-9]{0,2}(\.000)+)")


def parse_yaml(data: bytes, key: str = "") -> Any:
    """Return the one document in `data`, or None. `key` is where in a config it belongs, if it is only a part."""
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(data)
        if root is None:
            return None
        for count, (path, node) in enumerate(_walk(root, key)):
            if count > MAX_VALUES:
                raise _refusal(node, path.partition(".")[0], TOO_MANY)
            if isinstance(node, MappingNode):
                _check_keys(node, path)
            elif isinstance(node, ScalarNode) and node.style is None:
                _check_unquoted(node, path)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except ReaderError as error:
        if error.encoding != "unicode":
            raise not_utf8(data[: error.position]) from None
        line = data.decode(yaml.reader.encoding)[: error.position].count("\n") + 1
        cause = f"it has the control character U+{error.character:04X}; save the file as plain text in UTF-8"
        raise UsageError(f"line {line}: {cause}") from None
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AssertionError) as error:  # from `!!int x` or `%YAML 1.3`, for example
        raise UsageError(f"a tag, directive or number is not valid: {error}") from None


def parse_scalar(text: str, key: str) -> Any:
    """Return what `text` means as one unquoted value at `key`. Characters such as `#` and `:` are part of it."""
    yaml = YAML(typ="safe", pure=True)
    node = ScalarNode(yaml.resolver.resolve(ScalarNode, text, (True, False)), text)
    _check_unquoted(node, key)
    try:
        return yaml.constructor.construct_document(node)
    except (MarkedYAMLError, ValueError, LookupError):  # such as `*` and `-_`, which only look like YAML
        return text


def _walk(node: Node, path: str, depth: int = 0) -> Iterator[tuple[str, Node]]:
    """Yield every value with its dotted key. An alias is visited at each use."""
    if depth > MAX_DEPTH:
        raise _refusal(node, "", TOO_DEEP)
    yield path, node
    prefix = f"{path}." if path else ""
    if isinstance(node, MappingNode):
        for key, value in node.value:
            yield from _walk(value, path if key.value == "<<" else prefix + key.value, depth + 1)
    elif isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk(item, f"{prefix}{index}", depth + 1)


def _check_keys(section: MappingNode, path: str) -> None:
    seen = set()
    for key, _ in section.value:
        if not isinstance(key, ScalarNode):
            raise _refusal(key, path, "a key should be a name, not a list or a section")
        if key.value in seen:  # ruamel.yaml does not check a section that has a `<<`
            raise _refusal(key, path, f"the key {key.value} is repeated; keep one of them")
        seen.add(key.value)
        if key.style is not None or key.value == "<<":
            continue
        if key.tag in (_TAG + "int", _TAG + "float"):  # `{a: 0,99}` is `a: 0` and a key 99
            raise _refusal(key, path, f"a key should be a name, not the number {key.value}; {NUMBER_ADVICE}")
        if re.search("[:=\u2018\u201c]", key.value) or re.search(ODD_SPACE, key.value):
            fix = "write `key: value`, with plain spaces and straight quotes"
            raise _refusal(key, path, f"{key.value!r} is read as one key; {fix}")
        key.tag = _TAG + "str"


def _check_unquoted(node: ScalarNode, path: str) -> None:
    """Refuse an ambiguous value, and retag the few that a config reads otherwise than ruamel.yaml does."""
    text = node.value
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        raise _refusal(node, path, f"{text} is ambiguous; {NUMBER_ADVICE}, or put text in quotes")
    if re.search(ODD_SPACE, text):
        raise _refusal(node, path, f"{text!r} has a no-break or invisible space; retype it, or put the text in quotes")
    if text == "None":
        node.tag = _TAG + "null"
    elif text.lower() in _WORDS and not text.isupper():  # in capitals it is a code, as in `country: NO`
        meaning = _WORDS[text.lower()]
        if is_free_form(path):  # no type says which is meant, and the text "no" would count as true
            raise _refusal(node, path, f'{text} is ambiguous; write {meaning}, or "{text}" in quotes for the text')
        node.tag = _TAG + ("null" if meaning == "null" else "bool")
    elif node.tag == _TAG + "timestamp" or re.fullmatch("0[0-9]+|=", text):
        node.tag = _TAG + "str"  # a date or `007` is a name; a numeric setting still takes the digits


def _syntax_error(error: MarkedYAMLError) -> UsageError:
    mark = error.problem_mark or error.context_mark
    problem = error.problem
    if error.context_mark and error.context_mark.line != mark.line:
        problem = f"{error.context} from line {error.context_mark.line + 1}, {problem}"
    if problem.startswith("mapping values"):
        problem += "; check the indentation, and that the line above is `key: value` with a plain space after the colon"
    lines = (mark.buffer or "").rstrip("\0").splitlines()
    return syntax_error(lines, mark.line + 1, problem)


def _refusal(node: Node, path: str, cause: str) -> UsageError:
    if node.start_mark is None:
        return UsageError(cause)
    line = f"line {node.start_mark.line + 1}"
    return UsageError(f"{line}, {path}: {cause}" if path else f"{line}: {cause}")
