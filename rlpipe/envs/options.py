"""What an env manager reads from its envs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlpipe.envs.atari import is_atari
from rlpipe.envs.infos import Reduction
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.observations import ChannelAxis


@dataclass(frozen=True, kw_only=True)
class EnvOptions:
    """What a manager reads from its envs. All but `state` are the keys of the same name in the `env` section."""

    info_keys: Mapping[str, Reduction] = field(default_factory=dict)
    """The keys of `info` to read at each step, each with its reduction over an episode."""
    obs_keys: Sequence[str] | None = None
    """The keys of a Dict observation that the policy sees. None means all of them."""
    mask_method: bool = True
    """Whether to take action masks from an env's `action_masks()`."""
    channel_axis: ChannelAxis = "auto"
    """Where an image has its channels."""
    frame_stack: int = 1
    """How many of an episode's latest observations are given at once. Leave it at 1 for Atari, which has its own."""
    state: bool = False
    """Whether a multi-agent env's observations come with its global state."""


def options_of(settings: EnvSettings, state: bool = False) -> EnvOptions:
    return EnvOptions(
        info_keys=dict(settings.info_keys),
        obs_keys=None if settings.obs_keys is None else list(settings.obs_keys),
        mask_method=settings.mask_method,
        channel_axis=settings.channel_axis,
        frame_stack=settings.frame_stack if settings.frame_stack and not is_atari(settings) else 1,
        state=state,
    )
