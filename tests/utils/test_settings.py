import pytest

from rlpipe import UsageError
from rlpipe.utils.settings import Fraction, PositiveCount, Settings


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
