"""Build the policy in a weights file: check what its header names, find the modules, and restore what was redacted."""

import copy
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlpipe.config.trust import refuse_code, refuse_code_of_policy
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.stored import description_from_json
from rlpipe.policy.base import Policy
from rlpipe.policy.registry import algorithm, find_code
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.run.weights import load_weights
from rlpipe.utils.dotted import take
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import search_folders
from rlpipe.utils.secrets import redacted, refuse_redacted
from rlpipe.utils.settings import Rule

_ON_ANY_MACHINE = {"cuda": False, "device": "cpu", "precision": "fp32", "storage": "host", "compile": False}


def read_policy(
    run: str | os.PathLike[str] | Run,
    checkpoint: str | None = None,
    model: nn.Module | None = None,
    trust: bool = False,
) -> tuple[Policy[Any], EnvDescription]:
    """Return the `Policy` of a run or a weights file, on the CPU, and its env's description. See `load_policy`."""
    path = run.path if isinstance(run, Run) else Path(run)
    if not path.is_file():
        path = Run.open(path).weights_path(checkpoint)
    elif checkpoint not in (None, path.stem):
        raise UsageError(f"{path} is a weights file, so it has no checkpoint {checkpoint!r}; pass its run folder")
    weights, header = load_weights(path)
    if header["custom_model"] and model is None:
        name = header["custom_model"]
        raise UsageError(f"{path} holds your own model; load it in Python with load_policy(run, model={name}(...))")
    if header["env"] is None:
        raise UsageError(f"{path} does not describe an env, because its pipeline had no collector or evaluator")
    _prepare_policy(path, header, trust)
    unneeded = algorithm(header["algorithm"]).Settings.keys_with(Rule.TRAINING_ONLY)
    settings = copy.deepcopy(header["policy"]) | _ON_ANY_MACHINE | {"type": None}
    for key in unneeded:
        take(settings, key)
    with torch.random.fork_rng(devices=[]):  # building a model must not move the caller's generator
        policy = algorithm(header["algorithm"])(settings, model)
    try:
        policy.model.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(f"The model is not built like the one in {path}: {error}") from None
    if header["reward_unit"]:
        policy.reward_scale.fix(header["reward_unit"])
    return policy, description_from_json(header["env"])


def _prepare_policy(path: Path, header: dict[str, Any], trust: bool) -> None:
    """Prepare for building the policy in the file at `path`. This completes `header` in place."""
    origin = restore_settings(path, header, trust)
    if trust or "seal" in header:
        if origin and origin.code:
            search_folders(origin.code["folders"])
        find_code(header["algorithm"], header["code"])
    else:
        refuse_code_of_policy(header["algorithm"], header["code"], path)
        refuse_code({"policy": {"type": header["algorithm"]}}, path)
        unused = algorithm(header["algorithm"]).Settings.keys_with(Rule.TRAINING_ONLY)
        dropped = ["policy.type", *(f"policy.{key}" for key in unused)]
        refuse_code({"policy": header["policy"]}, path, dropped)
    refuse_redacted(header["policy"]["model"], "policy.model", "load the whole run, or train with ${env:NAME} there")


def restore_settings(path: Path, header: dict[str, Any], trust: bool) -> Origin | None:
    """Put back the header's redacted settings from the run that holds the file, and return its origin if trusted."""
    with suppress(DamagedFile):
        origin = Origin.read(Run(path.absolute().parent.parent))
        if trust or origin.is_own:
            header["policy"] = _restored(header["policy"], origin.config.get("policy"))
            return origin
    return None


def _restored(shared: Any, whole: Any, key: str = "") -> Any:
    if isinstance(shared, dict) and isinstance(whole, dict):
        return {name: _restored(value, whole.get(name), f"{key}.{name}") for name, value in shared.items()}
    return whole if redacted({key: whole}) == {key: shared} else shared
