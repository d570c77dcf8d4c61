"""The base class and shared settings of the bundled models."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError
from torch import nn

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import in_order
from rlpipe.model.shapes import encoded_shapes
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import as_name
from rlpipe.utils.settings import PositiveCount, Rule, Settings, Size

WITHOUT_MEMORY = (
    "remove policy.model.rnn and perhaps set env.frame_stack, or use bc, dagger, dqn, gail, impala, ippo, mappo, ppo, "
    "r2d2, sac or td3"
)


def _as_list(shape: Any) -> Any:
    return [shape] if isinstance(shape, int | str | np.integer) else shape


def _as_size(shape: Any) -> Any:
    return shape[0] if isinstance(shape, list | tuple) and len(shape) == 1 else shape


def as_sizes(shape: Any) -> Any:
    """Validate nested positive sizes. A pydantic union would report one error for each of its members."""
    if isinstance(shape, list | tuple) and shape:
        return [as_sizes(each) for each in shape]
    try:
        return TypeAdapter(PositiveCount).validate_python(shape)
    except ValidationError:
        raise ValueError("Input should hold whole numbers of at least 1") from None


def _obs_shape(shape: Any) -> Any:
    """Validate an observation shape. In a dict, a part's shape may be empty."""
    if isinstance(shape, Mapping) and shape:
        return {key: [] if part in ((), []) else _obs_shape(part) for key, part in shape.items()}
    if not isinstance(shape := _as_list(shape), list | tuple):
        raise ValueError("Input should be a list, such as [4] or [3, 84, 84]")
    return as_sizes(shape)


def _parts_to_normalize(value: Any) -> Any:
    try:
        kind = list[bool] if isinstance(value, list | tuple) else bool
        return value if value == "auto" else TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise ValueError("Input should be auto, true, false, or a list of true and false for a Dict's parts") from None


def is_unset(value: Any) -> bool:
    return value is None or value == {}


def _cell_name(name: str | None) -> str | None:
    if name is None or ":" in name:
        return name
    if name.strip().lower() not in ("gru", "lstm"):
        raise ValueError("Input should be gru, lstm, or your own recurrent cell as module:Class")
    return name.strip().lower()


def _activation_name(activation: Any) -> Any:
    name = type(activation).__name__ if isinstance(activation, nn.Module) else activation
    return name.lower() if isinstance(name, str) else name


Activation = Annotated[Literal["relu", "tanh", "elu", "gelu", "silu"], BeforeValidator(_activation_name)]
CellName = Annotated[str | None, BeforeValidator(as_name), AfterValidator(_cell_name)]
RnnInputs = list[Literal["action", "reward"]] | None


