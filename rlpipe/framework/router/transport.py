"""Resolve host names for NNG sockets, and set up TLS with a key that comes from the job secret."""

import hmac
import re
import socket
from contextlib import suppress
from typing import Any

import pynng

from rlpipe.framework.router import secret


def resolved(address: str) -> list[str]:
    """Each address that a host name stands for, IPv4 first. NNG would try only one, which nobody may listen on."""
    if parts := re.fullmatch(r"tcp://(?![\d.]+:)([^\[\]]+):(\d+)", address):
        with suppress(OSError, UnicodeError):  # NNG goes on trying the name
            found = sorted(socket.getaddrinfo(parts[1], None, type=socket.SOCK_STREAM), key=lambda each: each[0])
            return list(dict.fromkeys(tcp_url(str(each[4][0]), int(parts[2])) for each in found))
    return [address]


def tcp_url(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def secure(nng_socket: Any, address: str, job_secret: bytes) -> str:
    """Have a socket use TLS with a pre-shared key, and return the address in that form. IPC stays on the machine."""
    if not address.startswith("tcp:"):
        return address
    kind = pynng.TLSConfig
    config = kind(kind.MODE_SERVER if isinstance(nng_socket, pynng.Rep0) else kind.MODE_CLIENT)
    key = hmac.digest(job_secret, b"tls", "sha256")
    pynng.check_err(pynng.lib.nng_tls_config_psk(config._tls_config, b"rlpipe", key, len(key)))  # pynng has no wrapper
    nng_socket.tls_config = config
    return f"tls+{address}"


def why_refused(probe: Any, address: str, job_secret: bytes, encrypts: bool) -> str | None:
    """Probe a node that has not answered, and say how its encryption differs from ours, or return None.

    `probe()` makes a socket. Nothing is sent over one but its handshake.
    """

    def attempt(tls: bool) -> type[Exception] | None:
        with probe() as trial:
            try:
                trial.dial(secure(trial, address, job_secret) if tls else address, block=True)
            except pynng.NNGException as error:
                return type(error)
        return None

    if not address.startswith("tcp:") or (plain := attempt(False)) in (pynng.ConnectionRefused, pynng.Timeout):
        return None
    if plain is None:
        return "is not encrypted; leave out --no-encrypt there, or add it here" if encrypts else None
    if (failure := attempt(True)) is None:
        return None if encrypts else "is encrypted; leave out --no-encrypt here"
    if failure is pynng.CryptoError:
        found = f"has another secret{'' if encrypts else ', and refuses --no-encrypt'}"
        return f"{found}. {secret.advice()} If that is not it, the port may be another program's."
    return None
