"""Changes to a policy's settings during a run: refusing those that cannot take effect, and saving the others."""

import logging
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlpipe.policy.settings import PolicySettings
from rlpipe.policy.state import is_plain
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Rule, Settings, changed_too_late, differs

log = logging.getLogger(__name__)

Values = dict[str, Any]
"""The values of a `policy` section, by dotted key."""

_OWN_COPY = "build each policy from its own copy.deepcopy(cfg)"


@dataclass
class _LastUse:
    """How a `policy` section stood when a policy was last built from it, or ended a run with it."""

    values: Values
    before_runs: Values = field(default_factory=dict)
    """The first value of each key that a run has changed."""
    is_running: bool = False


_last_uses: dict[int, _LastUse] = {}
"""By the `id` of the section, which cannot be hashed. An entry is removed with its section."""


class LiveSettings:
    """Tracks changes to a policy's settings, which are the very `cfg.policy` that it was built from, not a copy.

    `source` is what `settings` were parsed from. If it is a section of another class, as for a subclass that adds keys
    to the algorithm in `policy.type`, `settings` take its place in the config.
    """

    def __init__(self, settings: PolicySettings, source: Mapping[str, Any] | None) -> None:
        self._settings = settings
        if isinstance(source, Settings) and source is not settings:
            source.replace_with(settings)
        self._sections = _sections(settings)
        self._undo_earlier_runs()
        self._initial = values = _values(settings)  # taken again when its first run begins
        self._expected = values  # as they were when it was built, or last began or ended a run
        self._followed = values  # in a copy: those of its source at the last `follow`
        self._has_run = self._is_running = False
        self._last_use().values = self._initial

    @contextmanager
    def running(self, fixed: Iterable[str] = ()) -> Iterator[None]:
        """Hold this for a run. Changing a key that is read only at the start, or is in `fixed`, is then an error."""
        self._check_unchanged_since_built()
        self._expected = _values(self._settings)
        if not self._has_run:
            self._initial, self._has_run = self._expected, True
        use = self._last_use()
        use.is_running = self._is_running = True
        try:
            with self._settings.in_run(fixed):
                yield
            self._check_containers()
        finally:
            at_start, self._expected = self._expected, _values(self._settings)
            use.values = self._expected
            for key in _changed(at_start, self._expected):
                if key in at_start:
                    use.before_runs.setdefault(key, at_start[key])
            use.is_running = self._is_running = False

    def state_dict(self) -> dict[str, Any]:
        """Each key that has changed since the run began, with its first and its present value."""
        if self._is_running:
            self._check_containers()
        values = _values(self._settings)
        keys = [key for key in _changed(self._initial, values) if not self._settings.has_rule(key, Rule.AT_START)]
        changes = {key: (self._initial.get(key), values.get(key)) for key in keys}
        return {key: change for key, change in changes.items() if is_plain(change)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the saved changes again, except to keys that the resumed run's config has changed."""
        for key, change in state.items():
            if not differs(self._initial.get(key), change[0]):
                self._assign(key, change[1])

    def follow(self, source: "LiveSettings") -> None:
        """Make the changes that `source` has had since the last call. This is a deep copy of `source`."""
        values = _values(source._settings)
        for key in _changed(self._followed, values):
            if not self._settings.has_rule(key, Rule.AT_START):
                self._assign(key, values.get(key))
        self._followed = values

    def _assign(self, key: str, value: Any) -> None:
        *path, name = key.split(".")
        section: Any = self._settings
        for part in path:
            section = section.setdefault(part, {})
        if isinstance(section, Settings):
            section.assign_unchecked(name, value)  # keys that are checked together cannot be restored one by one
        else:
            section[name] = value

    def _last_use(self) -> _LastUse:
        key = id(self._settings)
        if key not in _last_uses:
            _last_uses[key] = _LastUse(_values(self._settings))
            weakref.finalize(self._settings, _last_uses.pop, key)
        return _last_uses[key]

    def _undo_earlier_runs(self) -> None:
        """Undo the changes that an earlier policy's run made to these settings, except to keys assigned since."""
        use, values = self._last_use(), _values(self._settings)
        if use.is_running:
            return
        for key, first in use.before_runs.items():
            if not differs(use.values.get(key), values.get(key)):
                log.info("policy.%s is %r again; an earlier run had changed it to %r", key, first, values.get(key))
                self._assign(key, first)
        use.before_runs = {}

    def _check_unchanged_since_built(self) -> None:
        """Refuse to run with a change that was meant for another policy, or that came too late for this one."""
        values = _values(self._settings)
        for key in _changed(self._expected, self._last_use().values):
            if differs(self._expected.get(key), values.get(key)):
                raise UsageError(
                    f"Two policies share one cfg.policy, so policy.{key} is {values.get(key)!r} for both, "
                    f"though this one had {self._expected.get(key)!r}; {_OWN_COPY}"
                )
        now = _sections(self._settings)
        too_late = [key for key, section in self._sections.items() if now.get(key) is not section]
        too_late += [key for key in _changed(self._expected, values) if self._settings.has_rule(key, Rule.FIXED)]
        if too_late:
            raise UsageError(
                f"policy.{too_late[0]} was assigned after the policy was built from it; assign it first, or {_OWN_COPY}"
            )

    def _check_containers(self) -> None:
        """Find a list or a dict that was changed in place, which no assignment could refuse."""
        values = _values(self._settings)
        for key in _changed(self._expected, values):
            if self._settings.has_rule(key, Rule.AT_START):
                raise changed_too_late(f"policy.{key}", self._expected.get(key), values.get(key))


def _sections(settings: Settings, prefix: str = "") -> dict[str, Settings]:
    found: dict[str, Settings] = {}
    for name, value in settings.items():
        if isinstance(value, Settings):
            found |= {prefix + name: value} | _sections(value, f"{prefix}{name}.")
    return found


def _values(settings: Settings) -> Values:
    return _flattened(settings.model_dump())  # which copies lists and dicts


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Values:
    flat: Values = {}
    for name, value in section.items():
        if isinstance(value, dict) and all(isinstance(key, str) and "." not in key for key in value):
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _changed(old: Values, new: Values) -> list[str]:
    return [key for key in old | new if differs(old.get(key), new.get(key))]
