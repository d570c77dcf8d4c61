"""`EnvDescription`: an env's id, spaces and codecs, in a form that a weights file can hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces import masks, records, scaling
from rlpipe.envs.spaces.actions import ActionCodec
from rlpipe.envs.spaces.checks import ValueCheck, check_form
from rlpipe.envs.spaces.observations import ChannelAxis, ObservationCodec, in_order, observation_codec, with_keys
from rlpipe.envs.spaces.records import Array, Space
from rlpipe.envs.spaces.serialization import space_from_json, space_to_json
from rlpipe.envs.spaces.stacking import UNSTACKED, FrameStack
from rlpipe.utils.errors import UsageError


@dataclass
class EnvDescription:
    """An env's id and spaces, with the codecs between those spaces and a network."""

    env_id: str | None
    observation_space: Space
    """The Gymnasium space of the observations that the policy sees."""
    action_space: Space
    """The env's Gymnasium action space."""
    mask_in_info: bool = False
    """Whether the env offers `info["action_mask"]`."""
    channel_axis: ChannelAxis = "auto"
    running_statistics: tuple[str, ...] = field(default=(), init=False, compare=False)
    """The env's wrappers that keep running statistics, such as `NormalizeObservation`. Weights files omit it."""
    mask_from_method: bool = field(default=False, init=False, compare=False)
    """Whether the mask of `mask_in_info` comes from the env's `action_masks()` instead."""
    is_inferred: bool = field(default=False, init=False, compare=False)
    """Whether the spaces were inferred from a dataset's values, so that the env's own may be larger."""
    unscaled_space: Space | None = field(default=None, init=False, compare=False)
    """The observation space before `ScaleImages`, which a trained policy applies by itself."""
    frame_stack: int = field(default=1, init=False)
    """How many observations the network sees at once. An Atari env stacks its own frames, so there it is 1."""

    streams = 1
    """The rows that a policy acts on for each env: one for each agent."""
    multi_agent = False
    """Whether the env takes and gives values by agent."""
    turn_based = False
    """Whether its agents move one at a time."""
    _has_served_unscaled = False

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = tuple(getattr(self, each.name) for each in fields(self) if each.init)
        found_later = {each.name: getattr(self, each.name) for each in fields(self) if not each.init}
        return EnvDescription, arguments, found_later

    @property
    def name(self) -> str:
        """The env's id, or "the env" if it has none, for messages."""
        return self.env_id or "the env"

    @property
    def episode_keys(self) -> list[str]:
        """The keys that the env itself adds to each episode's `info`, such as each agent's return."""
        return []

    def variant(self, obs_keys: Sequence[str] | None, channel_axis: ChannelAxis, state: bool) -> "EnvDescription":
        """Return a copy with these fields of `EnvOptions` applied."""
        found = replace(self, observation_space=with_keys(self.observation_space, obs_keys), channel_axis=channel_axis)
        if self.unscaled_space is not None:
            seen = with_keys(self.unscaled_space, obs_keys)
            found.unscaled_space = seen if scaling.unscaled_images(seen) else None
        return found

    @cached_property
    def observations(self) -> ObservationCodec:
        return self.stack or self.frame

    @cached_property
    def frame(self) -> ObservationCodec:
        """The codec of one observation. With `frame_stack`, `observations` is that of a whole stack."""
        return observation_codec(self.observation_space, self.channel_axis)

    @cached_property
    def stack(self) -> FrameStack | None:
        return FrameStack(self.observation_space, self.frame, self.frame_stack) if self.frame_stack > 1 else None

    def set_channel_axis(self, axis: ChannelAxis) -> None:
        self.channel_axis = axis
        self._forget_codecs()

    def set_frame_stack(self, count: int) -> None:
        self.frame_stack = count
        self._forget_codecs()
        if self.stack and not self.stack.frame_size:
            raise UsageError(
                f"env.frame_stack has nothing to stack in {self.name}, since it leaves out {', '.join(UNSTACKED)}; "
                "remove it, or give the observation a part with another name"
            )

    def _forget_codecs(self) -> None:
        for name in ("observations", "frame", "stack"):
            vars(self).pop(name, None)

    @cached_property
    def actions(self) -> ActionCodec:
        """The action codec, with the discrete `choices` and the continuous `dimensions` of an action."""
        return ActionCodec(self.action_space)

    @cached_property
    def masked(self) -> bool:
        """Whether the env offers an action mask, in its observations, its `info` or `action_masks()`."""
        return self._mask_field is not None

    @cached_property
    def raw_space(self) -> Space:
        """The space of what managers move: the observation, paired with the action mask if that comes from the info."""
        if not self.mask_in_info:
            return self.observation_space
        return spaces.Tuple([self.observation_space, spaces.MultiBinary(sum(self.actions.choices))])

    @cached_property
    def record_type(self) -> np.dtype[Any]:
        return records.record_type(self.raw_space)

    @cached_property
    def action_type(self) -> np.dtype[Any]:
        return records.record_type(self.action_space)

    def record(self, observation: Any, info: Mapping[str, Any], ended: bool = False) -> Any:
        """Convert what the env returned so that it can be assigned to a row of `record_type`, or raise `Misfit`."""
        check_form(self.observation_space, observation)
        if not self.mask_in_info:
            self.refuse_unused_mask(observation, info)
            return records.pack(self.observation_space, observation)
        if masks.KEY not in info and not ended:
            raise UsageError(f'{self.name} offers info["{masks.KEY}"], but this info lacks it; pass it at every step')
        mask = masks.flat_mask(info[masks.KEY], self.actions) if masks.KEY in info else True
        return records.pack(self.observation_space, observation), mask

    def unpack_action(self, record: Any) -> Any:
        """Convert a row of what `actions.decode` returns to the value that the env takes."""
        return records.unpack(self.action_space, record)

    def outcomes(self, rows: Array, *by_env: Any) -> Sequence[Any]:
        """Convert a step's `reward`, `terminated`, `truncated` and `valid` from a row per env to a row per stream."""
        return by_env

    @property
    def served_space(self) -> Space:
        """The space of the observations that a trained policy takes."""
        return self.observation_space if self.unscaled_space is None else self.unscaled_space

    def served_tensors(self, rows: Any) -> Any:
        """For export, scale the images among tensors of `served_space`, which are nested like `raw_space`."""
        if self.unscaled_space is None:
            return rows
        if self.mask_in_info:
            return {**rows, "0": scaling.scaled_tensors(self.unscaled_space, rows["0"])}
        return scaling.scaled_tensors(self.unscaled_space, rows)

    def served_record(self, observation: Any, info: Mapping[Any, Any] | None, caller: str) -> Any:
        """Check one observation that a user passed to a trained policy's method `caller`, and `record` it."""
        if not records.fits(self.observation_space, observation):
            needed = "a list of observations" if caller == "act_batch" else "one observation"
            found = f"a {type(observation).__name__} of {records.outline(observation)}"
            raise UsageError(f"{caller}() takes {needed} from {self.served_space}, but got {found}")
        if self.unscaled_space is not None:
            observation = self._scale_served(observation, caller)
        if not self.mask_in_info:
            return self.record(observation, {})
        if self.mask_from_method and masks.KEY not in (info or {}):
            raise UsageError(
                "This policy was trained with the env's action_masks(), and would act illegally without; "
                'call act(observation, {"action_mask": env.action_masks()})'
            )
        if info is None:
            raise UsageError(f"{self.name} says in its info which actions are legal; call act(observation, info)")
        return self.record(observation, info)

    def _scale_served(self, observation: Any, caller: str) -> Any:
        space = self.served_space
        if not self._has_served_unscaled:  # after one that is clearly unscaled, a dark image is only dark
            values = scaling.image_values(space, observation)
            self._has_served_unscaled = bool(values.min() < 0 or values.max() > 1)
            if not self._has_served_unscaled and (values % 1).any():
                raise UsageError(
                    f"{caller}() got images from 0 to 1, but this policy applies ScaleImages by itself; "
                    f"pass observations from {space}, as the env gives them without that wrapper"
                )
        return scaling.scaled(space, self._scaled_space, observation)

    @cached_property
    def _scaled_space(self) -> Space:
        return scaling.scaled_space(self.served_space)

    def served_action(self, record: Any, observation: Any) -> Any:
        """The action that a trained policy returns for `observation`, from its decoded row."""
        return self.unpack_action(record)

    def acting_streams(self, observation: Any) -> Array:
        """Whether each stream is to act on an observation that a loaded policy is given."""
        return np.ones(1, bool)

    def served_outputs(self, outputs: dict[str, Any], observation: Any) -> dict[Any, Any]:
        """What a trained policy's `inspect` returns for `observation`, from the algorithm's outputs."""
        return outputs

    @property
    def members(self) -> dict[str, "EnvDescription"]:
        """The spaces of each stream, by the suffix that its tensors' names have in an exported graph."""
        return {"": self}

    def join_members(self, inputs: list[dict[str, Any]], torch: Any) -> Batch:
        """For export, a policy's inputs from each member's own `inputs`. `torch` is the module."""
        return Batch(inputs[0])

    def split_members(self, action: Any) -> list[Any]:
        """For export, each member's actions from a policy's tensor of them."""
        return [action]

    def refuse_stuck(self, encoded: Any) -> None:
        """Refuse to serve observations whose action mask allows nothing."""
        if len(self.stuck(encoded)):
            raise UsageError("The action mask allows nothing; act only while an episode goes on")

    def refuse_unused_mask(self, observation: Any, info: Mapping[str, Any]) -> None:
        """Refuse an action mask from an env that is not `masked`, since the policy would take illegal actions."""
        if self.masked or not self.actions.choices:
            return
        if info and masks.KEY in info:
            raise UsageError(
                f"{self.name} has {masks.KEY} in a later info, but not in that of its first reset(); "
                "add it to that of reset() too"
            )
        if isinstance(observation, dict) and masks.KEY in observation:
            raise UsageError(
                f"{self.name} has {masks.KEY} in an observation, but not in its observation_space; "
                "add it there, and return it from both reset() and step()"
            )

    def check_values(self, rows: Array, terminal: Array | None = None) -> None:
        """Raise `Misfit` for a row that holds NaN or infinity, or lies outside a discrete space."""
        self._value_check(rows["0"] if self.mask_in_info else rows, terminal)

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        """Unstacked observations for a network; or if the env is `masked`, a `Batch` of `obs` and `action_mask`."""
        obs = self.frame.encode(rows["0"] if self.mask_in_info else rows, like)
        if self._mask_field is None:
            return obs
        return Batch(obs=obs, action_mask=rows[self._mask_field].reshape(-1, sum(self.actions.choices)) != 0)

    def inputs(self, encoded: Any) -> dict[str, Any]:
        """The fields that a policy acts on, from what `encode` or a manager returned."""
        return dict(encoded.items()) if self.masked else {"obs": encoded}

    def decode(self, inputs: Any) -> Array:
        """Rows of `record_type` from arrays of `obs` and any `action_mask`. Of a stack, they have the newest frame."""
        obs: Array = self.observations.decode(inputs.obs)
        if not self.mask_in_info:
            return obs
        rows = np.zeros(len(obs), self.record_type)
        rows["0"], rows["1"] = obs, inputs.action_mask
        return rows

    def stuck(self, encoded: Any) -> Array:
        """The indices of the rows whose mask allows nothing."""
        if not self.masked:
            return np.empty(0, int)
        return np.flatnonzero(masks.dead_ends(encoded.action_mask, self.actions))

    def to_json(self) -> dict[str, Any]:
        return {
            "env_id": self.env_id,
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "mask_in_info": self.mask_in_info,
            "channel_axis": self.channel_axis,
            "mask_from_method": self.mask_from_method,
            "is_inferred": self.is_inferred,
            "unscaled_space": None if self.unscaled_space is None else space_to_json(self.unscaled_space),
            "frame_stack": self.frame_stack,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "EnvDescription":
        observations, actions = (space_from_json(data[name]) for name in ("observation_space", "action_space"))
        found = cls(data["env_id"], observations, actions, data["mask_in_info"], data["channel_axis"])
        found.mask_from_method, found.is_inferred = data["mask_from_method"], data["is_inferred"]
        found.set_frame_stack(data["frame_stack"])
        if data["unscaled_space"] is not None:
            found.unscaled_space = space_from_json(data["unscaled_space"])
        return found

    def adapt(self, other: "EnvDescription", ours: str) -> None:
        """Give `other` this env's image layout and any narrower codecs, or raise if the spaces do not match."""
        other.set_channel_axis(self.channel_axis)
        states = self.observation_space, other.observation_space
        if self.is_inferred and isinstance(states[0], spaces.Discrete) and _contains(states[1], states[0]):
            vars(other)["frame"] = self.frame  # a state that the data lacked is all zeros
        is_narrower = _contains(other.action_space, self.action_space) and not other.masked
        if self.is_inferred and self._layout == other._layout and is_narrower:
            vars(other)["actions"] = self.actions
        else:
            self.check_same_spaces(other, ours, other.name)

    def check_same_spaces(self, other: "EnvDescription", ours: str, theirs: str) -> None:
        """Refuse an env in which a policy for this one could not act. The bounds of observations may differ."""
        if self.frame_stack != other.frame_stack:
            raise UsageError(
                f"{ours} has env.frame_stack {self.frame_stack}, but {theirs} has {other.frame_stack}; "
                f"set it to {self.frame_stack}"
            )
        if self._layout != other._layout and self.observation_space == other.observation_space:
            raise UsageError(
                f"{ours} has env.channel_axis {self.channel_axis}, but {theirs} has {other.channel_axis}; "
                f"set it to {self.channel_axis}"
            )
        if self.action_space != other.action_space or self._layout != other._layout:
            raise UsageError(
                f"{ours} takes {self.observation_space} and acts in {self.action_space}, but {theirs} has "
                f"{other.observation_space} and {other.action_space}; choose an env with the same spaces"
            )

    @property
    def _layout(self) -> list[tuple[tuple[int, ...], bool, bool]]:
        """The shape of each encoded part, whether it is one-hot, and whether it is pixels that get scaled."""
        return [
            (x.shape, x.dtype == bool, x.dtype == np.uint8 and x.ndim == 4)
            for x in in_order(self.observations.zeros(1))
        ]

    @cached_property
    def _value_check(self) -> ValueCheck:
        return ValueCheck(self.observation_space)

    @cached_property
    def _mask_field(self) -> str | None:
        return "1" if self.mask_in_info else masks.mask_field(self.observation_space, self.actions)

    @property
    def may_have_mask_in_info(self) -> bool:
        return bool(self.actions.choices) and masks.mask_field(self.observation_space, self.actions) is None


def _contains(outer: Space, inner: Space) -> bool:
    """Whether `outer` contains every value of `inner`. Both must be Discrete, or Boxes of the same shape."""
    if isinstance(outer, spaces.Discrete) and isinstance(inner, spaces.Discrete):
        return inner.start in outer and inner.start + inner.n - 1 in outer
    if not (isinstance(outer, spaces.Box) and isinstance(inner, spaces.Box) and outer.shape == inner.shape):
        return False
    return bool((outer.low <= inner.low).all() and (inner.high <= outer.high).all())
