"""A parser for each kind of config file. Their errors start with the line, where it is known."""

import ast
import json
import re
import sys
import tomllib
import traceback
from pathlib import Path
from typing import Any

import yaml

from rlpipe.config.limits import MAX_DEPTH, TOO_DEEP
from rlpipe.config.text import replace_unquoted
from rlpipe.config.yaml_reader import read_yaml
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import NUMBER_ADVICE

_LIKELY_CAUSES = {
    "[\u2018\u2019\u201c\u201d]": "use straight quotes rather than curly ones",
    "[\uff01-\uff5e]": "it has a full-width character, such as a colon or comma; type the ASCII one",
    "^(<{7}|={7}|>{7})": "it marks a merge conflict; resolve that",
    r'"[A-Za-z]:\\': "in double quotes a backslash is an escape; write the path with /",
    r"[:=] *-?[0-9]+,[0-9]": NUMBER_ADVICE,
}
_YAML_CAUSES = {
    "\t": "YAML takes no tabs; indent with spaces",
    r"^ *[\w.]+(:[^ ]| *=)": "write `key: value`, with a space after the colon",
}
_TOML_CAUSES = {r"(?i)= *(none|null)\b": 'TOML has no null; write "null"', r"= *[A-Za-z]": "text needs quotes"}


def parse_yaml(text: str, causes: dict[str, str] = _YAML_CAUSES) -> Any:
    text = re.sub(r"(?m)(?<![ \t])[ \t]+(?=#|$)", lambda gap: gap[0].replace("\t", " "), text)  # harmless tabs
    text = replace_unquoted("(?<=:)\t+", " ", text)
    try:
        return read_yaml(text)
    except yaml.MarkedYAMLError as error:
        lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        context = f" {error.context} from line {lines[-1]}" if error.context and len(set(lines)) > 1 else ""
        problem = f"{error.problem}{context}"
        if problem.startswith("mapping values"):
            problem = "no key can start here; check the indentation, and that the key above has its colon"
        raise _syntax_error(
            text, [*lines, lines[0] - 1], problem, causes
        ) from None  # some errors are reported a line late
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"line {line}: it has the control character U+{error.character:04X}; delete that") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        # YAML's braces are JSON as people type it, with trailing commas, True and 1_000. It knows its lines too.
        uncommented = replace_unquoted(r"//.*|/\*(?s:.*?)(?:\*/|\Z)", "", text)
        return parse_yaml(replace_unquoted("\t", " ", uncommented), causes={})


def parse_toml(text: str) -> Any:
    if re.search(rf"(?m)^([^.=#,\n]*+\.){{{MAX_DEPTH}}}", text):  # tomllib takes minutes over a long dotted key
        raise UsageError(TOO_DEEP)
    for word in ("true", "false"):
        text = replace_unquoted(rf"\b(?:{word.title()}|{word.upper()})\b(?! *[=.])", word, text)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else text.rstrip().count("\n") + 1
        if re.search("overwrite|twice|Duplicate", problem):
            raise _syntax_error(text, [line], "the key is repeated; keep one of them", {}) from None
        raise _syntax_error(text, [line], problem, _TOML_CAUSES) from None


def run_python(text: str, path: Path) -> dict[str, Any]:
    """Execute a Python config file and return its globals. It may import from its folder, and is not `__main__`."""
    try:
        tree = ast.parse(text, path)
        _refuse_repeats(tree)
        code = compile(tree, path, "exec")
    except SyntaxError as error:
        raise _syntax_error(text, [error.lineno or 1], error.msg, {}) from None
    except (RecursionError, MemoryError):
        raise UsageError(TOO_DEEP) from None
    names: dict[str, Any] = {"__name__": "__config__", "__file__": str(path)}
    if (folder := str(path.parent.absolute())) not in sys.path:
        sys.path.append(folder)
    try:
        exec(code, names)
    except (Exception, SystemExit) as error:
        line = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is names][-1]
        if isinstance(error, ImportError) and re.match(r"(ding|dizoo)\b", error.name or ""):
            raise UsageError(
                f"line {line}: it imports {error.name}, which is part of DI-engine. rlpipe needs only main_config "
                "and create_config: delete the import and what uses it, or move both under `if __name__ == '__main__':`"
            ) from None
        raise UsageError(f"line {line}: it raised {error!r}") from error
    return names


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(section := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return section


def _refuse_repeats(tree: ast.AST) -> None:
    for node in ast.walk(tree):
        lines: dict[Any, int] = {}
        for key in node.keys if isinstance(node, ast.Dict) else ():
            if isinstance(key, ast.Constant):
                if key.value in lines:
                    cause = f"the key is repeated from line {lines[key.value]}; keep one of them"
                    raise UsageError(f"line {key.lineno}, {key.value!s}: {cause}")
                lines[key.value] = key.lineno


def _syntax_error(text: str, suspects: list[int], problem: str, causes: dict[str, str]) -> UsageError:
    """Build an error for the first line in `suspects` with a common mistake, or else with the parser's `problem`."""
    lines = dict(enumerate(text.split("\n"), 1))
    slips = (
        (number, cause)
        for number in suspects
        for pattern, cause in (_LIKELY_CAUSES | causes).items()
        if re.search(pattern, lines.get(number, "").partition("#")[0])
    )
    number, cause = next(slips, (suspects[0], problem))
    return UsageError(f"line {number}: {cause}\n    {lines.get(number, '').strip()[:100]}".rstrip())
