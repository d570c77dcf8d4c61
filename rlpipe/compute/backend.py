"""The compute backend of a policy: device, precision, threads and capture."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.compute.capture import internals
from rlpipe.compute.capture.captured import Captured
from rlpipe.compute.capture.guard import Guard
from rlpipe.compute.captures import Captures, code_of, name_of
from rlpipe.compute.devices import choose_device, has_bf16, stream_for
from rlpipe.compute.precision import cast_hidden_layers, cudnn_tf32, matmul_tf32
from rlpipe.compute.repeats import Updates, each_update, in_chunks, numbered_metrics, stacked_outputs
from rlpipe.compute.schedule import Schedule
from rlpipe.compute.settings import ComputeOptions
from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.compute.threads import SecondCore, SpinControl
from rlpipe.data.batch import Batch, as_rows, holds_tensors, to_arrays
from rlpipe.utils.distributed import get_world_size
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

T = TypeVar("T")
Function = Callable[[Any, Batch], dict[str, Tensor]]

_SMALL_MODEL = 500_000  # parameters; in a larger model, arithmetic outweighs the Python around it
_ROLLOUT_PATIENCE = 3  # its kernels are cheaper than most, and its build takes longer
_BUSY_UPDATE = 2**25  # parameters times rows, from which a second thread of BLAS pays for waking it
_HEAVY_UPDATE = 2**29  # and from which more threads beat one with compiled code


class Step(Protocol):
    """What a `Compute` knows of an update step."""

    module: nn.Module
    groups_used: set[int]

    @property
    def steps(self) -> int: ...

    def is_finite(self) -> bool: ...

    def follow_module(self) -> None: ...


class Target(Protocol):
    """What a `Compute` needs of a target network."""

    def copy_source(self) -> None: ...

    def copy_buffers(self) -> None: ...

    def follow_module(self) -> None: ...


class Compute:
    """Owns a policy's device, precision, threads, learning-rate schedule, update steps and capture.

    Plain torch is the reference. Acting and updating are replayed from tapes, compiled code or CUDA graphs wherever
    that is faster and gives the same results.
    """

    def __init__(
        self, model: nn.Module | None = None, settings: ComputeOptions | None = None, batch_size: int = 0
    ) -> None:
        settings = settings or ComputeOptions()
        self.device = choose_device(settings.device, settings.cuda)
        if model is not None:
            refuse_lazy_layers(model)
        self.model = None if model is None else model.to(self.device)
        self.schedule = Schedule()
        self.steps: list[Step] = []
        self.targets: list[Target] = []
        self.period: object = None
        """A token for a `frozen` block. While it is unchanged no user code runs, so each guard checks once."""

        self.layers = [] if model is None else list(model.modules())
        self._layers_guard = Guard() if model is None else Guard.on_layers(model)
        size = 0 if model is None else sum(parameter.numel() for parameter in model.parameters())
        is_small = size < _SMALL_MODEL and not any(isinstance(layer, nn.Conv2d) for layer in self.layers)
        is_heavy = not is_small or size * batch_size > _HEAVY_UPDATE
        self._compiles = settings.compile if self.device == CPU else False
        self._threads = settings.num_threads
        self._second_core = SecondCore()
        self._spin_control = SpinControl()
        self._useful_threads = None if is_heavy else 1
        if is_small and settings.compile is False:  # BLAS does the arithmetic, and two threads serve it best
            self._useful_threads = 2 if size * batch_size > _BUSY_UPDATE else 1

        self.precision = settings.precision
        if self.precision == "auto":
            self.precision = "bf16" if is_heavy and has_bf16(self.device) else "fp32"
        self._cast_layers = [] if model is None else cast_hidden_layers(model, self.precision == "bf16")

        self._plain_because: str | None = None
        if not settings.tape and self._compiles is not True:
            self._plain_because = "policy.tape is false"
        elif self.device.type == "meta":
            self._plain_because = "there is nothing to replay on that device"
        elif self.device == CPU and not is_small and self._compiles is not True:
            self._plain_because = "in a large or convolutional model, arithmetic takes the time"
        self.captures = Captures(self.device, self._second_core)
        self._acting_stream: torch.cuda.Stream | None = None
        self._announced = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_acting_stream": None}

    @staticmethod
    def active() -> "Compute":
        """The backend of the policy whose `build` or `learn` is running, or else one that runs plain torch."""
        return _active.get(None) or Compute()

    def activating(self, function: Callable[[], T]) -> T:
        """Call `function`. The update steps and target networks that it makes belong to this object."""
        token = _active.set(self)
        try:
            return function()
        finally:
            _active.reset(token)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Declare that in this block, no code changes the policy's settings, numbers or layers."""
        self.period = object()
        try:
            yield
        finally:
            self.period = None

    def place(self, module: nn.Module) -> nn.Module:
        """Move a module to the policy's device."""
        return module if self.model is None else module.to(self.device)

    def check_groups(self, patterns: list[str]) -> None:
        """Refuse an entry of `param_groups` that no update step uses."""
        for index, pattern in enumerate(patterns):
            if self.model is not None and not any(index in step.groups_used for step in self.steps):
                raise UsageError(
                    f"policy.learn.param_groups names {pattern!r}, but no parameter matches that and no earlier "
                    f"entry; the model has {', '.join(name for name, _ in self.model.named_parameters()):.600}"
                )

    def check_model(self, model: nn.Module) -> None:
        """Follow layers that were replaced, or refuse one whose update step would go on training the old layer."""
        if model is not self.model:
            raise UsageError("policy.model was replaced; load new weights with policy.model.load_state_dict instead")
        if self._layers_guard.changed(self.period):
            gone, self.layers = set(self.layers) - set(model.modules()), list(model.modules())
            self._layers_guard = Guard.on_layers(model)
            cast_hidden_layers(model, self.precision == "bf16")
            if step := next((step for step in self.steps if step.module in gone), None):
                raise UsageError(
                    f"The model's {type(step.module).__name__} was replaced, but it has an update step of its own; "
                    "replace the layers inside it, or load new weights with its load_state_dict"
                )

    def parameter_names(self) -> dict[int, str]:
        """The name of each of the model's parameters, by its `id`."""
        return {} if self.model is None else {id(each): name for name, each in self.model.named_parameters()}

    def threads(self, available: int, learns: bool) -> int:
        """How many of torch's threads to use. A node that only acts takes one, since several share the cores.

        Compiled code may borrow a second core beside these.
        """
        self._second_core.is_allowed = learns and (self._threads or available) > 1
        return self._threads or (min(available, self._useful_threads or available) if learns else 1)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this policy's GPU the current one, with its precision, and afterwards put torch's settings back."""
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(cudnn_tf32(self.precision == "tf32"))
                if self.precision == "tf32":
                    stack.enter_context(matmul_tf32())
            yield

    def act_beside_the_learner(self) -> None:
        """Act on arrays on a CUDA stream of its own, after all work that is queued now, such as loading weights.

        Otherwise each action would wait for every update that the learner has queued.
        """
        if self.device != CPU:
            self._acting_stream = stream_for("acting", self.device)
            self._acting_stream.wait_stream(torch.cuda.current_stream(self.device))

    def never_compile(self) -> None:
        """Keep to tapes for all that is captured from now on."""
        self._compiles = False

    def is_finite(self) -> bool:
        return all(step.is_finite() for step in self.steps)

    def set_training(self, training: bool) -> None:
        if self.model is not None and self.model.training != training:
            internals.set_training(self.model, training)
            self.period = self.period and object()  # a user's `train` method may have run

    def act(self, function: Function, generator: torch.Generator, inputs: Batch, explores: bool) -> dict[str, Any]:
        """`function(generator, inputs)` in eval mode: from arrays to arrays, or from tensors to tensors."""
        self.set_training(False)
        wants_tensors, captured = holds_tensors(inputs), self._actor(function, generator, explores, "Acting")
        if captured and self.device == CPU:
            if not wants_tensors:
                return captured.on_arrays(generator, inputs, self.period)
            arrays = captured.on_arrays(generator, to_arrays(inputs), self.period)
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
        if wants_tensors:  # they belong to the caller's stream, and one graph must not run on two streams at once
            self._acting_stream = None
        with nullcontext() if self._acting_stream is None else torch.cuda.stream(self._acting_stream):
            batch = to_tensors(inputs, self.device)
            outputs = captured.on_tensors(generator, batch, 0, self.period) if captured else function(generator, batch)
            return outputs if wants_tensors else {name: tensor.numpy(force=True) for name, tensor in outputs.items()}

    def update(self, function: Function, loss: object, batch: Batch, usual_rows: int) -> dict[str, Tensor]:
        """`function(loss, batch)`, which is all or part of an update step."""
        if self._plain_because:
            with self._spin_control.watching():
                return function(loss, batch)
        if (captured := self.captures.tables["updating"].get(key := (function, code_of(loss)))) is None:
            index = self.steps.index(function.__self__)  # type: ignore[attr-defined]
            what, name = f"The update on {name_of(loss)}", f"{name_of(function)} of step {index} on {name_of(loss)}"
            captured = self.captures.add("updating", key, function, what, name, self._compiles)
        return captured.on_tensors(loss, batch, usual_rows, self.period)

    @property
    def repeats_updates(self) -> bool:
        """Whether `update_on_each` may be called now: on a CPU, with one rank, and in a `frozen` block."""
        return self.period is not None and not self._plain_because and self.device == CPU and get_world_size() == 1

    def update_on_each(
        self,
        updates: Updates,
        batches: Batch,
        count: int,
        rng: np.random.Generator | None = None,
        as_tensors: bool = True,
    ) -> Iterator[dict[str, Any]]:
        """Run `updates(batch)` on each of `count` stacked batches of arrays, in one native call if that can be.

        It may call update steps and target networks, and get noise from `rng` by `normal_like` and `uniform_like`.
        If it does more than a tape can repeat, its update steps are still replayed one by one.
        Without `as_tensors`, the metrics may be NumPy's, which is faster.
        """
        if (captured := self.captures.tables["repeating"].get(name := self._describe(updates))) is None:
            captured = self.captures.add("repeating", name, numbered_metrics, "The update", name, self._compiles)
            captured.before_recording = self._settle_updates
        if captured.history.given_up:
            for turn in range(count):
                yield from updates(to_tensors(batches[turn], CPU))
            return
        for outputs in captured.repeat(updates, batches, count, self.period, rng=rng):
            yield from each_update(outputs, as_tensors)

    def roll_out(self, step: Function, parts: Hashable, inputs: Batch, count: int, explores: bool) -> dict[Any, Any]:
        """Call `step(parts, inputs)` `count` times in eval mode. It keeps its state in tensors that it changes.

        Return its stacked outputs: arrays on a CPU, and otherwise tensors.
        """
        self.set_training(False)
        captured = self._actor(step, parts, explores, "The rollout", "rollout" if explores else "evaluation")
        if self.device != CPU:
            batch = to_tensors(inputs, self.device)
            call = partial(captured.on_tensors, period=self.period) if captured else step
            steps = [call(parts, batch) for _ in range(count)]
            return {name: torch.stack([each[name] for each in steps]) for name in steps[0]}
        if captured and self._compiles == "auto":
            captured.patience = _ROLLOUT_PATIENCE
            if not explores:  # its own count would include a stopped run's closing evaluation, and so change a resume
                captured.compiles = self.captures.is_long_compiled
        series = inputs.map(lambda each: each[None].repeat(count, 0))
        outputs = stacked_outputs(step, captured, parts, series, count, self.period, acts=True)
        if captured:
            self.captures.note_calls_to_torch(captured)
        return outputs

    def on_rows(self, function: Function, argument: Hashable, rows: Batch) -> dict[str, Any]:
        """`function(argument, rows)` as arrays, on a CPU, where each row's outputs depend on that row alone."""
        captured = self.captures.tables["estimating"].get(function)
        if captured is None and not self._plain_because:
            captured = self.captures.add("estimating", function, function, "Valuing", name_of(function), self._compiles)
            captured.before_recording = self._settle_parameters
        outputs = stacked_outputs(function, captured, argument, *in_chunks(rows), self.period, acts=False)
        return {name: as_rows(each)[: len(rows)] for name, each in outputs.items()}

    @property
    def replays(self) -> dict[str, int]:
        """How often acting and updating have been replayed."""
        return {"acting": self.captures.replays("acting"), "updating": self.captures.replays("updating", "repeating")}

    def announce(self) -> None:
        """After the first update, log which path the updates take, unless a warning has said so."""
        if self._announced or self.captures.has_warned_of_updates:
            return
        reason = self._plain_because
        path = f"run in plain torch, because {reason}" if reason else self.captures.path_of_updates(self._compiles)
        if path is None:
            return
        self._announced = True
        threads = torch.get_num_threads()
        cast = f", {' '.join(self._cast_layers) or 'no layer':.300} in bf16" if self.precision == "bf16" else ""
        log.info("Updates on %s, with %d thread%s%s, %s", self.device, threads, "s" * (threads > 1), cast, path)
        if self.precision == "tf32" and self.device == CPU:
            log.info("policy.precision is tf32, which a CPU lacks: computing in fp32")
        if self.precision == "bf16" and not has_bf16(self.device):
            log.warning("This hardware emulates bf16, which is slower than fp32; set policy.precision to auto")

    def state_dict(self) -> dict[str, Any]:
        return {"kl_factor": self.schedule.kl_factor, "captures": self.captures.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.schedule.kl_factor = state["kl_factor"]
        self.captures.load_state_dict(state["captures"])

    def _actor(
        self, function: Function, argument: Hashable, explores: bool, what: str, name: str = ""
    ) -> Captured | None:
        """The capture of a function that acts, unless it is to run in plain torch."""
        captured = self.captures.tables["acting"].get(key := (function, argument))
        if captured is None and not self._plain_because:
            compiles = self._compiles if explores else self._compiles is True  # evaluating starts no compiler
            captured = self.captures.add("acting", key, function, what, name or name_of(function), compiles)
            captured.before_recording = self._settle_parameters
        return captured

    def _describe(self, function: Any) -> str:
        """Name the functions and the update steps that a partial is made of, in the same way in every process."""
        if isinstance(function, partial):
            return " ".join(self._describe(each) for each in (function.func, *function.args) if callable(each))
        return f"step {self.steps.index(function)}" if function in self.steps else name_of(function)

    def _settle_parameters(self) -> None:
        """Let the update steps move parameters now. If a snapshot did so later, acting would count that as a change."""
        for step in self.steps:
            with suppress(UsageError):  # a model that cannot be trained may still act
                step.follow_module()

    def _settle_updates(self) -> None:
        for step in self.steps:
            step.follow_module()
        for target in self.targets:
            target.follow_module()


_active: ContextVar[Compute] = ContextVar("compute")


def refuse_lazy_layers(module: nn.Module) -> None:
    """Refuse a module with a parameter that has no shape yet."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{type(module).__name__}.{name} belongs to a lazy layer and has no shape yet; "
                "call the module once on an example input first, or give the layer its input size"
            )
