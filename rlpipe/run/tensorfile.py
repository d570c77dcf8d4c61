"""The one kind of binary file that a run writes: safetensors, with a versioned JSON header and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically

FORMAT = 2


class DamagedFile(UsageError):
    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged, or is not an rlpipe file ({why})")


def write_tensors(path: Path, tensors: dict[str, Tensor], header: Mapping[str, Any], private: bool = False) -> None:
    text = json.dumps({"format": FORMAT, **header})
    path.parent.mkdir(parents=True, exist_ok=True)
    content = safetensors.torch.save(tensors, {"rlpipe": text, "sha256": _checksum(text, tensors)})
    write_atomically(path, content, private=private)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header of a file, checked against its checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["rlpipe"])
        version = int(header["format"])
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise DamagedFile(path, error) from None
    # The checksum comes first, since one flipped bit can raise the version. Every format has the same checksum.
    if metadata.get("sha256") != _checksum(metadata["rlpipe"], tensors):
        claim = f", and it claims format {version} where this rlpipe reads up to {FORMAT}" if version > FORMAT else ""
        raise DamagedFile(path, f"its checksum does not match{claim}")
    check_format(path, version)
    return tensors, header


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, but this rlpipe reads up to {FORMAT}; upgrade rlpipe")


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
