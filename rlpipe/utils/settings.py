"""The base class of every settings schema, and validation errors that read as sentences."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rlpipe.utils.errors import UsageError


def _number(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take `true` for 1
        raise ValueError("Input should be a number")
    return value


def _whole_number(value: Any) -> Any:
    """Let a count be typed as 1e6, which YAML hands over as text."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return _number(value)


Count = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Number = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]


class Settings(BaseModel):
    """A section of the config. The docstring under a field is its line of help.

    Unknown keys are kept here; `rlpipe.config.keys` decides which of them are mistakes.
    """

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, protected_namespaces=(), defer_build=True)

    @classmethod
    def parse(cls, values: "Mapping[str, Any] | Settings | None", section: str = "") -> Self:
        """Validate `values`, or raise one `UsageError` that names each bad key as it stands under `section`."""
        try:
            return cls.model_validate({} if values is None else values)
        except ValidationError as error:
            problems = [_describe(problem, section) for problem in error.errors()]
            raise UsageError("\n".join(problems)) from None


def _describe(problem: Mapping[str, Any], section: str) -> str:
    key = ".".join(str(part) for part in (section, *problem["loc"]) if part != "")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] == "missing":
        return f"{key} is missing; set it"
    if problem["type"] == "model_type":
        reason = "it should be a section of keys and values"
    if isinstance(problem["input"], Mapping) and problem["type"] == "value_error":
        return f"{key}: {reason}" if key else reason
    return f"{key} is {problem['input']!r}, but {reason}"
