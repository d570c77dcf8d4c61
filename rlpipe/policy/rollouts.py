"""Whole rollouts in one call, for envs whose steps are torch functions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from rlpipe.compute.backend import Function
from rlpipe.data.batch import Batch
from rlpipe.envs.episode import Episode
from rlpipe.envs.torch_env.stepper import Stepper
from rlpipe.policy.actor import Actor


@runtime_checkable
class PureEnvs(Protocol):
    """An env manager that offers whole rollouts, as a `TorchEnv`'s does."""

    def use_device(self, device: torch.device) -> None:
        """Keep the envs' states on this device from the next `reset` on."""

    def begin_rollout(self, carried: Batch) -> Stepper:
        """Return what takes the steps, from the `obs` and any recurrent state in `carried`."""

    def end_rollout(self, steps: Batch) -> tuple[Batch, list[tuple[int, Episode]]]:
        """Make a trajectory of the steps' results. Return what is now carried, and the episodes that ended."""


class WholeRollout(NamedTuple):
    steps: Batch
    """The transitions, as `[steps, envs, ...]`: arrays on a CPU, and otherwise tensors."""
    obs: Any
    """What to act on next."""
    memory: dict[str, Any]
    """The recurrent state that goes with it."""
    episodes: list[tuple[int, Episode]]
    """Those that ended, in order, each with its env's index."""


def roll_out(
    actor: Actor,
    envs: PureEnvs,
    count: int,
    obs: Any,
    memory: dict[str, Any],
    exploration: dict[str, Any] | None = None,
    generator: torch.Generator = torch.default_generator,
) -> WholeRollout:
    """Act and step `count` times, from `obs` and `memory`. `exploration` has the policy's `explores_with`."""
    stepper, actor = envs.begin_rollout(Batch(memory, obs=obs)), actor.on_this_thread()
    parts = actor.choose_actions, actor.policy.state_after, generator, stepper
    outputs = actor.policy.compute_backend.roll_out(_step, parts, Batch(exploration), count, actor.explores)
    steps = _nested(outputs)
    carried, episodes = envs.end_rollout(steps)
    return WholeRollout(steps, carried.obs, {name: carried[name] for name in memory}, episodes)


def _step(
    parts: tuple[Function, Callable[..., Tensor], torch.Generator, Stepper], exploration: Batch
) -> dict[Any, Tensor]:
    choose, state_after, generator, stepper = parts
    inputs = stepper.inputs()
    chosen = choose(generator, Batch(exploration, **inputs))
    outcome = stepper.step(chosen["action"])
    if "state" in inputs:
        state = state_after(chosen["next_state"], chosen["action"], outcome["reward"])
        stepper.carried.state.copy_(state * ~(outcome["terminated"] | outcome["truncated"])[:, None])
    return dict(_by_path(Batch(inputs | chosen | outcome)))


def _by_path(batch: Batch, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    for name, value in batch.items():
        if isinstance(value, Batch):
            yield from _by_path(value, (*path, name))
        else:
            yield (*path, name), value.contiguous()


def _nested(by_path: dict[Any, Any]) -> Batch:
    fields: dict[str, Any] = {}
    for (*parents, name), value in by_path.items():
        holder = fields
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[name] = value
    return Batch(fields)
