"""Frame stacking in a manager, across the ends of episodes."""

from functools import partial
from typing import Any

from rlpipe.data.batch import holds_tensors, tree_map
from rlpipe.envs.managers.autoreset import where
from rlpipe.envs.managers.step import Step
from rlpipe.envs.spaces.stacking import FrameStack


def stacked_step(stack: FrameStack, before: Any, step: Step) -> Step:
    """Turn a step's encoded observations into stacks. `before` holds the stacks that were acted on."""
    obs = next_obs = stack.push(before, step.next_obs)
    ended = step.terminated | step.truncated
    if holds_tensors(ended) or ended.any():  # reading a tensor would wait for its device
        obs = tree_map(partial(where, ended), stack.first(step.obs), next_obs)
        if step.valid is not None:  # a step that only resets an env gives the first observation of the next episode
            next_obs = tree_map(partial(where, step.valid), next_obs, obs)
    return step._replace(next_obs=next_obs, obs=obs)
