"""Changing settings during a run. A change takes effect, or raises an error that names the key."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from rlpipe.compute.capture.guard import Guard
from rlpipe.compute.settings import ComputeOptions
from rlpipe.policy.settings import PolicySettings
from rlpipe.policy.state import is_plain
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Settings

_READ_AT_THE_START = (
    *("type", "init_from", "model", "eval", "other", "priority", "her", "dataset", "max_updates"),
    *("rnd_exploration", "collect.whole_episodes", "random_collect_size", "storage", *ComputeOptions._fields),
    *("learn.optimizer", "learn.optimizer_kwargs", "learn.param_groups"),
)


class LiveSettings:
    """Follows changes to `policy.settings`, and to the section of the config that the policy was built from."""

    def __init__(self, settings: PolicySettings, source: object) -> None:
        self._settings, self._source = settings, source if isinstance(source, dict) else {}
        self._initial = _flat(settings)
        self._from_source: set[str] = set()
        self.changes: dict[str, Any] = {}
        """The settings that differ from those that the policy was built with, by dotted key."""
        self.begin()

    def begin(self) -> None:
        """Start to watch. What the config says before a run may be meant for another policy, and is left alone."""
        self._seen_source, self._seen = _flat(self._source), _flat(self._settings)
        self.changes = {key: value for key, value in self._seen.items() if _differs(self._initial, key, value)}
        self._guard = Guard(source=self._source, settings=[vars(each) for each in _sections(self._settings)])

    def poll(self, fixed: tuple[str, ...]) -> None:
        """Apply what has changed since the last call. `fixed` has further keys that cannot change."""
        if not self._guard.changed():
            return
        changes = {key: value for key, value in _flat(self._settings).items() if _differs(self._seen, key, value)}
        requested = {key: x for key, x in _flat(self._source).items() if _differs(self._seen_source, key, x)}
        for key, value in (changes | requested).items():
            if any(f"{key}.".startswith(f"{each}.") for each in (*_READ_AT_THE_START, *fixed)):
                raise UsageError(
                    f"policy.{key} was changed from {self._seen.get(key)!r} to {value!r} during the run, "
                    "but it is read only at the start; set it in the config"
                )
            if key in requested:
                self._assign(key, value)
                self._from_source.add(key)
        self.begin()

    def state_dict(self) -> dict[str, Any]:
        changes = {
            key: (self._initial.get(key), value, key in self._from_source) for key, value in self.changes.items()
        }
        return {key: change for key, change in changes.items() if is_plain(change)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Reapply the saved changes, except to keys that the resumed run's config has changed."""
        for key, (initial, value, from_source) in state.items():
            if not _differs(self._initial, key, initial):
                *path, name = key.split(".")
                setattr(_section(self._settings, path), name, value)
                if from_source and (section := _section(self._source, path)) is not None:
                    section[name] = value
                    self._from_source.add(key)
        self.begin()

    def _assign(self, key: str, value: Any) -> None:
        *path, name = key.split(".")
        if isinstance(section := _section(self._settings, path), Settings):
            if not (name.startswith("learning_rate") and value == 0):  # where a user's own schedule may end
                required = {
                    x: getattr(section, x) for x, field in type(section).model_fields.items() if field.is_required()
                }
                value = getattr(section.parse({**required, name: value}, ".".join(["policy", *path])), name)
            setattr(section, name, value)


def _section(root: Any, path: list[str]) -> Any:
    for name in path:
        root = root.get(name) if isinstance(root, Mapping) else getattr(root, name, None)
    return root


def _sections(settings: Settings) -> Iterator[Settings]:
    yield settings
    for _, value in settings:
        if isinstance(value, Settings):
            yield from _sections(value)


def _flat(section: Settings | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in dict(section).items():
        if isinstance(value, Settings | Mapping):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = copy.deepcopy(value) if isinstance(value, list) else value
    return flat


def _differs(values: dict[str, Any], key: str, value: Any) -> bool:
    return values.get(key) is not value and repr(values.get(key)) != repr(value)
