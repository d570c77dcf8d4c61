"""Reading a config from a preset or a file, and changing single keys."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from easydict import EasyDict

from rlpipe.config import formats
from rlpipe.config.ding import files as ding_files
from rlpipe.config.keys import is_free_form
from rlpipe.config.limits import MAX_BYTES, TOO_DEEP, check_limits
from rlpipe.config.schema import TOP_LEVEL_KEYS
from rlpipe.config.yaml_reader import parse_scalar, parse_yaml
from rlpipe.run.folder import Run
from rlpipe.run.origin import stored_format
from rlpipe.run.upgrade import upgrade_config, upgrade_copied_config
from rlpipe.utils.dotted import assign
from rlpipe.utils.errors import UsageError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_PARSERS: dict[str, Callable[[bytes], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".json": formats.parse_json,
    ".toml": formats.parse_toml,
}
_EMPTY = "it is empty; a config needs at least env.env_id and policy.type"


class _Section(EasyDict):  # type: ignore[misc]
    """An `EasyDict` in which a key such as `items`, which an env's argument may be called, hides no method."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _Section(value) if type(value) is dict else value)
        if hasattr(dict, str(name)):
            object.__delattr__(self, name)

    __setitem__ = __setattr__


def presets() -> dict[str, Path]:
    """The bundled configs, by name."""
    in_wheel = Path(__file__).parent / "presets"
    folder = in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> EasyDict:
    """Read a preset, a `.yaml`, `.json`, `.toml` or `.py` file, or a mapping. `compile_config` then validates it.

    `overrides` maps dotted keys, such as `"policy.learn.batch_size"`, to new values. A config that an earlier
    release wrote, such as a run's `config.yaml`, is converted to the present format.
    """
    file, overridden = _origin(source)
    if isinstance(source, Mapping):
        config = plain_copy(source)
        upgrade_copied_config(config)
    else:
        path = _locate(os.fspath(source))
        config = _read_upgraded(path)
        file = None if source in presets() else path
    for key, value in (overrides or {}).items():
        assign(config, key, _with_own_sections(value))
    loaded: EasyDict = _Section(plain_copy(config))
    if file is not None:
        vars(loaded)["_origin"] = file, (*overridden, *(overrides or ()))  # an attribute that is not also a key
    return loaded


def name_the_file(loaded: Mapping[str, Any], problems: str) -> str:
    """Start each line of `problems` with the file that `loaded` came from, unless an override is to blame."""
    path, overridden = _origin(loaded)
    lines = problems.split("\n")
    return "\n".join(line if path is None or line.startswith(overridden) else f"{path}: {line}" for line in lines)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is YAML if it starts with a bracket or a quote, and otherwise a single value."""
    key, _, value = (part.strip() for part in text.partition("="))
    if not key or not value:
        raise UsageError(f"--set takes KEY=VALUE, such as seed=1 or env.stop_value=null, not {text!r}")
    value = re.sub(r"^\((.*)\)$", r"[\1]", value)
    try:
        if value[0] in "[{'\"":
            return key, parse_yaml(os.fsencode(value), key)
        return key, parse_scalar(value, key)
    except UsageError as error:
        cause = re.sub(r"^line \d+[:,] |\n.*", "", str(error))  # there is only one line, and the message shows it
        raise UsageError(f"Cannot read the value in --set {text}: {cause}") from None


def plain_copy(config: Any) -> dict[str, Any]:
    """Copy a config into nested plain dicts, expanding dotted keys such as `policy.nstep` into sections."""
    if not isinstance(config, Mapping):
        raise UsageError(
            f"A config is a mapping of keys to values, not {config!r:.80}; load_config reads presets and files"
        )
    check_limits(config)
    copy: dict[str, Any] = {}
    _copy_into(copy, config, "")
    return copy


def _with_own_sections(value: Any) -> Any:
    """Copy nested dicts, so that a later override does not write into the caller's."""
    return {key: _with_own_sections(each) for key, each in value.items()} if isinstance(value, dict) else value


