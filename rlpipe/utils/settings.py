"""The base class of every section of a config, the rules that a key can have, and the types of numeric keys."""

import copy
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeGuard, Union, get_args, get_origin

from easydict import EasyDict
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from rlpipe.utils.errors import UsageError
from rlpipe.utils.variables import as_written, with_variables

__all__ = [
    "Copies",
    "Count",
    "Fraction",
    "NonNegative",
    "Number",
    "Positive",
    "PositiveCount",
    "Rule",
    "Settings",
    "Size",
]

NUMBER_ADVICE = "write decimals as 0.99, thousands as 100_000 and lists as [64, 64]"


def folded(text: str) -> str:
    """Normalise text for comparison: Unicode NFKC, an ASCII minus, lower case and no surrounding spaces."""
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().lower()


def _number(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take `true` for 1
        raise ValueError("Input should be a number")
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.isdecimal() else float(folded(value))
    except ValueError:
        raise ValueError(f"Input should be a number; {NUMBER_ADVICE}") from None


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
"""An integer setting of at least 0."""
PositiveCount = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
"""An integer setting of at least 1."""
Size = Annotated[int, Field(ge=1, le=2**16), BeforeValidator(_number)]
"""The length of one axis, such as a layer's width: from 1 to 65,536."""
Layers = Annotated[int, Field(ge=0, le=1000), BeforeValidator(_number)]
"""A number of layers."""
Copies = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_number)]
"""A number of networks, frames, threads or processes: from 1 to 1,024."""
EnvCount = Annotated[int, Field(ge=1, le=2**20), BeforeValidator(_number)]
"""A number of parallel envs."""
Number = Annotated[float, BeforeValidator(_number)]
"""A float setting. Text such as "1e-3" is accepted, and booleans are not."""
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
"""A float setting above 0."""
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
"""A float setting of at least 0."""
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
"""A float setting from 0 to 1, inclusive."""


class Rule(Enum):
    """How rlpipe treats a key. Put it on the field: `width: Annotated[PositiveCount, Rule.FIXED] = 64`.

    A section's rules hold for every key in it, and a subclass that declares the field again keeps them.
    """

    AT_START = "read at the start"
    """Read only when a run starts, so assigning it during the run is an error. A resumed run may change it."""
    FIXED = "fixed"
    """Fixed for a run: a resumed run cannot change it either. It implies `AT_START`."""
    ARCHITECTURE = "architecture"
    """Must match the weights that `init_from` loads, unless it is `FROM_ENV` or `INITIAL_VALUE`. It implies `FIXED`."""
    FROM_ENV = "from the env"
    """Filled in from the env. It is null in the config of a script that makes its own envs."""
    INITIAL_VALUE = "initial value"
    """Only the initial value of a weight, which loaded weights replace."""
    TASK = "task"
    """Part of the task: returns from before and after a change to it cannot be compared."""
    LOCAL = "local"
    """Local to a machine, so the nodes of a job may differ in it."""
    PER_RUN = "per run"
    """May differ between the runs of one experiment, which a report still groups together."""
    RECORDED = "recorded"
    """A key of `env` that `rlpipe collect` stores with a dataset. No other key is read from one."""
    TRAINING_ONLY = "training only"
    """Has no effect when a trained policy is loaded, evaluated or recorded."""


_IMPLIED_BY = {Rule.AT_START: {Rule.FIXED, Rule.ARCHITECTURE}, Rule.FIXED: {Rule.ARCHITECTURE}}


@dataclass
class _Place:
    """Where a section stands in its tree. A copy of the section starts with a new one."""

    parent: "Settings | None" = None
    name: str = ""
    runs: list[tuple[str, ...]] = field(default_factory=list)
    """For each `in_run` block that is open on this section, its further keys that cannot change."""
    check_new_key: "Callable[[Settings, str, Any], None] | None" = None


