"""Weights files, whose header has all that is needed to rebuild the policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.model.base import BundledModel
from rlpipe.policy.algorithms.bc import BCPolicy
from rlpipe.policy.base import ALGORITHMS, Policy
from rlpipe.policy.registry import locate_code, type_name
from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import FORMAT, DamagedFile, read_tensors, write_tensors
from rlpipe.run.upgrade import upgrade_weights
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.plain import as_data
from rlpipe.utils.seal import is_sealed, sealed
from rlpipe.utils.secrets import redacted


def describe(policy: Policy[Any], env: EnvDescription | None) -> dict[str, Any]:
    """The part of a header from which `load_policy` builds the policy again."""
    model, settings = policy.model, policy.settings.model_dump()
    is_default = type(model) is getattr(policy, "Model", None)
    if is_default and isinstance(model, BundledModel):
        # A dump leaves out some keys that are unset, for which the algorithm may have another default.
        unset = {key: model.settings[key] for key in settings["model"] if key in type(model.settings).model_fields}
        settings["model"] = unset | model.settings.model_dump()
        if isinstance(model.settings.encoder, nn.Module):  # an instance cannot be built again from a file
            is_default, settings["model"]["encoder"] = False, None
    code = locate_code(policy)
    return {
        "algorithm": type_name(policy),
        "code": code and {"class": code["class"]},
        "policy": as_data(settings),
        "custom_model": None if is_default else type(model).__qualname__,
        "reward_unit": policy.reward_scale.critic_unit,
        "env": env.to_json() if env else None,
    }


def save_weights(path: Path, weights: dict[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write a weights file, which is sealed and holds no secret or local path."""
    if broken := [name for name, tensor in weights.items() if tensor.isnan().any()]:
        raise RunError(f"{broken[0]} holds NaN, so {path.name} was left as it was")
    shared = {**header, **redacted({key: header[key] for key in ("policy", "task") if key in header})}
    write_tensors(path, weights, sealed({"format": FORMAT, **shared}))


def load_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and the header of a weights file, in the present format.

    The header's `seal` is left in only if it is this user's, and still holds.
    """
    weights, header = read_tensors(path)
    if not is_sealed(header):
        header.pop("seal", None)
    if "algorithm" not in header:
        raise DamagedFile(path, "it holds no weights; those are under ckpt/")
    upgrade_weights(weights, header)
    return weights, header


def weights_file(source: str) -> Path:
    """Return the weights file for a path, which may be a file or a run folder."""
    path = Path(source).expanduser()
    try:
        return path if path.is_file() else Run.open(path).weights_path()
    except UsageError as error:
        raise UsageError(f"init_from takes a run or a weights file, but {error}") from None


def is_clone(header: Mapping[str, Any]) -> bool:
    """Whether behaviour cloning trained these weights, so that they have no critic."""
    return issubclass(ALGORITHMS.get(header["algorithm"], Policy), BCPolicy)
