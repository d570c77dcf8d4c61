"""Experts, which say what they would have done in a learner's rollout. Inputs and actions are a network's."""

from typing import Any

import numpy as np

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.policy.base import Policy
from rlpipe.policy.functions import FunctionPolicy


class FunctionExpert:
    """A function from the env's own observation to its own action, as `module:function`."""

    def __init__(self, name: str, env: EnvDescription) -> None:
        self._function, self._env = FunctionPolicy(name, "policy.expert", clips=False), env

    def act(self, inputs: Batch) -> Array:
        """The action for each row of `inputs.obs`."""
        env = self._env
        actions = env.actions.encode(self._function.actions(env, env.decode(inputs)))
        if "action_mask" in inputs:
            self._function.refuse_forbidden(env, actions, inputs.action_mask)
        return actions

    def label(self, rollout: Batch) -> Array:
        """The actions for a `[steps, envs]` rollout. Rows that are not `valid` keep theirs."""
        actions: Array = rollout.action.copy()
        valid = rollout.get("valid", np.ones(rollout.reward.shape, bool))
        if valid.any():
            actions[valid] = self.act(rollout.select("obs", "action_mask")[valid])
        return actions

    def state_dict(self) -> dict[str, Any]:
        """It has no state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It has no state."""


class PolicyExpert:
    """A trained policy's greedy actions. If it is recurrent, its memory follows the learner's episodes."""

    def __init__(self, policy: Policy[Any]) -> None:
        self._policy = policy
        self._states: dict[int, Array] = {}  # by stream, of the episodes under way

    def act(self, inputs: Batch) -> Array:
        """The action for each row of `inputs.obs`, as at an episode's start."""
        actor = self._policy.eval_mode
        action: Array = actor(Batch(inputs, **actor.first_memory(len(inputs))))["action"]
        return action

    def label(self, rollout: Batch) -> Array:
        """The actions for a `[steps, envs]` rollout."""
        label = self._label_with_memory if self._policy.state_size else self._label
        return np.stack([label(rollout[step]) for step in range(len(rollout))])

    def state_dict(self) -> dict[str, Any]:
        """Return the recurrent state of each episode that is under way."""
        return {"states": list(self._states.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._states = dict(state.get("states", ()))

    def _label(self, step: Batch) -> Array:
        return self.act(step.select("obs", "action_mask"))

    def _label_with_memory(self, step: Batch) -> Array:
        streams, first = step.stream.tolist(), np.zeros(self._policy.state_size, np.float32)
        state = np.stack([self._states.pop(stream, first) for stream in streams])
        chosen = self._policy.eval_mode(Batch(step.select("obs", "action_mask"), state=state))
        following = self._policy.state_after(chosen["next_state"], step.action, step.reward)
        for row in np.flatnonzero(~(step.terminated | step.truncated)):
            self._states[streams[row]] = following[row]
        action: Array = chosen["action"]
        return action