class Settings(BaseModel, MutableMapping[str, Any]):
    """A section of a config: a pydantic model that is also a mapping, and is validated on assignment.

    The docstring under a field is its line of help. Unknown keys are kept, and `compile_config` decides which of them
    are mistakes.
    """

    model_config = ConfigDict(
        extra="allow", allow_inf_nan=False, validate_default=True, protected_namespaces=(), defer_build=True
    )

    __slots__ = ("_place",)  # pydantic neither copies, pickles nor compares a slot
    _place: ClassVar[_Place]  # without `ClassVar`, pydantic would make it a private attribute, which it copies

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_input(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept a keyword in any case, the text "null" for None (TOML has no null), and None for an empty section."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, str):
            options = list(alternatives(kind))
            if folded(value) in options:
                return folded(value)
            if type(None) in options and folded(value) in ("null", "none"):
                return None
        may_be_empty = get_origin(kind) is dict or is_section(kind)
        return {} if value is None and may_be_empty else as_written(value)

    @field_validator("*")
    @classmethod
    def _read_variables(cls, value: Any) -> Any:
        return with_variables(value)

    @classmethod
    def parse(cls, values: Mapping[str, Any] | None, section: str = "") -> Self:
        """Validate `values`, or raise one `UsageError` that names each bad key as it stands under `section`.

        An instance of this class is returned as it is, not copied.
        """
        with _as_usage_error(section):
            return cls.model_validate({} if values is None else values)

    # Rules.

    @classmethod
    def has_rule(cls, key: str, rule: Rule) -> bool:
        """Whether a dotted key, such as `learn.optimizer`, or a section or mapping that it is in, has `rule`."""
        return not _rules_of(cls, key).isdisjoint({rule, *_IMPLIED_BY.get(rule, ())})

    @classmethod
    def keys_with(cls, rule: Rule) -> list[str]:
        """The dotted keys in this section that have `rule`."""
        return [key for key in declared_keys(cls) if cls.has_rule(key, rule)]

    @contextmanager
    def in_run(self, fixed: Iterable[str] = ()) -> Iterator[None]:
        """In this block, refuse to change a key that has `Rule.AT_START` or is in `fixed`, or to replace a section."""
        self._place.runs.append(keys := tuple(fixed))
        try:
            yield
        finally:
            self._place.runs.remove(keys)

    def check_new_keys_with(self, check: "Callable[[Settings, str, Any], None]") -> None:
        """Call `check(self, dotted_key, value)` before an assignment that may add a key, at any depth."""
        self._place.check_new_key = check

    # The mapping interface.

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]  # pydantic's yields pairs
        return iter([*type(self).model_fields, *(self.model_extra or ())])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self or (isinstance(self[name], Settings) and isinstance(value, dict)):
            for section, key in self._enclosing(name):
                if section._place.check_new_key:
                    section._place.check_new_key(section, key, value)
        if name in type(self).model_fields:
            value = self._validated(name, value)
        elif self.model_extra is None or hasattr(dict, name):
            raise UsageError(f"{self._full_key(name)} is not a setting; there are {', '.join(self)}")
        self._check_can_change(name, value)
        self.assign_unchecked(name, value)

    def __delitem__(self, name: str) -> None:
        if name in type(self).model_fields:
            raise UsageError(f"{self._full_key(name)} cannot be removed; assign it a value, or copy with dict(...)")
        self._check_can_change(name, None)
        del (self.model_extra or {})[name], vars(self)[name]

    def __eq__(self, other: object) -> bool:
        return Mapping.__eq__(self, other)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or isinstance(getattr(type(self), name, None), property):
            super().__setattr__(name, value)
        else:
            self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]

    def _validated(self, name: str, value: Any) -> Any:
        """Validate an assignment on a copy, so that a refused value leaves this section as it was."""
        is_in_run = any(section._place.runs for section, _ in self._enclosing(name))
        if is_in_run and name.startswith("learning_rate") and value == 0:  # where a user's own schedule may end
            return 0.0
        trial = copy.copy(self)
        with _as_usage_error(self._full_key(name).rpartition(".")[0]):
            self.__pydantic_validator__.validate_assignment(trial, name, value)
        return trial[name]

    def _check_can_change(self, name: str, value: Any) -> None:
        present = self.get(name)
        for section, key in self._enclosing(name):
            runs = section._place.runs
            if runs and isinstance(present, Settings) and value is not present:
                raise UsageError(f"{self._full_key(name)} cannot be replaced during the run; assign its keys instead")
            is_fixed = runs and (section.has_rule(key, Rule.AT_START) or any(is_under(key, each) for each in runs))
            if is_fixed and differs(present, value):
                raise changed_too_late(self._full_key(name), present, value)

    def assign_unchecked(self, name: str, value: Any) -> None:
        """Assign a value that is known to be valid, such as one from a snapshot.

        This writes into the instance's dict. Pydantic would replace that dict, which capture guards watch.
        """
        if isinstance(value, Settings):
            value = self._adopted(name, value)
        if name not in type(self).model_fields and self.model_extra is not None:
            value = self.model_extra[name] = EasyDict(value=value).value  # a user's own section is read by attribute
        vars(self)[name] = value
        self.model_fields_set.add(name)

    # The tree.

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        section = super().__new__(cls)
        object.__setattr__(section, "_place", _Place())
        return section

    def model_post_init(self, context: Any, /) -> None:
        for name, value in list((self.model_extra or {}).items()):
            self.assign_unchecked(name, with_variables(value))
        self._adopt_sections()

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        section = super().__deepcopy__({} if memo is None else memo)
        section._place.check_new_key = self._place.check_new_key
        section._adopt_sections()
        return section

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        self._adopt_sections()

    def replace_with(self, other: "Settings") -> None:
        """Put `other` in this section's place in its parent, if it has one."""
        if (parent := self._place.parent) is not None and parent[self._place.name] is self:
            parent.assign_unchecked(self._place.name, other)

    def _adopt_sections(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, Settings):
                vars(self)[name] = self._adopted(name, value)

    def _adopted(self, name: str, section: "Settings") -> "Settings":
        """Make `section` a part of this one. If it is a part of another already, use a copy."""
        if section._place.parent is not None and section._place.parent is not self:
            section = copy.deepcopy(section)
        section._place.parent, section._place.name = self, name
        return section

    def _enclosing(self, key: str) -> Iterator[tuple["Settings", str]]:
        """This section and each one around it, with the dotted form that `key` has there."""
        yield self, key
        if self._place.parent is not None:
            yield from self._place.parent._enclosing(f"{self._place.name}.{key}")

    def _full_key(self, name: str) -> str:
        return [key for _, key in self._enclosing(name)][-1]


