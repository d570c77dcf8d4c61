"""Weights files: safetensors, with a JSON header that is enough to act."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rlpipe.config.dump import as_data
from rlpipe.envs.description import EnvDescription
from rlpipe.policy.base import Policy
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.files import write_atomically

FORMAT = 1


def describe(policy: Policy[Any], env: EnvDescription | None) -> dict[str, Any]:
    """The part of a header from which `load_policy` builds the policy again."""
    model, settings = policy.model, policy.settings.model_dump()
    bundled = type(model) is policy.Model
    if bundled:
        settings["model"] = model.settings.model_dump()  # type: ignore[union-attr, operator]
    return {
        "algorithm": policy.names[0],
        "policy": as_data(settings),
        "custom_model": None if bundled else type(model).__qualname__,
        "env": env.to_json() if env else None,
    }


def save_weights(path: Path, weights: dict[str, Tensor], header: Mapping[str, Any]) -> None:
    if broken := [name for name, tensor in weights.items() if tensor.isnan().any()]:
        raise RunError(f"{broken[0]} holds NaN, so {path.name} was left as it was")
    text = json.dumps({"format": FORMAT, **header})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, safetensors.torch.save(weights, {"rlpipe": text, "sha256": _checksum(text, weights)}))


def load_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header of a weights file, checked against its checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            metadata = file.metadata() or {}
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["rlpipe"])
        version = int(header["format"])
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} is damaged, or is not an rlpipe weights file ({error}); try another") from None
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, but this rlpipe reads up to {FORMAT}; upgrade rlpipe")
    if metadata.get("sha256") != _checksum(metadata["rlpipe"], weights):
        raise UsageError(f"{path} is damaged: its checksum does not match; try another checkpoint")
    return weights, header


def _checksum(header: str, weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
