"""The actor: a policy's `collect_mode` and `eval_mode`."""

from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, Protocol

import numpy as np
import torch

from rlpipe.compute.backend import Compute, Function
from rlpipe.data.batch import Batch
from rlpipe.data.columns import like
from rlpipe.envs.managers.step import Step
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import UsageError
from rlpipe.utils.side_thread import on_side_thread


class Owner(Protocol):
    """What an actor needs of its policy."""

    compute_backend: Compute
    state_size: int
    acting_copies: dict[int, Any]

    def state_after(self, next_state: Any, action: Any, reward: Any) -> Any: ...

    def weights(self) -> dict[str, torch.Tensor]: ...

    @property
    def collect_mode(self) -> "Actor": ...

    @property
    def eval_mode(self) -> "Actor": ...


class Actor:
    """Chooses actions with the model in eval mode. It returns NumPy arrays for arrays, and tensors for tensors."""

    def __init__(self, policy: Owner, choose: Function, explores: bool) -> None:
        self.policy, self.choose_actions, self.explores = policy, choose, explores

    def __call__(self, inputs: Batch, generator: torch.Generator = torch.default_generator) -> dict[str, Any]:
        """The `action` for each row of `inputs.obs`, and what else the policy records."""
        actor = self.on_this_thread()
        return actor.policy.compute_backend.act(actor.choose_actions, generator, inputs, self.explores)

    def frozen(self) -> AbstractContextManager[None]:
        """Declare that nothing changes the policy in this block, such as a rollout. Acting is then faster."""
        return self.on_this_thread().policy.compute_backend.frozen()

    def first_memory(self, count: int) -> dict[str, Array]:
        """The recurrent `state` with which `count` episodes start. Without a recurrent model, nothing."""
        size = self.policy.state_size
        return {"state": np.zeros((count, size), np.float32)} if size else {}

    def next_memory(self, outputs: dict[str, Any], step: Step) -> dict[str, Array]:
        """The recurrent `state` after a `step` that took `outputs`. It is reset where an episode ended."""
        if not self.policy.state_size:
            return {}
        action = outputs["action"]
        state = self.policy.state_after(outputs["next_state"], action, like(action, step.reward))
        return {"state": state * like(state, ~(step.terminated | step.truncated))[:, None]}

    def on_this_thread(self) -> "Actor":
        """Itself, or under `async_mode` the actor of the copy that acts in its policy's place."""
        if not on_side_thread():
            return self
        if (copy := self.policy.acting_copies.get(get_ident())) is None:
            raise UsageError("Under async_mode, a middleware that acts must declare its policy: uses=Uses(policy=...)")
        found: Actor = copy.collect_mode if self.explores else copy.eval_mode
        return found
