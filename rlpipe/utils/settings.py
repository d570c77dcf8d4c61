"""The base class of every settings schema, and validation errors that read as sentences."""

import unicodedata
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from rlpipe.utils.errors import UsageError

__all__ = ["Count", "Fraction", "NonNegative", "Number", "Positive", "PositiveCount", "Settings"]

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
Number = Annotated[float, BeforeValidator(_number)]
"""A float setting. Text such as "1e-3" is accepted, and booleans are not."""
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
"""A float setting above 0."""
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
"""A float setting of at least 0."""
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
"""A float setting from 0 to 1, inclusive."""


class Settings(BaseModel):
    """Base class for the schema of a config section. The docstring under a field is its line of help.

    Unknown keys are kept here; `rlpipe.config.keys` decides which of them are mistakes.
    """

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, protected_namespaces=(), defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """Take a keyword in any case, the text "null" (TOML has no other), and a section with nothing under it."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, str):
            options = list(alternatives(kind))
            if folded(value) in options:
                return folded(value)
            if type(None) in options and folded(value) in ("null", "none"):
                return None
        is_section = get_origin(kind) is dict or (isinstance(kind, type) and issubclass(kind, Settings))
        return {} if value is None and is_section else value

    @classmethod
    def parse(cls, values: "Mapping[str, Any] | Settings | None", section: str = "") -> Self:
        """Validate `values`, or raise one `UsageError` that names each bad key as it stands under `section`."""
        try:
            return cls.model_validate({} if values is None else values)
        except ValidationError as error:
            problems = [_describe(problem, section) for problem in error.errors()]
            raise UsageError("\n".join(problems)) from None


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
