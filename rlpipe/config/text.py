"""From a file, however an editor saved it, to its text. Lines keep their numbers."""

import codecs
import re
from pathlib import Path

from rlpipe.config.limits import MAX_BYTES
from rlpipe.utils.errors import UsageError

UNDECODABLE = "\ufffd"
"""Stands for bytes that are not of the file's encoding. They do no harm in a comment."""

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_QUOTED = r"""(?P<quoted>"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"it has {path.stat().st_size:,} bytes, and the limit for a config is {MAX_BYTES:,}")
    text = re.sub("\r\n?", "\n", data.decode(_encoding(data), errors="replace"))
    if "\0" in text:
        raise UsageError("it is not text; save the settings as plain text in UTF-8")
    # What a web page or a chat adds to copied text: a code fence, odd spaces and invisible characters.
    if text.lstrip().startswith("```"):
        text = re.sub(r"(?m)^ *```\w* *$", "", text)
    text = replace_unquoted("[\u00a0\u2000-\u200a\u202f\u3000]", " ", text)
    return replace_unquoted("[\u200b\u2060\ufeff]", "", text)


def replace_unquoted(pattern: str, replacement: str, text: str) -> str:
    """Replace what matches outside quotes, keeping its line ends."""
    if not re.search(pattern, text):
        return text
    return re.sub(f"{_QUOTED}|{pattern}", lambda hit: hit["quoted"] or replacement + "\n" * hit[0].count("\n"), text)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if data[:2].count(0) == 1:  # UTF-16 without its mark; a config starts with an ASCII character
        return "utf-16-le" if data[0] else "utf-16-be"
    if declared := re.match(rb"(?:#.*\n)?#.*coding[:=] *([-\w.]+)", data[:400]):  # as Python files do
        try:
            b"a".decode(name := declared[1].decode(), errors="replace")
            return name
        except LookupError:
            pass  # an ordinary comment
    return "utf-8"
