"""What the bundled models have in common: settings that are enough to build them again."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field
from torch import nn

from rlpipe.envs.description import EnvDescription
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import PositiveCount, Settings


def _as_list(shape: Any) -> Any:
    return [shape] if isinstance(shape, int | str | np.integer) else shape


def _as_size(shape: Any) -> Any:
    return shape[0] if isinstance(shape, list | tuple) and len(shape) == 1 else shape


def _activation_name(activation: Any) -> Any:
    name = type(activation).__name__ if isinstance(activation, nn.Module) else activation
    return name.lower() if isinstance(name, str) else name


Activation = Annotated[Literal["relu", "tanh", "elu", "gelu", "silu"], BeforeValidator(_activation_name)]


class ModelSettings(Settings):
    obs_shape: Annotated[list[PositiveCount], BeforeValidator(_as_list)] | None = None
    """The shape of an observation, channels first for an image. Left out, it comes from the env."""
    action_shape: Annotated[PositiveCount, BeforeValidator(_as_size)] | None = None
    """The number of discrete actions, or of action dimensions. Left out, it comes from the env."""
    encoder_hidden_size_list: list[PositiveCount] = Field(default=[128, 128, 64], min_length=1)
    """The widths of the encoder's layers."""
    activation: Activation = "relu"
    """The activation after every hidden layer."""
    normalize_obs: bool = False
    """Standardise vector observations by their running mean and deviation."""

    @classmethod
    def implied_by(cls, env: EnvDescription) -> dict[str, Any]:
        """The settings that an env leaves no choice in."""
        implied = {
            "obs_shape": list(env.observations.shape),
            "action_shape": env.actions.size,
            "action_space": env.actions.kind,
        }
        return {key: value for key, value in implied.items() if key in cls.model_fields}

    def check_env(self, env: EnvDescription) -> None:
        for key, needed in self.implied_by(env).items():
            if (found := getattr(self, key)) not in (None, needed):
                raise UsageError(
                    f"policy.model.{key} is {found}, but {env.name} needs {needed}; "
                    "correct it, or leave it out so that it comes from the env"
                )

    def refuse_unknown_keys(self) -> None:
        if self.model_extra:
            raise UsageError(
                f"The bundled model has no setting {', '.join(f'policy.model.{key}' for key in self.model_extra)}; "
                f"its settings are {', '.join(type(self).model_fields)}"
            )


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
        self.settings = settings
        self.action_size: int = settings.action_shape
