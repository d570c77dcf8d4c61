"""What a run, a weights file or a dataset may name unless it is trusted. Checking imports only bundled modules."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import torch

from rlpipe.config.keys import is_free_form
from rlpipe.envs.teams.ids import PREFIX, module_of
from rlpipe.policy.base import ALGORITHMS, Policy
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.utils.dotted import lookup
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import named
from rlpipe.utils.plain import as_data
from rlpipe.utils.secrets import leaves
from rlpipe.utils.settings import is_under
from rlpipe.utils.variables import REFERENCE

_BUNDLED = re.compile(
    r"(rlpipe|gymnasium\.(envs|wrappers))(\.[a-z]\w*)*|ale_py(\.env)?"
    r"|mpe2|pettingzoo|(mpe2|pettingzoo\.[a-z]+)\.[a-z]\w*_v\d+"
)
"""The modules that a file may have imported: ours, and the envs of our dependencies."""
_TRACKER_LABELS = {"experiment", "group", "job_type", "name", "notes", "project", "tags"}
_NEVER_CODE = (
    "exp_name",
    "env.info_keys",
    "env.obs_keys",
    "policy.dataset",
    "policy.dataset_columns",
    "policy.init_from",
)


class Untrusted(UsageError):
    def __init__(self, source: object, key: str, value: object) -> None:
        super().__init__(
            f"{source} has {key} {value!r:.200}, by which it could run code or reach your data, and it is not "
            "sealed as your own, unaltered work. If you trust it, add --trust, or trust=True in Python"
        )


def is_own(run: Run, config: Mapping[str, Any]) -> bool:
    """Whether this user made the run, and `config` differs from the sealed one only in numbers and keywords."""
    try:
        origin = Origin.read(run)
    except DamagedFile:
        return False
    return origin.is_own and _words(as_data(config)) <= _words(origin.config)


def refuse_code(config: Mapping[str, Any], source: object, given: Iterable[str] = ()) -> None:
    """Raise `Untrusted` unless a config, or a part of one, names only what is bundled, registered or imported.

    `given` has the dotted keys that the caller replaces, which are not checked.
    """
    skipped = list(given)
    for key, is_harmless in _CHECKS.items():
        value = lookup(config, key)
        if value is not None and not is_under(key, skipped) and not is_harmless(value):
            raise Untrusted(source, key, value)
    for key, value in leaves(config):
        if is_under(key, skipped):
            continue
        is_name = key in _CHECKS or re.fullmatch(r"(env\.wrappers|trackers)\.\d+", key) or is_under(key, _NEVER_CODE)
        if isinstance(value, bytes | set) or REFERENCE.search(str(value)) or (not is_name and _names_code(value)):
            raise Untrusted(source, key, value)


def refuse_code_of_policy(name: object, code: Mapping[str, Any] | None, source: object) -> None:
    """Raise `Untrusted` if a short `policy.type` is known only once the run's class has been imported."""
    if code and code.get("class") and ":" not in str(name) and str(name) not in ALGORITHMS:
        raise Untrusted(source, "the algorithm", code["class"])


def is_installed(module: str) -> bool:
    """Whether a module's top-level package is on the Python path or in the current folder. This imports nothing."""
    top = module.partition(".")[0]
    is_here = Path(f"{top}.py").exists() or Path(top, "__init__.py").exists()
    return top in sys.modules or is_here or importlib.util.find_spec(top) is not None


