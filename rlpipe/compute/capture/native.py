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
from rlpipe.compute.capture.recording import Call, place_of
from rlpipe.compute.capture.reuse import reuse_memory
from rlpipe.compute.threads import SecondCore
from rlpipe.utils.errors import RunError

_PRODUCTS = ("mm", "addmm", "addmm_")
_HEADERS = ("prelude.hpp", "product.hpp")


class Build:
    """The native form of `calls`. Unless that is cached, the compiler starts on it at once, in the background."""

    def __init__(self, calls: list[Call], outputs: list[Tensor]) -> None:
        has_blas = _from_torch("sgemm_")
        lowered = [(call, lower(call) if has_blas or call.name not in _PRODUCTS else None) for call in calls]
        self._runs = [list(run) for _, run in groupby(lowered, lambda pair: pair[1] is None)]
        self._routines = [[routine for _, each in run for routine in each or ()] for run in self._runs]
        self._library = Library(_source(self._routines))
        self._blocks = reuse_memory(calls, [routines is not None for _, routines in lowered], outputs)

    def kernels(self, bind: Callable[[Call], list[Kernel]], second_core: SecondCore) -> list[Kernel]:
        """One native function for each run of calls that we can lower, and `bind`'s kernels for the calls between."""
        library = self._library.load()
        ctypes.c_void_p.in_dll(library, "sgemm").value = _from_torch("sgemm_")
        ctypes.c_void_p.in_dll(library, "omp_parallel").value = _from_torch("GOMP_parallel")
        kernels: list[Kernel] = []
        for index, (run, own) in enumerate(zip(self._runs, self._routines, strict=True)):
            if own:
                function = _Function(library[f"run{index}"], [x for each in own for x in each.tensors], self._blocks)
                can_share = any(each.in_halves for each in own) and _from_torch("GOMP_parallel")
                kernels.append(second_core.sharing(function) if can_share else function)
            else:
                kernels += [kernel for call, _ in run for kernel in bind(call)]
        return kernels


class _Function:
    def __init__(self, function: Callable[..., int], tensors: list[Tensor], blocks: dict[int, Tensor]) -> None:
        self._memory = tensors, blocks  # which must outlive their addresses
        addresses = [x.data_ptr() - place_of(x) + place_of(blocks.get(place_of(x), x)) for x in tensors]
        self._run = partial(function, (ctypes.c_void_p * len(addresses))(*addresses))

    def __call__(self, shares: bool = False) -> None:
        if self._run(shares):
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
            whole, halved = f"if ({name}(p + {offset}, 0)) return 1;\n", f"in_halves({name}, p + {offset}, shares);\n"
            steps.append(halved if routine.in_halves else whole)
            offset += len(kinds)
        body = "".join(["NoSubnormals scope;\n", *steps, "return 0;\n"])
        entries.append(f'extern "C" int run{index}(void** p, int shares) {{\n{body}}}\n')
    head = "__attribute__((noinline)) static int"
    definitions = [f"{head} {name}(void** p, long half) {{\n{body}\nreturn 0;\n}}\n" for body, name in names.items()]
    headers = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _HEADERS]
    return "\n".join([*headers, *definitions, *entries])


@cache
def _from_torch(name: str) -> int | None:
    """The address of a function of the BLAS or the OpenMP that torch has loaded, where there is one."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        if function := getattr(ctypes.CDLL(str(path)), name, None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None
