"""Random values of the kinds that the array codec takes."""

from collections import deque
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

_dtypes = st.sampled_from(["?", "u1", "i2", ">i4", "i8", "u8", "f2", "f4", ">f8", "c8"]).map(np.dtype)
_arrays = hnp.arrays(_dtypes, hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
_strided = _arrays.filter(np.ndim).map(lambda array: array.T[::-2])
_keys = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.sampled_from(["array", "dict"])
_leaves = st.one_of(_keys, st.floats(), st.binary(max_size=20), _arrays, _strided, _dtypes.flatmap(hnp.from_dtype))
values = st.recursive(
    _leaves | st.sets(_keys, max_size=3) | st.just(Path("a/b")),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(_keys | st.tuples(_keys), inner, max_size=3),
        st.lists(inner, max_size=3).map(lambda items: deque(items, 5)),
    ),
    max_leaves=8,
)


def same(a, b):
    """Equal in type and bit for bit."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b)) and getattr(a, "maxlen", 0) == getattr(b, "maxlen", 0)
    return repr(a) == repr(b) if isinstance(a, float) else a == b
