"""The state that a loaded or exported policy keeps within an episode: a recurrent state, and earlier observations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, holds_tensors
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.stacking import FrameStack, joined, map_stacked


class ServedState:
    """Lets a policy that was trained with `env.frame_stack` act on single observations, as arrays or tensors.

    A state is a row of float32: the recurrent state; a flag that is 0 at an episode's start; and for each part of the
    observation its earlier values, oldest first. Without stacking it is only the recurrent state.
    """

    def __init__(self, recurrent_size: int, env: EnvDescription) -> None:
        self.size = self._recurrent_size = recurrent_size
        self._stack = env.stack
        if env.stack:
            self.size += 1 + (env.stack.count - 1) * env.stack.frame_size

    def run(self, act: Callable[[Batch], dict[str, Any]], inputs: Batch) -> dict[str, Any]:
        """Call `act` on stacked observations. `inputs.state`, and `next_state` in the result, are whole states."""
        if self._stack is None:
            return act(inputs)
        obs, history = _recall(self._stack, inputs.obs, inputs.state[:, self._recurrent_size :])
        own = Batch(inputs, obs=obs, state=inputs.state[:, : self._recurrent_size])
        if not self._recurrent_size:
            del own["state"]
        outputs = act(own)
        recurrent = [outputs["next_state"]] if "next_state" in outputs else []
        return {**outputs, "next_state": joined(recurrent + history)}


def _recall(stack: FrameStack, obs: Any, history: Any) -> tuple[Any, list[Any]]:
    """Return the stack that ends with `obs`, and the pieces of the next history."""
    has_started, offset = history[:, :1] != 0, 1
    following = [history[:, :1] * 0 + 1]

    def stacked(part: Any) -> Any:
        nonlocal offset
        newest = _as_type(part, history).reshape(part.shape[0], -1)
        repeated = joined([newest] * (stack.count - 1))
        earlier = history[:, offset : offset + repeated.shape[1]]
        offset += repeated.shape[1]
        if holds_tensors(part):
            whole = joined([earlier.where(has_started, repeated), newest])
        else:
            whole = joined([np.where(has_started, earlier, repeated), newest])
        following.append(whole[:, newest.shape[1] :])
        return _as_type(whole, part).reshape(-1, stack.count * part.shape[1], *part.shape[2:])

    return map_stacked(stacked, obs), following


def _as_type(values: Any, example: Any) -> Any:
    return values.to(example.dtype) if holds_tensors(values) else values.astype(example.dtype)
