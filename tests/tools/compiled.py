"""Build an exported C file and call it, as a user's program would."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Wdouble-promotion", "-Werror"]


def cc(*words):
    done = subprocess.run(["cc", *STRICT, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:1000]


def flat(value):
    """The arrays of an observation or an action, in order."""
    if isinstance(value, dict | tuple):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in flat(part)]
    return [np.asarray(value)]


class Compiled:
    """A policy's C function. `arrays` has its arguments by name, made from the signature in the file's comment."""

    def __init__(self, policy, level="-O0"):
        self.path = policy.export(Path(tempfile.mkdtemp(dir="."), "policy.c"))
        self.text = self.path.read_text(encoding="ascii")
        library = self.path.with_suffix(".so").resolve()
        cc(level, "-shared", "-fPIC", self.path, "-o", library, "-lm")
        self.function = ctypes.CDLL(str(library)).policy_act
        self.arrays, self.inputs, self.actions = {}, [], []
        for const, kind, name, size in re.findall(r"(const )?(\w+) (\w+)\[(\d+)\]", self.text.partition(";")[0]):
            self.arrays[name] = np.zeros(int(size), {"float": "f4", "double": "f8"}.get(kind, kind.removesuffix("_t")))
            if name != "state":
                (self.inputs if const else self.actions).append(self.arrays[name])

    def __call__(self, *inputs):
        """Return the status."""
        for array, value in zip(self.inputs, inputs, strict=True):
            array[:] = np.ravel(value)
        return self.function(*(ctypes.c_void_p(array.ctypes.data) for array in self.arrays.values()))

    def check(self, inputs, expected):
        assert self(*inputs) == 0
        for found, wanted in zip(self.actions, flat(expected), strict=True):
            assert found.dtype == wanted.dtype or wanted.dtype in (np.float16, bool)
            np.testing.assert_allclose(found, wanted.ravel(), atol=1e-5, rtol=0)
