"""Read a run's `config.yaml`, and have a resumed run keep its own settings."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlpipe.config.ding.meanings import follow_meanings
from rlpipe.config.keys import RAN_WITH, unknown_keys
from rlpipe.config.loading import read_file
from rlpipe.config.schema import schema_for
from rlpipe.config.trust import is_own, refuse_code
from rlpipe.policy.base import Policy
from rlpipe.policy.registry import algorithm
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin, stored_format
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.run.upgrade import upgrade_config
from rlpipe.utils.defaults import conditional_defaults
from rlpipe.utils.dotted import assign, has, lookup, take
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import as_name
from rlpipe.utils.plain import as_data, flattened
from rlpipe.utils.settings import Settings, is_section

log = logging.getLogger(__name__)


def read_config(run: Run) -> dict[str, Any]:
    """Return the run's `config.yaml` in the present format, with any edits. It is empty if the run has none."""
    if not run.has_config:
        return {}
    config = read_file(run.config_path)
    upgrade_config(config, stored_format(run))
    return config


def last_config(run: Run) -> dict[str, Any]:
    """Return the settings that the run last had, without any edits of `config.yaml` since."""
    with suppress(DamagedFile):
        return Origin.read(run).config
    return read_config(run)


def keep_stored_settings(config: dict[str, Any], folder: str | os.PathLike[str], trust: bool = False) -> None:
    """Complete `config` from the run in `folder`, if there is one, so that a new default applies to new runs only.

    A key that `config` leaves out takes the run's value. The exception is a key whose default is null or empty, such as
    `env.stop_value` or `env.kwargs`: leaving it out is how it is turned off.
    """
    run = Run(Path(folder).expanduser())
    stored = read_config(run)
    is_trusted = trust or (bool(stored) and is_own(run, stored))
    if not stored or (kind := _same_algorithm(config, stored, is_trusted)) is None:
        return
    stated = flattened(config)
    schema = schema_for(kind.Settings)
    _apply_ding_defaults(config, stored)
    _repeat_upgrade(config, read_file(run.config_path), stored)
    before, now = (lookup(each, "env.frame_stack") for each in (last_config(run), config))
    if before != now and has(config, "policy.model.obs_shape"):  # or the error would blame that shape
        raise UsageError(f"{run.path} has env.frame_stack {before}, and cannot go on with {now}; start a new run")
    config[RAN_WITH] = [path for path, _, _ in unknown_keys(last_config(run), schema)]
    conditional = dict(conditional_defaults(schema))
    for key, default in _defaults(schema):
        if (default not in (None, [], {}) or key in conditional) and has(stored, key) and not has(config, key):
            value = lookup(stored, key)
            assign(config, key, value)
            if value != default and key not in conditional and default != "auto":
                log.info("%s stays %s, as in the run; the default is %s", key, value, default)
    if not is_trusted:
        refuse_code(
            config, run.path, given=[key for key, value in flattened(config).items() if stated.get(key) == value]
        )


def _same_algorithm(config: Mapping[str, Any], stored: Mapping[str, Any], is_trusted: bool) -> type[Policy[Any]] | None:
    """Return the run's algorithm if `config` names it too. A wrong name is for the caller's later checks to report."""
    try:
        given = algorithm(as_name(lookup(config, "policy.type")))
    except UsageError:
        return None
    name = lookup(stored, "policy.type")
    if not is_trusted:
        refuse_code({"policy": {"type": name}}, "The run to resume")
    with suppress(UsageError):
        if name == given.discrete_form or algorithm(name) is given:
            return algorithm(name)
    return None


def _apply_ding_defaults(config: dict[str, Any], stored: Mapping[str, Any]) -> None:
    """Apply DI-engine's implicit defaults to `config`, except where the stored run has other values."""
    stated = flattened(config)
    has_new_reward_model = as_data(config.get("reward_model")) != stored.get("reward_model")
    follow_meanings(config)
    for key, implied in flattened(config).items():
        if implied == stated.get(key) or (has_new_reward_model and key.startswith("policy.rnd_exploration.")):
            continue
        if not has(stored, key):
            take(config, key)
        elif stated.get(key) in (None, lookup(stored, key)):
            assign(config, key, lookup(stored, key))


def _repeat_upgrade(config: dict[str, Any], written: Mapping[str, Any], upgraded: Mapping[str, Any]) -> None:
    """Where `config` repeats a stored value that the upgrade replaces or removes, do the same there."""
    for key in flattened(written):
        if (
            not has(written, key)
            or not has(config, key)
            or as_data(lookup(config, key), f"{key}.") != lookup(written, key)
        ):
            continue
        if not has(upgraded, key):
            take(config, key)
        elif lookup(upgraded, key) != lookup(written, key):
            assign(config, key, lookup(upgraded, key))


def _defaults(schema: type[Settings], section: Settings | None = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of `schema` with its default. `section` is the default that the enclosing schema gives."""
    for name, field in schema.model_fields.items():
        default = field.get_default(call_default_factory=True) if section is None else getattr(section, name)
        if is_section(field.annotation):
            yield from _defaults(field.annotation, None if field.is_required() else default, f"{prefix}{name}.")
        else:
            yield prefix + name, default
