"""Find the secrets and local paths in a config or a command line, and take them out of what is shared."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlpipe.utils.errors import UsageError
from rlpipe.utils.variables import REFERENCE

HIDDEN, LOCAL = "<redacted>", "<path>"

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secret|credential|authorization)s?(_|$)"
    r"|(^|_)(auth|bearer|cookies?|creds|dsn|jwt|pass|pwd|sig|signature|webhook(_url)?)$"
    r"|(api|access|account|app|auth|client|encryption|licen[cs]e|private|signing|ssh|subscription|wandb)_?keys?(_id)?$"
    r"|(password|secret|token)$|(api|access|auth)_tokens$"
)
_URL_LOGIN = re.compile(r"(?<=://)(?P<user>[^\s/:@]*:)?(?P<secret>[^\s/]+)(?=@)")
_BEARER = re.compile(r"(?<=\bBearer )[^\s'\"]+")
_NAME = re.compile(r"(?<![\w.-])([\w.-]+)(?:['\"]?: *|=| = )")
_VALUE = re.compile(r"'[^']*'|\"[^\"]*\"|\{.*\}|\[.*\]|(Basic |Bearer )?[^\s&;,]+")
_PATH = re.compile(r"(?:(?<![\w/.:>}~-])|(?<=://))(?:~|\b[A-Za-z]:)?[/\\][^\s'\",:;()]+")


def redacted(tree: Any) -> Any:
    """Copy plain nested data, with `<redacted>` for each secret and `<path>/NAME` for each path of this machine.

    A secret is the value of a key or a flag with a name such as `api_key`, or the login in a URL. Keys may be dotted.
    `${env:NAME}` is kept.
    """
    return _redacted(tree, [], hides_paths=True)


def secrets_in(tree: Any) -> list[str]:
    """The secrets that `redacted` would take out."""
    found: list[str] = []
    _redacted(tree, found, hides_paths=False)
    return found


def redacted_message(message: str, config: Any) -> str:
    """Redact an error message, which may quote a secret of `config`, or a variable that it reads, without its name."""
    variables = [os.environ.get(name, "") for name in REFERENCE.findall(repr(config))]
    for secret in sorted([*secrets_in(config), *variables], key=len, reverse=True):
        if len(secret) > 3:  # a shorter one would match by chance
            message = message.replace(secret, HIDDEN)
    return _redacted_text(message, [], hides_paths=True)


def refuse_redacted(tree: Any, key: str, fix: str) -> None:
    """Raise `UsageError` if a value in `tree`, which is the config's `key`, was taken out by `redacted`."""
    for path, value in leaves(tree, key):
        if isinstance(value, str) and (HIDDEN in value or LOCAL in value):
            raise UsageError(f"{path} is {value}, since shared files hold no secret and no local path; {fix}")


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in nested mappings and lists, with its dotted key."""
    if isinstance(tree, Mapping | list | tuple):
        for name, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, tree


def _redacted(tree: Any, found: list[str], hides_paths: bool, name: str = "") -> Any:
    """`name` is the key or the flag whose value `tree` is, with those around it."""
    if isinstance(tree, Mapping):
        return {key: _redacted(value, found, hides_paths, f"{name}.{key}") for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items, flag = [], ""
        for item in tree:
            items.append(_redacted(item, found, hides_paths, f"{name}.{flag}"))
            flag = item if isinstance(item, str) and re.fullmatch(r"--?[\w.-]+", item) else ""
        return tuple(items) if isinstance(tree, tuple) else items
    if _is_secret(name, tree):
        found.append(str(tree))
        return HIDDEN
    return _redacted_text(tree, found, hides_paths) if isinstance(tree, str) else tree


def _is_secret(name: str, value: object) -> bool:
    if value is None or isinstance(value, bool) or re.fullmatch(rf"(\w+ )?{REFERENCE.pattern}|", str(value)):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower()
    if not isinstance(value, str):  # such as `pad_token: 0`
        words = re.sub(r"token(?=\.|$)", "", words)
    return any(_SECRET_NAME.search(part) for part in words.split("."))


def _redacted_text(text: str, found: list[str], hides_paths: bool) -> str:
    def hide(secret: str) -> str:
        if REFERENCE.fullmatch(secret):
            return secret
        found.append(secret)
        return HIDDEN

    for name in reversed(list(_NAME.finditer(text))):  # as in `api_key=x`, `?token=x` and `{'password': 'x'}`
        if (value := _VALUE.match(text, name.end())) and _is_secret(name[1], secret := value[0].strip("'\"")):
            text = text[: value.start()] + hide(secret) + text[value.end() :]
    if not re.search(rf"://([^\s/:@]*:)?{REFERENCE.pattern}@", text):
        text = _URL_LOGIN.sub(lambda login: (login["user"] or "") + hide(login["secret"]), text)
    text = _BEARER.sub(lambda token: hide(token[0]), text)
    if not hides_paths:
        return text
    if _PATH.match(text) and (whole := _without_folders(text)) != text:  # it may have spaces
        return whole
    return _PATH.sub(lambda path: _without_folders(path[0]), text)


def _without_folders(path: str) -> str:
    """Reduce a path to its last part. Text such as the topic `/robot/joints` is no path: its first part is not here."""
    parts = [part for part in re.split(r"[/\\]", path) if part]
    if not parts or not (parts[0] == "~" or parts[0].endswith(":") or _is_here(parts[0])):
        return path
    is_home = len(parts) == 2 and parts[0] in ("home", "Users")  # whose last part is the user's name
    return LOCAL if is_home else f"{LOCAL}/{parts[-1]}"


def _is_here(top: str) -> bool:
    with suppress(OSError):  # the name is too long
        return Path("/", top).exists()
    return False
