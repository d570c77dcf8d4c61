import pytest

from rlpipe.utils.pacing import Every


@pytest.mark.parametrize(
    ("period", "last", "expected"), [(10, 0, [12, 20, 55]), (10, -1, [0, 12, 20, 55]), (0, -1, []), (None, 0, [])]
)
def test_a_frequency_fires_once_on_crossing_each_multiple(period, last, expected):
    assert list(filter(Every(period, last), [0, 0, 9, 12, 19, 20, 20, 55, 59])) == expected