def declared_keys(schema: type[Settings]) -> Iterator[str]:
    """The dotted key of every setting of `schema`, without its sections."""
    for name, declared in schema.model_fields.items():
        if is_section(declared.annotation):
            yield from (f"{name}.{key}" for key in declared_keys(declared.annotation))
        else:
            yield name


@lru_cache(maxsize=4096)
def _rules_of(schema: type[Settings], key: str) -> frozenset[Rule]:
    """The rules that are written on a dotted key's field and on its sections, in `schema` and its base classes."""
    name, _, rest = key.partition(".")
    rules: set[Rule] = set()
    for base in schema.__mro__:
        if issubclass(base, Settings) and (declared := base.model_fields.get(name)):
            rules.update(_rules_in([declared.annotation, *declared.metadata]))
            if rest and is_section(declared.annotation):
                rules |= _rules_of(declared.annotation, rest)
    return frozenset(rules)


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of `sections`, or is inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def differs(old: Any, new: Any) -> bool:
    """Compare two values of a key. They may be arrays, for which `!=` gives no single answer."""
    return old is not new and repr(old) != repr(new)


def changed_too_late(key: str, old: Any, new: Any) -> UsageError:
    """The error for a change, during a run, to a key that is read only at the start."""
    return UsageError(
        f"{key} was changed from {old!r} to {new!r} during the run, but it is read only at the start; "
        "set it in the config"
    )


def is_section(annotation: Any) -> TypeGuard[type[Settings]]:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def _rules_in(annotations: Iterable[Any]) -> Iterator[Rule]:
    """The rules among `annotations`, at any depth, as in `Annotated[int, Rule.FIXED] | None`."""
    for each in annotations:
        if isinstance(each, Rule):
            yield each
        yield from _rules_in(get_args(each))


@contextmanager
def _as_usage_error(section: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UsageError("\n".join(_describe(problem, section) for problem in error.errors())) from None


def alternatives(annotation: Any) -> Iterator[Any]:
    """The types and literal values that an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from alternatives(arguments[0])
    elif origin in (Union, UnionType, Literal):
        for argument in arguments:
            yield from alternatives(argument)
    else:
        yield annotation


def _describe(problem: Mapping[str, Any], section: str) -> str:
    key = ".".join(str(part) for part in (section, *problem["loc"]) if part != "")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "missing":
        return f"{key} is missing; set it"
    if problem["type"] == "model_type":
        reason = "it should be a section of keys and values"
    if problem["type"] == "list_type":
        reason = "it should be a list, such as [64, 64]"
    if isinstance(problem["input"], Mapping) and problem["type"] == "value_error":
        return f"{key}: {reason}" if key else reason
    return f"{key} is {problem['input']!r:.200}, but {reason}"