def _words(config: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Each text in a config that could name code, with its key, and the name of each wrapper and tracker."""
    words = {(key, repr(lookup(config, key))) for key in ("env.wrappers", "trackers") if lookup(config, key)}
    for key, value in leaves(config):
        if isinstance(value, str) and (is_free_form(key) or not re.fullmatch(r"[\w-]*", value)):
            words.add((key, value))
    return words


def _names_code(value: object) -> bool:
    """Whether an argument looks like `module:name`, `module.name` or a file of code, which its reader may load."""
    if not isinstance(value, str):
        return False
    if re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w./()-]*|.*\.(py|pyc|so|dll|pkl|pickle|pt|pth)", text := value.strip()):
        return True
    return bool(re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", text)) and is_installed(text)


def _is_open(module: str) -> bool:
    """Whether a module is imported already, or is a bundled one for which the current folder has no stand-in."""
    if module in sys.modules or not _BUNDLED.fullmatch(module):
        return module in sys.modules
    top = module.partition(".")[0]
    return top in sys.modules or not (Path(top).exists() or any(Path().glob(f"{top}.*")))


def _find(name: object) -> Any:
    """The object that `module:Name` stands for, if an untrusted file may reach it, else None."""
    if not isinstance(name, str):
        return None
    if name in named:
        return named[name]
    module, _, path = name.partition(":")
    first, *inner = path.split(".")
    found: Any = inspect.getattr_static(sys.modules.get(module), first, None)
    if _BUNDLED.fullmatch(module) and _is_open(module):
        with suppress(ImportError, AttributeError):  # which may export lazily
            found = getattr(importlib.import_module(module), first)
    for attribute in inner:
        found = inspect.getattr_static(found, attribute, None)
    return found


def _is_class(name: object, base: type) -> bool:
    return isinstance(found := _find(name), type) and issubclass(found, base)


def _is_keyword_or(base: type) -> Callable[[object], bool]:
    return lambda name: (isinstance(name, str) and ":" not in name) or _is_class(name, base)


def _is_env_class(found: object) -> bool:
    """Gymnasium, legacy gym and PettingZoo share no base class. Of Gymnasium's wrappers, `RecordVideo` writes files."""
    names = [base.__name__ for base in found.__mro__] if isinstance(found, type) else []
    return hasattr(found, "step") and any(name.endswith("Env") for name in names) and "RecordVideo" not in names


def _is_env(env_id: object) -> bool:
    if not isinstance(env_id, str):
        return False
    if env_id.startswith(PREFIX):
        return _is_open(module_of(env_id))
    module, _, name = env_id.removesuffix("()").rpartition(":")
    if not module or _is_env_class(_find(f"{module}:{name}")):
        return True
    if not _is_open(module):
        return False
    is_id = re.fullmatch(r"[\w/-]+-v\d+", name) or any(spec.name == name for spec in gymnasium.registry.values())
    return bool(is_id) and not hasattr(sys.modules.get(module), name) and _find(f"{module}:{name}") is None


def _is_wrapper(name: str, arguments: object) -> bool:
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    return _is_env_class(_find(f"{module or 'gymnasium.wrappers'}:{attribute}"))


def _is_tracker(name: str, arguments: object) -> bool:
    """A tracker's other arguments may say where the run's data is sent or written."""
    if arguments is not None and not (isinstance(arguments, Mapping) and set(arguments) <= _TRACKER_LABELS):
        return False
    found = _find(name)
    return ":" not in name or (isinstance(found, type) and all(hasattr(found, x) for x in ("start", "log", "finish")))


def _is_recipe(name: object) -> bool:
    """A recipe is a function, so it must be a bundled one."""
    return isinstance(name, str) and bool(
        re.fullmatch(r"\w+|rlpipe\.recipes(\.\w+)?:(on_policy|off_policy|offline)", name)
    )


def _each(is_harmless: Callable[[str, object], bool]) -> Callable[[object], bool]:
    """The check for a list of names, each alone or mapped to its arguments."""

    def check(entries: object) -> bool:
        if not isinstance(entries, list):
            return False
        pairs = [pair for each in entries for pair in (each.items() if isinstance(each, Mapping) else [(each, None)])]
        return all(isinstance(name, str) and is_harmless(name, arguments) for name, arguments in pairs)

    return check


_CHECKS: dict[str, Callable[[object], bool]] = {
    "env.env_id": _is_env,
    "env.eval_env_id": _is_env,
    "env.wrappers": _each(_is_wrapper),
    "policy.type": _is_keyword_or(Policy),
    "policy.model.encoder": _is_keyword_or(torch.nn.Module),
    "policy.model.rnn": _is_keyword_or(torch.nn.Module),
    "policy.learn.optimizer": _is_keyword_or(torch.optim.Optimizer),
    "policy.reward_model": lambda name: ":" not in str(name) or hasattr(_find(name), "bonus"),
    "policy.expert": lambda name: False,
    "recipe": _is_recipe,
    "trackers": _each(_is_tracker),
}
