"""Building a tape into a shared library, which is cached on disk."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from rlpipe.compute.capture.kernels import Kernel
from rlpipe.compute.capture.loops import C_TYPES, Routine
from rlpipe.compute.capture.lowering import lower
from rlpipe.compute.capture.recording import Call, Untraceable
from rlpipe.utils.errors import RunError

log = logging.getLogger(__name__)

# No -ffast-math: it would lose the NaN that tells of a broken run.
_FLAGS = "-x c++ -std=c++17 -O2 -march=native -fopenmp-simd -fno-math-errno -fno-trapping-math -fPIC -w".split()  # noqa: SIM905
_BUILD_SECONDS = 300


def native_kernels(calls: list[Call], bind: Callable[[Call], list[Kernel]]) -> list[Kernel]:
    """One native function for each run of calls that we can lower, and `bind`'s kernels for the calls between."""
    lowered = [
        (call, None if call.name in ("mm", "addmm", "addmm_") and not _sgemm() else lower(call)) for call in calls
    ]
    runs = [list(run) for _, run in groupby(lowered, lambda pair: pair[1] is None)]
    routines = [[routine for _, each in run for routine in each or ()] for run in runs]
    library = _load(_source(routines))
    kernels: list[Kernel] = []
    for index, (run, own) in enumerate(zip(runs, routines, strict=True)):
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
    return "\n".join([Path(__file__).with_name("prelude.hpp").read_text(encoding="utf-8"), *definitions, *entries])


def _load(source: str) -> ctypes.CDLL:
    compiler = tuple(shlex.split(os.environ.get("CXX", ""))) or (shutil.which("c++") or "c++",)
    key = hashlib.sha256(f"{_target(compiler)}{_FLAGS}{source}".encode()).hexdigest()[:32]
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlpipe"
        path = folder / f"{key}.so"
        if not _is_whole(path):
            log.info("Compiling; the build is kept in %s for later runs", folder)
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other ranks may be building it too
                built = Path(scratch, path.name)
                _run([*compiler, *_FLAGS, "-shared", "-", "-o", str(built), "-lm"], source)
                built.write_bytes((code := built.read_bytes()) + hashlib.sha256(code).digest())
                built.replace(path)
        library = ctypes.CDLL(str(path))
    except (OSError, RuntimeError) as error:
        raise Untraceable(f"the build cannot be cached or loaded ({error}); set XDG_CACHE_HOME elsewhere") from None
    ctypes.c_void_p.in_dll(library, "sgemm").value = _sgemm()
    return library


def _is_whole(path: Path) -> bool:
    """Loading a damaged library would crash the process, so each ends in its checksum."""
    data = path.read_bytes() if path.is_file() else b""
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


@cache
def _target(compiler: tuple[str, ...]) -> str:
    """The compiler's version and this CPU's features: a home folder may be shared by unlike machines."""
    return _run([*compiler, *_FLAGS, "-dM", "-E", "-"], "")


def _run(command: list[str], source: str) -> str:
    try:
        # In a session of its own, since Ctrl-C should stop the run after this iteration and not spoil the build.
        done = subprocess.run(
            command, input=source, capture_output=True, text=True, timeout=_BUILD_SECONDS, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Untraceable(f"there is no working C++ compiler ({error}); install g++, or name one in CXX") from None
    if done.returncode:
        raise Untraceable(f"the C++ compiler {command[0]} failed; name another in CXX. {done.stderr[-500:]}")
    return done.stdout


@cache
def _sgemm() -> int | None:
    """The address of the BLAS product in torch's own library, where that exports one."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        if function := getattr(ctypes.CDLL(str(path)), "sgemm_", None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None
