"""The secret that the nodes of a job share."""

import os
from pathlib import Path

from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import create_key, user_folder

VARIABLE = "RLPIPE_TOKEN"


def token_path() -> Path:
    return user_folder() / "token"


def job_secret() -> bytes:
    """`RLPIPE_TOKEN`, or else the content of this user's token file, which is made on first use."""
    if token := os.environ.get(VARIABLE, "").strip():
        return token.encode()
    path = token_path()
    try:
        if not path.exists():
            create_key(path)
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise UsageError(f"Other users can read the job secret in {path}; run `chmod 600` on it")
        secret = path.read_bytes().strip()
    except OSError as error:
        raise UsageError(f"Cannot use the job secret in {path}: {error.strerror}; set {VARIABLE} instead") from None
    if not secret:
        raise UsageError(f"{path} is empty; delete it to get a new job secret, or set {VARIABLE}")
    return secret


def advice() -> str:
    if os.environ.get(VARIABLE, "").strip():
        return f"Here it comes from {VARIABLE}; give that the same value on every machine."
    return f"Copy {token_path()} from one machine to the others, or give {VARIABLE} the same value on all."
