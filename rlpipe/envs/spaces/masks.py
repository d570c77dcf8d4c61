"""Action masks: one flat boolean array with an entry for each option of each discrete choice, true where allowed."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.envs.spaces.actions import ActionCodec
from rlpipe.envs.spaces.records import Array, Space, parts
from rlpipe.utils.errors import UsageError

KEY = "action_mask"
METHOD = "action_masks"  # as envs for sb3-contrib's MaskablePPO have it


def flat_mask(mask: Any, actions: ActionCodec) -> Array:
    """Flatten and check one env's mask. It may be a tuple with an array for each choice, as in Gymnasium's `sample`."""
    nested = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
    flat = np.concatenate([np.ravel(part) for part in mask]) if nested else np.ravel(mask)
    if len(flat) != sum(actions.choices):
        raise UsageError(
            f"{KEY} has {len(flat)} entries, but it needs one for each of the {sum(actions.choices)} options "
            f"of the action space, whose discrete choices have sizes {actions.choices}"
        )
    allowed: Array = flat != 0
    return allowed


def mask_field(space: Space, actions: ActionCodec) -> str | None:
    """The record field that holds the action mask of a Dict observation, or None if there is no mask."""
    if not (isinstance(space, spaces.Dict) and KEY in space.spaces and actions.choices):
        return None
    if space[KEY].shape is None:
        raise UsageError(f"The observation's {KEY} is {space[KEY]}; make it one array, such as a MultiBinary")
    flat_mask(np.zeros(space[KEY].shape), actions)
    return next(field for field, key, _ in parts(space) if key == KEY)


def dead_ends(masks: Array, actions: ActionCodec) -> Array:
    """Flag each row in which some choice has all of its options masked out."""
    return np.asarray(~np.logical_or.reduceat(masks, [start for start, _ in actions.spans], axis=1).all(1))
