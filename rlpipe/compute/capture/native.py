"""Turning a tape's calls into native functions."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from rlpipe.compute.capture.compiler import Library
from rlpipe.compute.capture.kernels import Kernel
from rlpipe.compute.capture.loops import C_TYPES, Routine
from rlpipe.compute.capture.lowering import lower
from rlpipe.compute.capture.recording import Call
from rlpipe.utils.errors import RunError

_PRODUCTS = ("mm", "addmm", "addmm_")
_HEADERS = ("prelude.hpp", "product.hpp")


class Build:
    """The native form of `calls`. Unless that is cached, the compiler starts on it at once, in the background."""

    def __init__(self, calls: list[Call]) -> None:
        lowered = [(call, None if call.name in _PRODUCTS and not _sgemm() else lower(call)) for call in calls]
        self._runs = [list(run) for _, run in groupby(lowered, lambda pair: pair[1] is None)]
        self._routines = [[routine for _, each in run for routine in each or ()] for run in self._runs]
        self._library = Library(_source(self._routines))

    def kernels(self, bind: Callable[[Call], list[Kernel]]) -> list[Kernel]:
        """One native function for each run of calls that we can lower, and `bind`'s kernels for the calls between."""
        library = self._library.load()
        ctypes.c_void_p.in_dll(library, "sgemm").value = _sgemm()
        kernels: list[Kernel] = []
        for index, (run, own) in enumerate(zip(self._runs, self._routines, strict=True)):
            if own:
                kernels.append(_Function(library[f"run{index}"], [tensor for each in own for tensor in each.tensors]))
            else:
                kernels += [kernel for call, _ in run for kernel in bind(call)]
        return kernels


class _Function:
    def __init__(self, function: Callable[..., int], tensors: list[Tensor]) -> None:
        self._tensors = tensors  # which must outlive their addresses
        self._run = partial(function, (ctypes.c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors]))

    def __call__(self) -> None:
        if self._run():
            raise RunError("An index, such as an action, is out of range; turn policy.compile off to see where")


def _source(runs: list[list[Routine]]) -> str:
    """Addresses are arguments, so that the text depends only on the operations and the shapes."""
    names: dict[str, str] = {}
    entries = []
    for index, routines in enumerate(runs):
        steps, offset = [], 0
        for routine in routines:
            kinds = [C_TYPES[tensor.dtype] for tensor in routine.tensors]
            pointers = "".join(f"{kind}* t{n} = ({kind}*)p[{n}];\n" for n, kind in enumerate(kinds))
            name = names.setdefault(pointers + routine.body, f"routine{len(names)}")
            steps.append(f"if ({name}(p + {offset})) return 1;\n")
            offset += len(kinds)
        entries.append(f'extern "C" int run{index}(void** p) {{\n{"".join(steps)}return 0;\n}}\n')
    head = "__attribute__((noinline)) static int"
    definitions = [f"{head} {name}(void** p) {{\n{body}\nreturn 0;\n}}\n" for body, name in names.items()]
    headers = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _HEADERS]
    return "\n".join([*headers, *definitions, *entries])


@cache
def _sgemm() -> int | None:
    """The address of the BLAS product in torch's own library, where that exports one."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        if function := getattr(ctypes.CDLL(str(path)), "sgemm_", None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None
