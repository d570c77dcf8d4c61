"""Following the Python of a function as it is recorded, so that its guard sees each line just before that runs."""

import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from pydantic import BaseModel

from rlpipe.compute.capture import allowed
from rlpipe.compute.capture.bytecode import Line, lines_of
from rlpipe.compute.capture.guard import Guard
from rlpipe.compute.capture.host import HostSteps
from rlpipe.compute.capture.recording import Recording
from rlpipe.utils.host import recording_host

# Torch runs these once in a process, so they are no part of the function.
_INTERRUPTIONS = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "warnings", "_py_warnings")
_EXTRA_KEYS = vars(BaseModel)["__getattr__"].__code__  # a guard watches what this reads
_HOST_STEPS = HostSteps.run.__code__, recording_host.__code__  # each replay runs these for real


class Abandoned(BaseException):
    """Ends a recording before it does something that could not be undone. No `except Exception` catches it."""


@contextmanager
def on_this_thread_without_gc() -> Iterator[None]:
    """Turn the garbage collector off, and keep backward passes on this thread, which for a GPU they would leave."""
    collects = gc.isenabled()
    gc.disable()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        if collects:
            gc.enable()


class Tracer:
    """Shows a guard every line of Python that runs, other than torch's own."""

    def __init__(self, guard: Guard, recording: Recording) -> None:
        self._guard, self._recording = guard, recording
        self._unseen: dict[tuple[int, int], tuple[CodeType, dict[int | None, Line]]] = {}
        self._recorder: set[int] = set()  # this package's modules, by the `id` of their globals; most calls are theirs
        self._is_paused = self._has_ended = self._is_abandoned = False
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        self._handlers = [getattr(each, "__code__", None) for each in handlers]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the block. An obstacle raises `Abandoned`, unless Python state has changed, so that it must go on."""
        before = sys.gettrace()
        try:
            with on_this_thread_without_gc():  # or finalisers would be taken for part of the function
                sys.settrace(self._on_call)
                try:
                    yield
                finally:
                    sys.settrace(before)
        except Exception:
            if not self._is_abandoned:
                raise
        if self._is_abandoned:  # the function caught it with a bare `except`
            raise Abandoned

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._is_paused or self._has_ended or id(frame.f_globals) in self._recorder:
            return None
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in _INTERRUPTIONS or code in self._handlers or code in _HOST_STEPS:
            self._is_paused = True
            return self._until_return
        if frame.f_globals.get("__package__") == __package__:
            self._recorder.add(id(frame.f_globals))
            return None
        if code is _EXTRA_KEYS:
            return None
        caller = frame.f_back
        if allowed.is_library(module) and not (caller and caller.f_trace == self._on_line):
            return None
        if not allowed.is_torch(module):
            return self._on_line
        if not allowed.is_tensor_code(module, code.co_name):
            self._guard.refuse(f"it calls {module}.{code.co_qualname}")
            self._end(caller or frame)
        return None

    def _until_return(self, frame: FrameType, event: str, argument: object) -> Any:
        self._is_paused = event != "return"
        return self._until_return

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event != "line" or self._has_ended:
            return self._on_line
        code, guard = frame.f_code, self._guard
        try:
            if (key := (id(code), id(frame.f_globals))) not in self._unseen:
                self._unseen[key] = code, lines_of(code)
            for number in (None, frame.f_lineno):  # instructions without a number cause no event
                if line := self._unseen[key][1].pop(number, None):
                    guard.watch_line(line, frame)
        except Exception as error:  # it would otherwise be raised inside the user's function
            guard.refuse(f"its Python state cannot be read: {error!r}")
        if guard.obstacle or guard.hook:
            self._end(frame)
        return self._on_line

    def _end(self, frame: FrameType) -> None:
        self._has_ended = True
        if self._guard.obstacle:
            self._guard.obstacle += f" ({_place(frame)})"
        if not (self._recording.is_final or self._guard.changed()):
            self._is_abandoned = True
            raise Abandoned


def _place(frame: FrameType) -> str:
    """The file and line of a frame, or of the nearest caller outside the libraries."""
    while frame.f_back and allowed.is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
