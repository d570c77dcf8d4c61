"""The keys under `policy` that say where tensors are computed, and under `policy.learn` how an update is made."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from rlpipe.utils.imports import as_name
from rlpipe.utils.settings import NonNegative, Positive, PositiveCount, Rule, Settings, folded

GradClipType = Literal["clip_norm", "clip_value"] | None

LrSchedule = Literal["constant", "linear", "cosine", "kl"]
"""The values of `learn.lr_schedule`."""

OPTIMIZERS = ("adam", "adamw", "rmsprop", "sgd")


def _optimizer_name(value: Any) -> Any:
    name = as_name(value)
    if isinstance(name, str) and ":" in name:
        return name
    if not isinstance(name, str) or folded(name) not in OPTIMIZERS:
        raise ValueError(f"Input should be one of {', '.join(OPTIMIZERS)}, or a class such as torch.optim:RAdam")
    return folded(name)


def _device_name(value: Any) -> Any:
    if value is not None and not re.fullmatch(r"auto|cpu|meta|cuda(:(0|[1-9][0-9]?))?", str(value)):
        raise ValueError("Input should be auto, cpu, cuda, or a GPU by its index such as cuda:1")
    return None if value is None else str(value)


def _compile_mode(value: Any) -> Any:
    try:
        return value if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("Input should be auto, true or false") from None


Device = Annotated[str | None, BeforeValidator(_device_name)]
Precision = Literal["fp32", "tf32", "bf16", "auto"]
Compiles = Annotated[bool | Literal["auto"], BeforeValidator(_compile_mode)]


class ComputeOptions(NamedTuple):
    """The keys of the same names under `policy`. The defaults here are plain torch on the CPU."""

    cuda: bool = False
    device: Device = None
    precision: Precision = "fp32"
    num_threads: int | None = None
    tape: bool = False
    compile: Compiles = False


class ParamGroup(Settings):
    model_config = ConfigDict(extra="forbid")

    params: str
    """The parameters in this group: the name of a submodule or a parameter, or a pattern such as `*.bias`."""
    learning_rate: NonNegative | None = None
    weight_decay: NonNegative | None = None


class UpdateSettings(Settings):
    """The optimiser, learning-rate and gradient-clipping keys of `policy.learn`."""

    batch_size: PositiveCount = 64
    """Transitions in one gradient update, on each rank."""
    learning_rate: Annotated[Positive, Rule.TRAINING_ONLY] = 1e-3
    """The optimiser's learning rate, before any schedule."""
    lr_schedule: LrSchedule = "constant"
    """Learning-rate schedule: `linear` and `cosine` anneal to 0 over the budget; `kl` adapts to `lr_target_kl`."""
    lr_warmup: NonNegative = 0
    """Learning-rate warm-up from 0, in gradient updates. A value below 1 is a fraction of the run's budget."""
    lr_target_kl: Positive = 0.01
    """With `lr_schedule: kl`, the mean KL divergence that an iteration's updates aim for."""
    optimizer: Annotated[str, BeforeValidator(_optimizer_name), Rule.FIXED, Rule.TRAINING_ONLY] = "adam"
    """`adam`, `adamw`, `rmsprop`, `sgd`, or a `torch.optim.Optimizer` class such as `torch.optim:RAdam`."""
    optimizer_kwargs: Annotated[dict[str, Any], Rule.AT_START, Rule.TRAINING_ONLY] = Field(default_factory=dict)
    """The optimiser's other arguments, by their names in torch, such as `{momentum: 0.9}`."""
    param_groups: Annotated[list[ParamGroup], Rule.AT_START, Rule.TRAINING_ONLY] = Field(default_factory=list)
    """Parameters with a `learning_rate` or `weight_decay` of their own: `[{params: encoder, learning_rate: 1e-4}]`."""
    adam_eps: Positive = 1e-8
    """The epsilon of `adam` and `adamw`."""
    weight_decay: NonNegative = 0.0
    """Weight decay of the networks: an L2 penalty added to the gradient, or decoupled with `adamw`."""
    grad_clip_type: GradClipType = "clip_norm"
    """Gradient clipping: by global norm (`clip_norm`), by element (`clip_value`), or none (null)."""
    grad_clip_value: Positive = 10.0
    """Largest gradient norm, or largest gradient value with `clip_value`."""

    @model_validator(mode="after")
    def _each_given_once(self) -> Self:
        if "lr" in self.optimizer_kwargs:
            raise ValueError("optimizer_kwargs has lr; set learning_rate instead")
        if "weight_decay" in self.optimizer_kwargs and self.weight_decay:
            raise ValueError("weight_decay is set, and is also in optimizer_kwargs; keep one of them")
        return self
