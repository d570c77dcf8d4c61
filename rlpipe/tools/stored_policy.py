"""Make ready what the header of a weights file names: check it, find its modules, and restore what was redacted."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from rlpipe.config.trust import refuse_code, refuse_code_of_policy
from rlpipe.policy.registry import algorithm, find_code
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.utils.imports import search_folders
from rlpipe.utils.secrets import redacted, refuse_redacted
from rlpipe.utils.settings import Rule


def prepare_policy(path: Path, header: dict[str, Any], trust: bool) -> None:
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
        dropped = ["policy.type", *(f"policy.{key}" for key in unused if key.startswith("learn."))]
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
