"""The state that a loaded or exported policy keeps within an episode: a recurrent state, and earlier observations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, holds_tensors
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.stacking import FrameStack, joined, map_stacked
from rlpipe.model.memory import with_reward
from rlpipe.policy.base import Policy


class ServedState:
    """Lets a policy act on single observations, as arrays or tensors, if it is recurrent or stacks observations.

    A state is a row of float32: the recurrent state of each agent; a flag that is 0 at an episode's start; and for each
    part of the observation its earlier values, oldest first. Without stacking it is only the recurrent states.
    """

    def __init__(self, policy: Policy[Any], env: EnvDescription) -> None:
        self.size = self._recurrent_size = policy.state_size * env.streams
        self.needs_reward = "reward" in policy.rnn_inputs
        self._policy, self._stack = policy, env.stack
        if env.stack:
            self.size += 1 + (env.stack.count - 1) * env.stack.frame_size

    def run(self, act: Callable[[Batch], dict[str, Any]], inputs: Batch) -> dict[str, Any]:
        """Call `act` on what it was trained on. `inputs.state`, and `next_state` in the result, are whole states.

        Any `inputs.reward` is that of the step before.
        """
        if not self.size:
            return act(inputs)
        own = Batch({name: value for name, value in inputs.items() if name not in ("state", "reward")})
        history: list[Any] = []
        if self._stack:
            own.obs, history = _recall(self._stack, inputs.obs, inputs.state[:, self._recurrent_size :])
        if self._recurrent_size:
            state = inputs.state[:, : self._recurrent_size].reshape(-1, self._policy.state_size)
            own.state = with_reward(state, inputs.reward) if "reward" in inputs else state
        outputs = act(own)
        if "action" not in outputs:
            return outputs
        if self._recurrent_size:
            state = self._policy.state_after(outputs["next_state"], outputs["action"], own.state[:, 0] * 0)
            history.insert(0, state.reshape(-1, self._recurrent_size))
        return {**outputs, "next_state": joined(history) if self._stack else history[0]}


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
