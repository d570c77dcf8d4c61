"""Read JSON, TOML and Python configs with the standard library, and word the errors of every parser."""

import ast
import json
import re
import runpy
import sys
import tomllib
import traceback
from pathlib import Path
from typing import Any

from rlpipe.config.limits import MAX_DEPTH, TOO_DEEP
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import NUMBER_ADVICE

ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]"
"""Matches the no-break, wide and zero-width spaces that come with text copied from a web page."""

# Advice for a line that a parser refused, by what the line contains.
_ADVICE = {
    ODD_SPACE: "it has a no-break or invisible space, so retype its spaces",
    "^```": "delete the Markdown code fence",
    "[\u2018\u2019\u201c\u201d]": "use straight quotes rather than curly ones",
    r'"[A-Za-z]:\\': "in double quotes a backslash is an escape, so write the path with /",
    r"[:=] *-?[0-9]+,[0-9]": NUMBER_ADVICE,
}


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise not_utf8(error.object[: error.start]) from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg} (JSON has no comments, trailing commas or single quotes, but a .yaml file may)"
        raise syntax_error(error.doc.split("\n"), error.lineno, problem) from None


def parse_toml(data: bytes) -> Any:
    if re.search(rb"(?m)^([^.=#,\n]*+\.){%d}" % MAX_DEPTH, data):  # tomllib takes minutes over a long dotted key
        raise UsageError(TOO_DEEP)
    try:
        text = data.decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise not_utf8(error.object[: error.start]) from None
    except ValueError as error:
        lines = text.rstrip().split("\n")
        place = re.search(r"\(at line (\d+)", str(error))
        problem = str(error).partition(" (at ")[0]
        if problem == "Invalid value":
            problem += ' (TOML has true and false in lower case, text in quotes, and "null" for no value)'
        raise syntax_error(lines, int(place[1]) if place else len(lines), problem) from None


def run_python(path: Path) -> dict[str, Any]:
    """Execute a Python config file and return its globals. It may import from its folder, and is not `__main__`."""
    source = path.read_bytes()
    try:
        tree = ast.parse(source, path)
        compile(tree, path, "exec")  # some syntax errors, such as a repeated keyword, are found only here
    except (SyntaxError, ValueError) as error:
        lines = source.decode(errors="replace").split("\n")
        raise syntax_error(lines, getattr(error, "lineno", None) or 1, error.args[0]) from None
    except MemoryError:  # the parser's stack overflowed
        raise UsageError(TOO_DEEP) from None
    _refuse_repeats(tree)
    if (folder := str(path.parent.absolute())) not in sys.path:
        sys.path.append(folder)
    try:
        return runpy.run_path(str(path), run_name="__config__")
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((frame.lineno for frame in reversed(frames) if frame.filename == str(path)), 1)
        if isinstance(error, ImportError) and re.match(r"(ding|dizoo)\b", error.name or ""):
            raise UsageError(
                f"line {line}: it imports {error.name}, which is part of DI-engine. rlpipe needs only main_config "
                "and create_config: delete the import and what uses it, or move both under `if __name__ == '__main__':`"
            ) from None
        raise UsageError(f"line {line}: it raised {error!r}") from error


def syntax_error(lines: list[str], number: int, problem: str) -> UsageError:
    """Build the error for a parser's `problem` on line `number`, with that line and advice on common mistakes."""
    line = lines[number - 1][:100] if number <= len(lines) else ""
    if "\0" in line:
        return UsageError(f"line {number}: it has null bytes; save the file as plain text in UTF-8")
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, line)]
    return UsageError(f"line {number}: {'; '.join([problem, *advice])}\n    {line.strip()}".rstrip())


def not_utf8(before: bytes) -> UsageError:
    """Build the error for a byte that cannot be decoded, given the bytes before it."""
    line = before.count(b"\n") + 1
    return UsageError(f"line {line}: it is not in UTF-8; save the file in that encoding")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise UsageError(f"the key {key} is repeated, as {section[key]!r:.40} and {value!r:.40}; keep one of them")
        section[key] = value
    return section


def _refuse_repeats(tree: ast.AST) -> None:
    """Refuse a dict literal with a repeated key, of which Python would keep the last."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Dict):
            continue
        seen = set()
        for key in node.keys:
            if isinstance(key, ast.Constant):
                if key.value in seen:
                    raise UsageError(f"line {key.lineno}: the key {key.value!s} is repeated; keep one of them")
                seen.add(key.value)
