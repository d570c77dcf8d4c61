"""Seals: an HMAC with a private key tells this user's own runs, weights and datasets from anyone else's."""

import hmac
import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlpipe.utils.files import create_key, user_folder

_KEY_OF_THIS_PROCESS = secrets.token_bytes(32)


def sealed(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content`, which JSON must be able to hold, with its `seal`."""
    return {**content, "seal": _seal(content)}


def is_sealed(content: Mapping[str, Any]) -> bool:
    """Whether this user sealed `content`, exactly as it is."""
    seal = content.get("seal")
    return isinstance(seal, str) and hmac.compare_digest(seal.encode(errors="replace"), _seal(content).encode())


def _seal(content: Mapping[str, Any]) -> str:
    as_read = json.loads(json.dumps({key: value for key, value in content.items() if key != "seal"}, default=str))
    return hmac.new(_key(), json.dumps(as_read, sort_keys=True).encode(), "sha256").hexdigest()


def _key() -> bytes:
    """This user's key. Where none can be kept in private, a seal holds only in the process that made it."""
    with suppress(OSError, RuntimeError):  # the latter if there is no home folder
        path = user_folder() / "seal"
        if not path.exists():
            create_key(path)
        if (os.name != "posix" or not path.stat().st_mode & 0o077) and (key := path.read_bytes().strip()):
            return key
    return _KEY_OF_THIS_PROCESS