def _origin(config: object) -> tuple[Path | None, tuple[str, ...]]:
    """The file that `load_config` read `config` from, and the keys that were overridden since."""
    return getattr(config, "_origin", (None, ()))


def _copy_into(copy: dict[str, Any], section: Mapping[Any, Any], prefix: str) -> None:
    for key, value in section.items():
        if isinstance(key, str) and not is_free_form(prefix or key.partition(".")[0].strip()):
            key, *inner = (name.strip() for name in key.split("."))
            for name in reversed(inner):
                value = {name: value}
            if inner:
                check_limits({key: value})
        is_argument = is_free_form(prefix) and prefix.partition(".")[0] in TOP_LEVEL_KEYS
        if not isinstance(key, str) or (hasattr(dict, key) and not is_argument):  # `cfg.items` is a method
            raise UsageError(f"A config key cannot be called '{prefix}{key}'; rename it")
        if isinstance(value, Mapping) and isinstance(copy.setdefault(key, {}), dict):
            _copy_into(copy[key], value, f"{prefix}{key}.")
        elif key in copy:
            raise UsageError(f"{prefix}{key} is given twice; keep one of them")
        elif type(value) is list:
            copy[key] = [_plain_item(item) for item in value]
        else:
            copy[key] = value


def _plain_item(item: Any) -> Any:
    """Copy a list's item, such as a parameter group, with its mappings as dicts. Their keys stay as they are."""
    if isinstance(item, Mapping):
        return {key: _plain_item(value) for key, value in item.items()}
    return [_plain_item(each) for each in item] if type(item) is list else item


def _locate(name: str) -> Path:
    known, path = presets(), Path(name).expanduser()
    if name in known:
        return known[name]
    if path.is_file():
        return path
    if path.is_dir():
        raise UsageError(f"{name} is a folder; give a config file, such as {path / 'config.yaml'}")
    if path.suffix or len(path.parts) > 1:
        raise UsageError(f"There is no config file {name}; check the path")
    near = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {near[0]}? " if near else ""
    raise UsageError(f"There is no preset {name!r}; {hint}the presets are {', '.join(known)}")


def _read_upgraded(path: Path) -> dict[str, Any]:
    config, run = read_file(path), Run(path.parent)
    if path == run.config_path and run.origin_path.is_file():
        upgrade_config(config, stored_format(run))
    else:
        upgrade_copied_config(config)
    return config


def read_file(path: Path) -> dict[str, Any]:
    """Read a config file as it is written, in whichever release's format."""
    suffix = path.suffix.lower()
    if suffix not in (*_PARSERS, ".py"):
        raise UsageError(f"{path} is not a config file; its name should end in .yaml, .json, .toml or .py")
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UsageError(f"it has {size:,} bytes, and the limit for a config is {MAX_BYTES:,}")
        data = path.read_bytes()
        if not data.strip():
            raise UsageError(_EMPTY)
        config = _run(path) if suffix == ".py" else _parse(data, suffix)
    except RecursionError:
        raise UsageError(f"Cannot read {path}: {TOO_DEEP}") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error.__cause__
    config.setdefault("exp_name", path.stem)
    return config


def _parse(data: bytes, suffix: str) -> dict[str, Any]:
    config = _PARSERS[suffix](data)
    if config in (None, {}):
        raise UsageError(_EMPTY)
    if not isinstance(config, dict):
        raise UsageError(f"it holds {config!r:.60} rather than keys with values, such as `seed: 1`")
    return plain_copy(config)


def _run(path: Path) -> dict[str, Any]:
    names = formats.run_python(path)
    if "main_config" not in names:
        raise UsageError("it defines no main_config; assign the settings to that name")
    config = plain_copy(names["main_config"])
    if names.get("create_config"):
        create_config = plain_copy(names["create_config"])
        ding_files.translate_policy(config, create_config)
        ding_files.translate_env(config, create_config)
    return config
