"""Defaults that depend on the problem. Each stands on its field, and `compile_config` fills it in.

    learning_rate: Annotated[Positive, IfVectors(1e-3)] = 3e-4

Of several that apply, the last holds. A subclass that declares the field again drops them.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo

from rlpipe.utils.settings import Settings, is_section

__all__ = ["IfBudget", "IfCloned", "IfDiscrete", "IfGame", "IfRecurrent", "IfVectors", "ShareOfBudget"]


class Problem(NamedTuple):
    """What is known of a run when its config is compiled."""

    has_vectors: bool
    """Whether the bundled encoder gets observations that hold no image."""
    is_discrete: bool
    is_recurrent: bool
    is_cloned: bool
    """Whether `init_from` has weights that behaviour cloning trained."""
    is_game: bool
    """Whether players compete."""
    budget: int | None


@dataclass(frozen=True, eq=False)
class ConditionalDefault(ABC):
    value: Any

    @abstractmethod
    def applies(self, problem: Problem) -> bool: ...

    def value_for(self, problem: Problem) -> Any:
        return copy.copy(self.value)


class IfVectors(ConditionalDefault):
    """The default if observations hold no image, and the encoder is the bundled one."""

    def applies(self, problem: Problem) -> bool:
        """Whether the observations are vectors."""
        return problem.has_vectors


class IfDiscrete(ConditionalDefault):
    """The default if observations are as for `IfVectors`, and actions have no continuous part."""

    def applies(self, problem: Problem) -> bool:
        """Whether the observations are vectors and the actions discrete."""
        return problem.has_vectors and problem.is_discrete


class IfRecurrent(ConditionalDefault):
    """The default if `policy.model.rnn` is set."""

    def applies(self, problem: Problem) -> bool:
        """Whether the model is recurrent."""
        return problem.is_recurrent


class IfCloned(ConditionalDefault):
    """The default if the run starts from the weights of BC or DAgger."""

    def applies(self, problem: Problem) -> bool:
        """Whether the run fine-tunes a clone."""
        return problem.is_cloned


class IfGame(ConditionalDefault):
    """The default if `games.competitive` is true, and actions have no continuous part."""

    def applies(self, problem: Problem) -> bool:
        """Whether players compete with discrete moves."""
        return problem.is_game and problem.is_discrete


class IfBudget(ConditionalDefault):
    """The default if the config has a budget, such as `max_env_step`."""

    def applies(self, problem: Problem) -> bool:
        """Whether there is a budget."""
        return problem.budget is not None


class ShareOfBudget(IfBudget):
    """The default is this fraction of the config's budget, if it has one."""

    def value_for(self, problem: Problem) -> int:
        """That share, as a count of at least 1."""
        return max(1, round(float(self.value) * (problem.budget or 0)))


def defaults_of(field: FieldInfo) -> list[ConditionalDefault]:
    return [each for each in field.metadata if isinstance(each, ConditionalDefault)]


def conditional_defaults(schema: type[Settings]) -> Iterator[tuple[str, ConditionalDefault]]:
    """Yield each conditional default in `schema`, with its dotted key."""
    for name, field in schema.model_fields.items():
        if is_section(field.annotation):
            yield from ((f"{name}.{key}", default) for key, default in conditional_defaults(field.annotation))
        else:
            yield from ((name, default) for default in defaults_of(field))