class ModelSettings(Settings):
    """`policy.model`: the keyword arguments of the model.

    A key with `exclude_if` is left out of `**cfg.policy.model` until it is set. So a caller can pass `encoder=` beside
    those keys, and a user's model need not accept it.
    """

    obs_shape: Annotated[Any, AfterValidator(lambda x: x if x is None else _obs_shape(x)), Rule.FROM_ENV] = None
    """The observation shape, channels first; for a Dict, a list or dict of shapes. Left out, it comes from the env."""
    action_shape: Annotated[Any, AfterValidator(as_sizes), BeforeValidator(_as_size), Rule.FROM_ENV] | None = None
    """The number of actions or action dimensions; a list for MultiDiscrete or hybrid. Left out, the env's."""
    encoder_hidden_size_list: list[Size] = Field(default=[128, 128, 64], min_length=1)
    """The widths of the encoder's layers. Left out for an image, it is [32, 64, 64, 512]."""
    activation: Activation = "relu"
    """The activation after every hidden layer."""
    normalize_obs: Annotated[bool | list[bool] | Literal["auto"], BeforeValidator(_parts_to_normalize)] = "auto"
    """Standardise observations by running statistics. `auto` skips pixels and flags. A list sets each Dict part."""
    encoder: Annotated[Any, BeforeValidator(as_name)] = Field(default=None, exclude_if=is_unset)
    """Your own encoder as `module:Class`, built as `Class(obs_shape, **encoder_kwargs)`. It keeps the bundled heads."""
    encoder_kwargs: dict[str, Any] = Field(default_factory=dict, exclude_if=is_unset)
    """Keyword arguments for `encoder`."""

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self.model_dump())

    def implied_by(self, env: EnvDescription) -> dict[str, Any]:
        """The shapes and the action kind that `env` requires, and the defaults that depend on them."""
        implied = self._forced_by(env)
        if isinstance(self.obs_shape, dict):  # a user's encoder may need the parts as they are declared
            return {**implied, "obs_shape": self.obs_shape}
        is_image = len(implied["obs_shape"]) == 3 and not isinstance(implied["obs_shape"][0], list)
        if is_image and self.encoder is None and "encoder_hidden_size_list" not in self.model_fields_set:
            implied["encoder_hidden_size_list"] = [32, 64, 64, 512]
        return implied

    def image_parts(self) -> list[bool]:
        """Whether each part of an observation is an image."""
        shapes = encoded_shapes(self.obs_shape) if isinstance(self.obs_shape, dict) else self.obs_shape or []
        is_one_part = bool(shapes) and not isinstance(shapes[0], list)
        return [len(shape) == 3 for shape in ([shapes] if is_one_part else shapes)]

    def parts_with_units(self, env: EnvDescription | None) -> bool | list[bool]:
        """The value of `normalize_obs` that `auto` stands for. With no env, every image is taken to hold pixels."""
        is_image = self.image_parts()
        if env is None:
            chosen = [not each for each in is_image]
        else:
            chosen = [self._has_units(part) for part in in_order(env.observations.zeros(1))]
        if len(chosen) == 1 or not any(chosen):
            return any(chosen)
        return True if chosen == [not each for each in is_image] else chosen  # for a Dict, true leaves out images

    def _has_units(self, part: Any) -> bool:
        """Flags, one-hot vectors and pixels have none. A user's encoder gets integers raw, as they may be indices."""
        if self.encoder is not None:
            return bool(part.dtype.kind == "f")
        return bool(part.dtype != bool and not (part.dtype == np.uint8 and part.ndim == 4))

    @classmethod
    def _forced_by(cls, env: EnvDescription) -> dict[str, Any]:
        implied = {
            "obs_shape": as_sizes(env.observations.shape),
            "action_shape": env.actions.size,
            "action_space": env.actions.kind,
        }
        return {key: value for key, value in implied.items() if key in cls.model_fields}

    def check_env(self, env: EnvDescription) -> None:
        """Raise `UsageError` if a configured shape or action kind does not match `env`."""
        for key, needed in self._forced_by(env).items():
            found = getattr(self, key)
            if (encoded_shapes(found) if isinstance(found, dict) else found) not in (None, needed):
                raise UsageError(
                    f"policy.model.{key} is {found}, but {env.name} needs {needed}; "
                    "correct it, or leave it out so that it comes from the env"
                )

    def refuse_unknown_keys(self) -> None:
        """Raise `UsageError` if `policy.model` has a key that the bundled model does not take."""
        if "rnn" in (self.model_extra or ()):
            raise UsageError(f"This algorithm's model has no recurrent form; {WITHOUT_MEMORY}")
        if self.model_extra:
            raise UsageError(
                f"The bundled model has no setting {', '.join(f'policy.model.{key}' for key in self.model_extra)}; "
                f"its settings are {', '.join(type(self).model_fields)}"
            )


class MemorySettings(ModelSettings):
    """`policy.model` of a network that can have a memory."""

    rnn: CellName = Field(default=None, exclude_if=is_unset)
    """Memory, for partially observable tasks: `gru`, `lstm`, or your own recurrent cell as `module:Class`."""
    rnn_size: Size | None = Field(default=None, exclude_if=is_unset)
    """With `rnn`: its width. Left out, 64, or 256 for images; for PPO, IMPALA and BC, the encoder's last width."""
    rnn_inputs: RnnInputs = Field(default=None, exclude_if=is_unset)
    """With `rnn`: what it reads of the previous step beside the observation, of `action` and `reward`."""


S = TypeVar("S", bound=ModelSettings)


class BundledModel(nn.Module, Generic[S]):
    Settings: ClassVar[type[ModelSettings]]
    settings: S

    def __init__(self, obs_shape: Any, action_shape: Any, options: Mapping[str, Any]) -> None:
        super().__init__()
        settings: Any = self.Settings.parse(
            {"obs_shape": obs_shape, "action_shape": action_shape, **options}, "policy.model"
        )
        settings.refuse_unknown_keys()
        if settings.obs_shape is None or settings.action_shape is None:
            raise UsageError(
                "The model needs obs_shape and action_shape: set them under policy.model, "
                "or set env.env_id so that they come from the env"
            )
        for key in ("rnn_size", "rnn_inputs"):
            if settings.get(key) and not settings.rnn:
                raise UsageError(f"policy.model.{key} is for a recurrent model; set policy.model.rnn, or remove it")
        self.settings = settings
        self.action_sizes: list[int] = _as_list(settings.action_shape)
