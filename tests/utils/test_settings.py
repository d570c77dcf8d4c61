import copy
import pickle
from typing import Annotated

import pytest
from pydantic import Field, model_validator

from rlpipe import UsageError
from rlpipe.utils.settings import Fraction, Number, Positive, PositiveCount, Rule, Settings


class Example(Settings):
    steps: PositiveCount = 1
    gamma: Fraction = 0.5


@pytest.mark.parametrize("steps", [1_000_000, 1e6, "1e6"])
def test_a_count_may_be_written_with_an_exponent(steps):
    assert repr(Example.parse({"steps": steps}).steps) == "1000000"


@pytest.mark.parametrize(("steps", "gamma"), [(0, 1.5), (True, True), (1.5, float("nan")), ("eleven", None)])
def test_one_error_names_every_bad_key_and_its_value(steps, gamma):
    with pytest.raises(UsageError, match=f"learn.steps is {steps!r}, but .*\nlearn.gamma is {gamma}, but"):
        Example.parse({"steps": steps, "gamma": gamma}, "learn")


class Inner(Settings):
    width: Annotated[PositiveCount, Rule.FIXED] = 8
    depth: Annotated[PositiveCount, Rule.LOCAL] | None = None
    learning_rate: Positive = 0.1
    low: Number = 0
    high: Number = 1

    @model_validator(mode="after")
    def _is_a_range(self):
        if self.low >= self.high:
            raise ValueError("low should be below high")
        return self


class Outer(Settings):
    inner: Inner = Field(default_factory=Inner)
    example: Annotated[Example, Rule.AT_START] = Field(default_factory=Example)
    options: Annotated[dict[str, int], Rule.TASK] = Field(default_factory=dict)


class WiderInner(Inner):
    width: PositiveCount = 16


class WiderOuter(Outer):
    inner: WiderInner = Field(default_factory=WiderInner)
    example: Example = Field(default_factory=Example)


def test_a_section_is_a_mapping_of_its_keys_and_the_users_own():
    example = Example.parse({"gamma": 1, "mine": 2})
    assert {**example} == example == {"steps": 1, "gamma": 1, "mine": 2}
    assert (example["steps"], example.get("absent", 3), "mine" in example, len(example)) == (1, 3, True, 3)
    example.update(steps="4")
    assert (example.pop("mine"), example | {"gamma": 0}) == (2, {"steps": 4, "gamma": 0})
    assert not hasattr(example, "mine")
    with pytest.raises(UsageError, match="steps cannot be removed"):
        del example["steps"]


def test_a_users_own_key_is_read_by_attribute_even_if_pydantic_has_that_name():
    example = Example.parse({"validate": False, "mine": {"a": {"b": 1}}})
    example.schema = {"c": 2}
    example.mine.a.b = 3
    assert (example.validate, example.schema.c, example.model_dump()["mine"]) == (False, 2, {"a": {"b": 3}})


@pytest.mark.parametrize(
    ("name", "value", "message"), [("width", 0, "inner.width is 0, but"), ("low", 2, "inner: low should be below high")]
)
@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_bad_assignment_is_refused_by_its_full_key_and_changes_nothing(name, value, message, copied):
    outer = copied(Outer())
    with pytest.raises(UsageError, match=message):
        setattr(outer.inner, name, value)
    assert outer == Outer()


def test_a_section_belongs_to_one_tree():
    first = Outer()
    second, third = Outer.parse({**first}), Outer()
    third.inner = first.inner
    first.inner.width = 2
    assert (second.inner.width, third.inner.width) == (8, 8)


@pytest.mark.parametrize("schema", [Outer, WiderOuter])
def test_rules_reach_a_sections_keys_and_a_subclass_that_declares_the_field_again(schema):
    assert schema.keys_with(Rule.FIXED) == ["inner.width"]
    assert schema.keys_with(Rule.AT_START) == ["inner.width", "example.steps", "example.gamma"]
    assert schema.keys_with(Rule.LOCAL) == ["inner.depth"]
    assert schema.has_rule("options.size", Rule.TASK)
    assert not schema.has_rule("absent", Rule.TASK)


def test_in_a_run_only_what_can_take_effect_is_assigned():
    outer = Outer()
    with outer.in_run(fixed=["inner.high"]):
        outer.inner.low, outer.inner.learning_rate, outer.inner.width = -1, 0, 8
        for section, name in ((outer.inner, "width"), (outer.inner, "high"), (outer.example, "steps")):
            with pytest.raises(UsageError, match=f"{name} was changed from .* read only at the start"):
                section[name] = 5
        with pytest.raises(UsageError, match="inner cannot be replaced"):
            outer.inner = {"low": -2}
        copy.deepcopy(outer).inner.width = 5
    outer.inner.width = 6
    assert outer.inner == {"width": 6, "depth": None, "learning_rate": 0, "low": -1, "high": 1}
    with pytest.raises(UsageError, match="learning_rate is 0"):
        outer.inner.learning_rate = 0
