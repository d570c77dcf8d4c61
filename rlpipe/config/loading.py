"""Reading a config from a preset or a file, and changing single keys."""

import difflib
import json
import os
import runpy
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from easydict import EasyDict

from rlpipe.config import ding
from rlpipe.utils.errors import UsageError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_PARSERS: dict[str, Any] = {
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
    ".json": json.loads,
    ".toml": tomllib.loads,
}


def presets() -> dict[str, Path]:
    """The bundled configs, by name."""
    in_wheel = Path(__file__).parent / "presets"
    folder = in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> EasyDict:
    """Read a preset, a `.yaml`, `.json`, `.toml` or `.py` file, or a mapping. `compile_config` then validates it.

    `overrides` maps dotted keys, such as `"policy.learn.batch_size"`, to new values.
    """
    if isinstance(source, Mapping):
        config = plain_copy(source)
    else:
        path = _locate(os.fspath(source))
        config = _read(path)
        config.setdefault("exp_name", path.stem)
    for key, value in (overrides or {}).items():
        _assign(config, key, value)
    return EasyDict(plain_copy(config))


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`, and read the value as YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"--set takes KEY=VALUE, such as policy.learn.batch_size=128, not {text!r}")
    try:
        return key.strip(), yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise UsageError(f"Cannot read the value in --set {text}: {error}") from None


def plain_copy(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy as nested plain dictionaries."""
    if not isinstance(config, Mapping):
        raise UsageError(
            f"A config is a mapping of keys to values, not {config!r}; load_config reads presets and files"
        )
    copy = {}
    for key, value in config.items():
        if not isinstance(key, str) or hasattr(dict, key):  # as an EasyDict attribute it would hide the method
            raise UsageError(f"A config key cannot be called {prefix}{key}; rename it")
        copy[key] = plain_copy(value, f"{prefix}{key}.") if isinstance(value, Mapping) else value
    return copy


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


def _read(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".py":
        return _run(path)
    if suffix not in _PARSERS:
        raise UsageError(f"{path} is not a config file; its name should end in .yaml, .json, .toml or .py")
    try:
        config = _PARSERS[suffix](path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} holds no settings; it needs at least env.env_id and policy.type")
    return config


def _run(path: Path) -> dict[str, Any]:
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise UsageError(f"Running {path} raised {error!r}") from error
    if "main_config" not in names:
        raise UsageError(f"{path} defines no main_config; assign the settings to that name")
    config = plain_copy(names["main_config"])
    ding.merge_create_config(config, names.get("create_config", {}))
    return config


def _assign(config: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for depth, section in enumerate(sections, 1):
        config = config.setdefault(section, {})
        if not isinstance(config, dict):
            raise UsageError(f"Cannot set {key}, because {'.'.join(sections[:depth])} is a value and not a section")
    config[name] = value
