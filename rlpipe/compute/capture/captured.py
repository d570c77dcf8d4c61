"""Running a function from its tapes or CUDA graphs, with a fallback to plain torch."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.allowed import PLAIN
from rlpipe.compute.capture.compiler import NoCompiler, StoppedWaiting
from rlpipe.compute.capture.graph import Graph
from rlpipe.compute.capture.guard import Guard, bound_parts, cell_contents
from rlpipe.compute.capture.host import HostSteps
from rlpipe.compute.capture.kernels import exact_kernels, numpy_kernels
from rlpipe.compute.capture.recording import Recording, Untraceable, is_dense
from rlpipe.compute.capture.tape import Tape
from rlpipe.compute.capture.tracer import Abandoned, Tracer, on_this_thread_without_gc
from rlpipe.compute.settings import Compiles
from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.compute.threads import SecondCore
from rlpipe.data.batch import Batch, leaves
from rlpipe.utils.errors import RunError
from rlpipe.utils.side_thread import wait_for_owner, wait_for_side_threads

log = logging.getLogger(__name__)

_MAX_INPUT = 2**20  # numbers; beyond this, arithmetic takes the time and a tape's intermediates take memory
_PIXEL = 32  # what a pixel counts as, since convolutions use each many times
_MAX_TAPES = 16  # shapes of one function
_FREE_CHANGES, _CALLS_PER_CHANGE = 4, 1000  # recording more often than this costs more than it saves
# With `auto`, the nominal seconds of replays after which a build starts, and after which it is waited for and used.
_BUILD_AFTER, _NATIVE_AFTER = 0.04, 0.4
_STEADY = 8  # calls in a row with one shape
_UNCOMPILED_AT_ONCE = 64  # repetitions, after which a build may be due


@dataclass
class History:
    """What decides whether a function is still taped. Snapshots keep it, so that a resumed run rounds the same."""

    calls: int = 0
    changes: int = 0
    digest: int | None = None
    """A checksum of the Python numbers that the function read when it was last recorded."""
    given_up: str | None = None
    """Why it stays in plain torch."""
    shape: str = ""
    streak: int = 0
    """The calls in a row with that `shape` of batch since the last change, short batches aside."""
    was_compiled: bool = False
    compiled_at: int = 0
    """The number of its first compiled call."""


class Captured:
    """`function(argument, batch)`, with a tape for each shape of batch, or on a GPU a CUDA graph.

    Whatever a tape cannot repeat runs in plain torch, and `report` is told why. Even the first result comes from a
    replay, or a resumed run would round differently.
    """

    def __init__(
        self,
        function: Callable[[Any, Batch], dict[str, Tensor]],
        compiles: Compiles,
        report: Callable[[str], None],
        history: History,
        device: torch.device = CPU,
        second_core: SecondCore | None = None,
    ) -> None:
        self._function, self.compiles, self._report, self.history = function, compiles, report, history
        self._device, self._second_core = device, second_core or SecondCore()
        self.replays = 0
        self.compiled = False
        self.slow_because: str | None = None
        """Why the last call that was not replayed ran in plain torch."""
        self.before_recording: Callable[[], None] = lambda: None
        self.patience = 1.0
        """A factor on how long `auto` waits before it uses compiled code."""
        self.reports_fallback = True
        """Whether `report` is told why it runs in plain torch. It is not if its parts are captured instead."""
        self._argument: Any = None
        self._has_host_steps = False
        self._rng: np.random.Generator | None = None
        self._guard: Guard | None = None
        self._tapes: dict[Hashable, Tape | Graph | None] = {}
        self._last_key: Hashable = None
        self._native_tape: Tape | None = None

    def on_tensors(self, argument: Any, batch: Batch, usual_rows: int = 0, period: object = None) -> dict[str, Tensor]:
        """The function's result bit for bit, or to rounding if it is compiled.

        A batch with fewer than `usual_rows` is not compiled, since a build for each such size would not pay.
        """
        inputs = leaves(batch)
        try:
            key = tuple([(path, each.shape, each.dtype, each.requires_grad) for path, each in inputs])
        except AttributeError:
            self._fall_back("its batch has a field that is not a tensor")
            return self._function(argument, batch)
        is_short = bool(key and key[0][1]) and key[0][1][0] < usual_rows
        is_current = self._is_current(argument, key, period, is_short)
        if not is_current and (result := self._record(argument, batch, key, False, is_short)) is not None:
            return result
        if (tape := self._tapes.get(key)) is None:
            return self._function(argument, batch)
        self.replays += 1
        if self.compiles and not is_short:
            self._choose_kernels(tape)
        return tape.on_tensors(inputs)

    def on_arrays(self, argument: Any, batch: Batch, period: object = None) -> dict[str, Any]:
        """From arrays to arrays, and equal to the function's result to rounding."""
        inputs, result = leaves(batch), None
        key = tuple([(path, each.shape, each.dtype) for path, each in inputs])
        if not self._is_current(argument, key, period, False):
            result = self._record(argument, to_tensors(batch, CPU), key, True, False)
        if isinstance(tape := self._tapes.get(key), Tape):
            self.replays += 1
            if self.compiles:
                self._choose_kernels(tape)
            return tape.on_arrays(inputs)
        if result is None:
            result = self._function(argument, to_tensors(batch, CPU))
        return {name: tensor.numpy(force=True) for name, tensor in result.items()}

    def repeat(
        self,
        argument: Any,
        batches: Batch,
        count: int,
        period: object,
        *,
        acts: bool = False,
        rng: np.random.Generator | None = None,
    ) -> Iterator[dict[Any, Any]]:
        """Call it on each of `count` batches, which are stacked arrays, on a CPU. Its outputs must be contiguous.

        Yield them as stacked arrays, for as many calls at once as can be. How the calls are grouped changes no result.
        Unless it `acts`, it may have host steps, and those may draw from `rng`.
        """
        inputs, done = leaves(batches), 0
        key = tuple([(path, each.shape[1:], each.dtype) for path, each in inputs])
        self._has_host_steps, self._rng = not acts, rng
        while done < count:
            result = None
            if not self._is_current(argument, key, period, False):
                result = self._record(argument, to_tensors(batches[done], CPU), key, acts, False)
            if isinstance(tape := self._tapes.get(key), Tape):
                together = self._calls_together(tape, count - done)
                yield tape.repeat([each[done : done + together] for _, each in inputs], together)
                done += together
                continue
            if result is None:
                result = self._function(argument, to_tensors(batches[done], CPU))
            yield {name: tensor.numpy(force=True)[None] for name, tensor in result.items()}
            done += 1

    @property
    def in_torch(self) -> tuple[str, ...]:
        """The operations that its compiled code leaves to torch."""
        return self._native_tape.build.in_torch if self._native_tape else ()

    def saved_history(self) -> History:
        """The history for a snapshot. A replacement that the next call would find counts on resume too."""
        return replace(self.history, digest=-1) if self._guard and self._guard.has_replacement() else self.history

    def _is_current(self, argument: Any, key: Hashable, period: object, is_short: bool) -> bool:
        """Drop the tapes if they are out of date, and return whether `key` needs no recording."""
        history = self.history
        history.calls += 1
        if self._guard is not None:
            if not (argument == self._argument or _equivalent(argument, self._argument)):
                self._note_change("the function itself, or a value that it encloses,")
            elif changed := self._guard.changed(period):
                self._note_change(changed)
        if history.given_up:
            self._fall_back(history.given_up)
            return True
        if not is_short:
            if key != self._last_key:
                self._last_key, self._native_tape = key, None
                history.shape, history.streak = repr(key), history.streak if repr(key) == history.shape else 0
            history.streak += 1
        return key in self._tapes

    def _calls_together(self, tape: Tape, wanted: int) -> int:
        """Choose the kernels for this call, and count it and as many of the next ones as would get the same."""
        if self.compiles:
            self._choose_kernels(tape)
        if self.compiles and tape is not self._native_tape:
            wanted = min(
                wanted, self._streak_for(self.patience * _NATIVE_AFTER, tape) - self.history.streak, _UNCOMPILED_AT_ONCE
            )
        self.replays += wanted
        self.history.calls += wanted - 1
        self.history.streak += wanted - 1
        return wanted

    def _streak_for(self, seconds: float, tape: Tape) -> int:
        """The calls in a row after which a tape has nominally taken that long. Each change puts that off."""
        return max(_STEADY, math.ceil(seconds * (1 + self.history.changes) / max(tape.nominal_seconds, 1e-12)))

    def _choose_kernels(self, tape: Any) -> None:
        """Switch a tape to compiled code when due. `auto` counts calls, not time, so that runs are reproducible."""
        history = self.history
        if tape is self._native_tape:  # it stays compiled until a change, or a batch of another shape
            return
        native = self.compiles is True or history.streak >= self._streak_for(self.patience * _NATIVE_AFTER, tape)
        try:
            if not native and history.streak >= self._streak_for(_BUILD_AFTER, tape):
                _ = tape.build
            tape.use_native(native)
            if native:
                self.compiled = history.was_compiled = True
                history.compiled_at = history.compiled_at or history.calls
                self._native_tape = tape
        except RunError:
            raise
        except StoppedWaiting:
            self.compiles = False
        except Exception as error:  # no compiler, or a tape with no C++ form: the same in every run on this machine
            if isinstance(error, NoCompiler) and history.was_compiled:
                raise RunError(
                    f"This run used compiled code, but {error}. "
                    "Or set policy.compile to false, to go on with other rounding"
                ) from None
            asked, self.compiles = self.compiles is True, False
            if asked:
                self._report(f"is not compiled, because {error}")
            else:
                _note_no_compiler(str(error))

    def _note_change(self, what: str) -> None:
        self._guard, self._tapes, self.history.digest = None, {}, None
        self._count_change(what)

    def _count_change(self, what: str) -> None:
        history = self.history
        history.changes, history.streak, self._native_tape = history.changes + 1, 0, None
        if history.changes > _FREE_CHANGES + history.calls // _CALLS_PER_CHANGE:
            self._give_up(
                f"{what} keeps changing; pass it in the batch, or keep it in a tensor and change that in place"
            )

    def _give_up(self, reason: str) -> None:
        self._guard, self._tapes, self._native_tape, self.history.given_up = None, {}, None, reason
        self._fall_back(reason)

    def _fall_back(self, reason: str) -> None:
        self.slow_because = reason
        if self.reports_fallback:
            self._report(f"runs in plain torch, because {reason}")

    def _record(
        self, argument: Any, batch: Batch, key: Hashable, acts: bool, is_short: bool
    ) -> dict[str, Tensor] | None:
        """Make a tape for `key`, or note that there is none.

        The function's effects on tensors are undone. If it had effects in Python, which cannot be, this was the real
        call, and its result is returned.
        """
        if len(self._tapes) >= _MAX_TAPES:
            rounds_otherwise = acts or (self.compiles is True and not is_short)
            if not rounds_otherwise and (is_short or self.history.streak < _STEADY):
                return None  # such a tape changes no bit, so doing without it changes nothing
            del self._tapes[next(iter(self._tapes))]
            if rounds_otherwise:
                self._count_change("the shape of its batch")
            if self.history.given_up:
                return None
        self._tapes[key] = None
        tensors = [tensor for _, tensor in leaves(batch)]
        size = sum(each.numel() * (_PIXEL if each.ndim >= 4 else 1) for each in tensors)
        if size > _MAX_INPUT and self._device == CPU:
            self.slow_because = "the batch is so large that arithmetic takes the time"
            return None

        wait_for_side_threads()  # what an env changes there would be taken for the function's doing
        if self._device != CPU:
            wait_for_owner()  # a capture changes the process's generators, cuBLAS workspaces and allocator
        if self._guard is None:
            self.before_recording()
        first = Recording(self._new_host())
        try:
            if any(each.requires_grad for each in tensors):
                raise Untraceable("a field of its batch was computed outside it, with gradients")
            if not all(map(is_dense, tensors)):
                raise Untraceable("a field of its batch is not a plain, dense tensor")
            inputs = batch.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
            fields = leaves(inputs)
            outputs, stands = self._first_call(first, argument, inputs)
            if stands:
                _pass_on_changes(first, dict(fields), inputs, batch)
                return outputs
            is_intact = [id(each) for _, each in fields] == [id(each) for _, each in leaves(inputs)]
            if not is_intact or first.writes_to([each for _, each in fields]):
                raise Untraceable("it changes its batch")
            self._check(first, inputs, is_short)
            if not self.history.given_up:
                self._tapes[key] = self._capture(first, inputs, outputs, acts)
        except Abandoned:
            first.undo()
            self._give_way()
        except Exception as error:  # if the fault is the function's own, it is raised again in plain torch
            first.undo()
            self._fall_back(str(error) if isinstance(error, Untraceable) else f"recording it raised {error!r}")
        return None

    def _first_call(self, recording: Recording, argument: Any, batch: Batch) -> tuple[dict[str, Tensor], bool]:
        """The function's outputs, and whether the call must stand because it may have had effects in Python."""
        if self._guard is None:
            self._guard = Guard(self._rng, argument=argument, function=self._function, batch=Batch)
            self._argument = argument
        guard = self._guard
        if guard.obstacle or guard.hook:
            raise Abandoned
        with Tracer(guard, recording).following():
            outputs = recording.run(partial(self._function, argument), batch)
        if guard.obstacle or guard.hook:
            self._give_way()
        elif recording.is_final:
            self._give_up(str(recording.obstacle))
        elif effect := guard.changed():
            self._note_change(effect)
        else:
            return outputs, False
        return outputs, True

    def _give_way(self) -> None:
        """Run in plain torch: for good after an obstacle, and otherwise for as long as a hook is there."""
        assert self._guard is not None
        if self._guard.obstacle:
            self._give_up(self._guard.obstacle)
        else:
            self._fall_back(f"{self._guard.hook} has a hook")

    def _check(self, first: Recording, batch: Batch, is_short: bool) -> None:
        assert self._guard is not None
        if first.obstacle:
            raise Untraceable(first.obstacle)
        first.undo_tensors()
        second = self._rehearse(batch)
        first.undo()
        if first.host and (changed := self._guard.changed()):  # a host step changed it, before it was first read
            self._give_up(f"it reads {changed}, which changes with each call")
            return
        if len({*first.draws, *second.draws}) < len(first.draws) + len(second.draws):
            raise Untraceable("it seeds a generator or restores its state, as torch.utils.checkpoint does")
        if second.outline != first.outline:
            raise Untraceable("it differs from one call to the next; keep state in tensors, and change those in place")
        if len(self._tapes) == 1:
            before, self.history.digest = self.history.digest, self._guard.digest()
            if before not in (None, self.history.digest):  # while the run was stopped, so no guard has counted it
                self._count_change("a number that it reads")
                self.history.streak += not is_short  # this call, as after a change that a guard finds

    def _rehearse(self, batch: Batch) -> Recording:
        with on_this_thread_without_gc():  # as the first call was
            return Recording.rehearsal(partial(self._function, self._argument), batch, self._new_host())

    def _new_host(self) -> HostSteps | None:
        return HostSteps(self._rng) if self._has_host_steps else None

    def _capture(self, recording: Recording, batch: Batch, outputs: dict[str, Tensor], acts: bool) -> Tape | Graph:
        if self._device != CPU:
            return Graph(partial(self._function, self._argument), recording, batch, self._device)
        return Tape(recording, batch, outputs, numpy_kernels if acts else exact_kernels, self._second_core)


@cache
def _note_no_compiler(reason: str) -> None:
    log.info("Tapes stay uncompiled, because %s", reason)


def _pass_on_changes(recording: Recording, before: dict[str, Tensor], copy: Batch, batch: Batch) -> None:
    """Do to `batch` what a recorded call did to its `copy`, whose leaves were `before`."""
    for path, tensor in leaves(batch):
        if recording.writes_to([before[path]]):
            tensor.copy_(before[path])
    for name, value in copy.items():
        if any(before.get(path) is not tensor for path, tensor in leaves(value, name)):
            batch[name] = value


def _equivalent(a: Any, b: Any) -> bool:
    """Whether two callables do the same, as do lambdas that one line makes around the same values."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, PLAIN):
        return bool(a == b)
    ours, theirs = bound_parts(a), bound_parts(b)
    if isinstance(a, FunctionType):
        ours += [a.__code__, *map(cell_contents, a.__closure__ or ())]
        theirs += [b.__code__, *map(cell_contents, b.__closure__ or ())]
    same_keywords = not isinstance(a, partial) or list(a.keywords) == list(b.keywords)
    return bool(ours) and len(ours) == len(theirs) and same_keywords and all(map(_equivalent, ours, theirs))
