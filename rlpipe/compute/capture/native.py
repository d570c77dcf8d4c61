"""Turning a tape's calls into native functions."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.capture.compiler import Library
from rlpipe.compute.capture.kernels import Kernel
from rlpipe.compute.capture.lowering import lower
from rlpipe.compute.capture.lowering.fusion import fuse
from rlpipe.compute.capture.lowering.loops import C_TYPES, Routine
from rlpipe.compute.capture.lowering.products import PRODUCTS, Known, known_of
from rlpipe.compute.capture.recording import Call, place_of
from rlpipe.compute.capture.reuse import reuse_memory, temporaries
from rlpipe.compute.threads import SecondCore
from rlpipe.utils.errors import RunError

_HEADERS = ("prelude.hpp", "product.hpp", "sparse_product.hpp", "thin_product.hpp")
_Bytes = ctypes.c_char * 0  # through which an address is found several times as fast as through `array.ctypes`


class Build:
    """The native form of `calls`. Unless that is cached, the compiler starts on it at once, in the background."""

    def __init__(self, calls: list[Call], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        known = known_of(calls, inputs)
        lowered = [(call, _lower(call, known)) for call in calls]
        left = [call for call, routines in lowered if routines is None]
        self.in_torch = tuple(sorted({call.name for call in left}))
        """The names of the operations that have no C++ form."""
        fixed = {place_of(x) for call in left for x in (*call.tensors, *call.results)}
        movable = temporaries(calls, outputs) - fixed

        self._runs = [list(run) for _, run in groupby(lowered, lambda pair: pair[1] is None)]
        routines = [[routine for _, each in run for routine in each or ()] for run in self._runs]
        self._routines = fuse(routines, movable)
        self._ends = inputs, outputs
        self._library = Library(_source(self._routines))
        self._blocks = reuse_memory([routine.tensors for run in self._routines for routine in run], movable)

    def kernels(self, bind: Callable[[Call], list[Kernel]], second_core: SecondCore) -> list[Kernel]:
        """One `Function` for each run of calls that we can lower, and `bind`'s kernels for the calls between.

        They work on memory that this object keeps.
        """
        library = self._library.load()
        ctypes.c_void_p.in_dll(library, "sgemm").value = _from_torch("sgemm_")
        ctypes.c_void_p.in_dll(library, "omp_parallel").value = _from_torch("GOMP_parallel")
        kernels: list[Kernel] = []
        for index, (run, own) in enumerate(zip(self._runs, self._routines, strict=True)):
            if own:
                can_share = any(each.in_halves for each in own) and _from_torch("GOMP_parallel")
                tensors = [tensor for each in own for tensor in each.tensors]
                addresses = [x.data_ptr() - place_of(x) + place_of(self._blocks.get(place_of(x), x)) for x in tensors]
                entry = partial(library[f"run{index}"], (ctypes.c_void_p * len(addresses))(*addresses))
                kernels.append(Function(entry, *self._ends, second_core if can_share else None))
            else:
                kernels += [kernel for call, _ in run for kernel in bind(call)]
        return kernels


class Function:
    """A run of compiled calls, in a tape that has those `inputs` and `outputs`."""

    def __init__(
        self, entry: Callable[..., int], inputs: list[Tensor], outputs: list[Tensor], core: SecondCore | None
    ) -> None:
        self._entry, self._counts = entry, (len(inputs), len(outputs))
        numbers = [number for each in (*inputs, *outputs) for number in (each.data_ptr(), 0, each.nbytes)]
        self._series = (ctypes.c_size_t * len(numbers))(*numbers)  # as in prelude.hpp
        self._arguments: tuple[object, ...] = ()
        self._run = core.sharing(self._enter) if core else self._enter

    def __call__(self) -> None:
        self._arguments = 1, None, 0, 0
        self._run()

    def repeat(self, count: int, series: list[Any]) -> None:
        """Run it `count` times. `series` has a writable, contiguous array of those rows for each input and output."""
        self._series[1::3] = [ctypes.addressof(_Bytes.from_buffer(each)) for each in series]
        self._arguments = count, self._series, *self._counts
        self._run()

    def _enter(self, shares: bool = False) -> None:
        if self._entry(shares, *self._arguments):
            raise RunError(
                "An index, such as an action, is out of range, or a whole number is divided by 0; "
                "set policy.tape and policy.compile to false to see where"
            )


def _lower(call: Call, known: Known) -> list[Routine] | None:
    lacks_blas = call.name.removesuffix("_") in PRODUCTS and not _from_torch("sgemm_")
    return None if lacks_blas else lower(call, known)


def _source(runs: list[list[Routine]]) -> str:
    """Addresses are arguments, so that the text depends only on the operations and the shapes."""
    names: dict[str, str] = {}
    entries = []
    for index, routines in enumerate(runs):
        before, steps, offset = list[str](), list[str](), 0
        for routine in routines:
            kinds = [C_TYPES[tensor.dtype] for tensor in routine.tensors]
            pointers = "".join(f"{kind}* t{n} = ({kind}*)p[{n}];\n" for n, kind in enumerate(kinds))
            name = names.setdefault(pointers + routine.body, f"routine{len(names)}")
            whole, halved = f"if ({name}(p + {offset}, 0)) return 1;\n", f"in_halves({name}, p + {offset}, shares);\n"
            (before if routine.is_invariant else steps).append(halved if routine.in_halves else whole)
            offset += len(kinds)
        entries.append(
            f'extern "C" int run{index}(void** p, int shares, int count, Series* series, int inputs, int outputs) {{\n'
            f"NoSubnormals scope;\n{''.join(before)}"
            "for (int turn = 0; turn < count; turn++) {\n"
            f"read(series, inputs, turn);\n{''.join(steps)}write(series + inputs, outputs, turn);\n"
            "}\nreturn 0;\n}\n"
        )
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
