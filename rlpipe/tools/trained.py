"""A trained policy, loaded from its weights file alone."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.compute.tensors import to_tensors
from rlpipe.config.stored_policy import read_policy
from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.model.memory import has_previous_step
from rlpipe.policy.base import Policy
from rlpipe.policy.players import final_exploration
from rlpipe.run.folder import Run
from rlpipe.tools.export.c.file import c_file
from rlpipe.tools.export.graph import Graph
from rlpipe.tools.export.to_onnx import onnx_file
from rlpipe.tools.served_state import ServedState
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically

log = logging.getLogger(__name__)

Info = Mapping[str, Any] | None

_acting = threading.Lock()  # a tape has one set of buffers, and a server calls from many threads


class TrainedPolicy:
    """A trained policy for inference, which maps raw observations to env actions. It is thread-safe.

    For a multi-agent env, observations, infos and actions are dicts by agent, for the agents that are to act.
    """

    def __init__(self, policy: Policy[Any], env: EnvDescription, seed: int | None = None) -> None:
        self.policy, self.env = policy, env
        self._served = ServedState(policy, env)
        self._noise = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)
        self.reset()

    def reset(self) -> None:
        """Clear the state: a recurrent policy's, and any stacked observations. Call this as each episode starts."""
        self._state = self.new_state()

    def new_state(self) -> Array:
        """Return an initial state for one episode. `act` and `act_batch` update it in place."""
        return np.zeros(self._served.size, np.float32)

    def act(
        self,
        observation: Any,
        info: Info = None,
        *,
        sample: bool = False,
        state: Array | None = None,
        reward: float | None = None,
    ) -> Any:
        """Return the greedy action for one raw observation, or with `sample` an action sampled as in training.

        Pass `info` if it holds the action mask. `state`, from `new_state`, is used in place of the policy's own.
        `reward` is that of the step before, for a policy whose `rnn_inputs` have it.
        """
        states = [self._state if state is None else state]
        with _acting:
            chosen = self._choose(self._inputs("act", [observation], [info], states, [reward]), sample)
            return self._actions(chosen, states, [observation])[0]

    def act_batch(
        self,
        observations: Sequence[Any],
        infos: Sequence[Info] | None = None,
        *,
        sample: bool = False,
        states: Sequence[Array] | None = None,
        rewards: Sequence[float | None] | None = None,
    ) -> list[Any]:
        """Return an action for each observation, in one forward pass. A policy with a state needs one for each."""
        if isinstance(observations, Mapping) or not hasattr(observations, "__len__"):
            raise UsageError(f"act_batch() takes a list of observations, not a {type(observations).__name__}")
        if states is None and self._served.size:
            reason = "is recurrent" if self.policy.state_size else "stacks observations"
            raise UsageError(f"This policy {reason}; pass states=, with one policy.new_state() for each episode")
        infos = [None] * len(observations) if infos is None else infos
        states = [self._state] * len(observations) if states is None else states
        rewards = [None] * len(observations) if rewards is None else rewards
        for name, given in (("infos", infos), ("states", states), ("rewards", rewards)):
            if isinstance(given, Mapping) or len(given) != len(observations):
                raise UsageError(
                    f"act_batch() got {len(observations)} observations, so {name} must be a list as long as that"
                )
        if not len(observations):
            return []
        # Not through a tape, which would be recorded anew for each size of batch.
        choose = partial(self.policy.explore, generator=self._noise) if sample else self.policy.greedy
        with _acting:
            inputs = self._inputs("act_batch", observations, infos, states, rewards)
            chosen = self._served.run(partial(self._run, choose), self._with_epsilon(inputs) if sample else inputs)
            return self._actions(chosen, states, observations)

    def inspect(
        self, observation: Any, info: Info = None, *, state: Array | None = None, reward: float | None = None
    ) -> dict[str, Any]:
        """Return the network's outputs for one observation, without changing the state.

        The keys are those that the algorithm has of `probabilities`, `value`, `q_values`, `mean` and `std`.
        Values are in the env's units of reward.
        """
        with _acting:
            inputs = self._inputs("inspect", [observation], [info], [self._state if state is None else state], [reward])
            outputs = self._served.run(partial(self._run, self.policy.inspect), inputs)
        outputs.pop("next_state", None)
        unit = self.policy.reward_scale.critic_unit or 1
        outputs |= {name: unit * outputs[name] for name in ("value", "q_values") if name in outputs}
        first = {name: rows[0] if rows.ndim > 1 else rows[0].item() for name, rows in outputs.items()}
        return self.env.served_outputs(first, observation)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write this policy, with its normalisation and its action mapping, as an `.onnx` graph or a `.c` file."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".onnx", ".c"):
            raise UsageError(f"Cannot export to {path}: the file's name must end in .onnx or .c")
        graph = Graph(self.policy, self.env)
        content = c_file(graph, path.stem) if path.suffix.lower() == ".c" else onnx_file(graph)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
        return path

    def _choose(self, inputs: Batch, sample: bool) -> dict[str, Any]:
        actor = self.policy.collect_mode if sample else self.policy.eval_mode
        inputs = self._with_epsilon(inputs) if sample else inputs
        return self._served.run(lambda stacked: actor(stacked, self._noise), inputs)

    def _first_memory(self) -> dict[str, Array]:
        """The `state` with which `_choose` starts one episode, if it takes any."""
        return {"state": self.new_state()[None]} if self._served.size else {}

    def _inputs(
        self,
        caller: str,
        observations: Sequence[Any],
        infos: Sequence[Info],
        states: Sequence[Array],
        rewards: Sequence[float | None],
    ) -> Batch:
        env = self.env
        rows = np.empty(len(observations), env.record_type)
        try:
            for index, (observation, info) in enumerate(zip(observations, infos, strict=True)):
                rows[index] = env.served_record(observation, info, caller)
            env.check_values(rows)
        except Misfit as misfit:
            raise UsageError(f"{caller}() got {misfit}; pass observations as {env.name} returns them") from None
        encoded = env.encode(rows)
        env.refuse_stuck(encoded)
        inputs = Batch(env.inputs(encoded))
        if size := self._served.size:
            if not all(isinstance(x, np.ndarray) and x.shape == (size,) and x.dtype.kind == "f" for x in states):
                raise UsageError(f"A state must be an array of {size} floats, as policy.new_state() returns")
            inputs.state = np.array(states, np.float32)
        if self._served.needs_reward:
            given = np.array([np.nan if each is None else each for each in rewards], np.float32)
            inputs.reward = np.where(has_previous_step(inputs.state), given, np.float32(0))
            if not np.isfinite(inputs.reward).all():
                raise UsageError(f"This policy's memory reads rewards; pass {caller}() the last step's, as a number")
        return inputs

    def _with_epsilon(self, inputs: Batch) -> Batch:
        return Batch(inputs, **final_exploration(self.policy))

    def _run(self, function: Callable[[Batch], dict[str, Tensor]], inputs: Batch) -> dict[str, Any]:
        self.policy.compute_backend.set_training(False)
        with torch.no_grad():
            outputs = function(to_tensors(inputs, self.policy.device))
        return {name: tensor.numpy(force=True) for name, tensor in outputs.items()}

    def _actions(self, chosen: Mapping[str, Any], states: Sequence[Array], observations: Sequence[Any]) -> list[Any]:
        if self._served.size:
            for state, following, observation in zip(states, chosen["next_state"], observations, strict=True):
                acting = self.env.acting_streams(observation)  # as in training, an absent agent forgets
                state[:] = following * acting.repeat(len(state) // len(acting))
        return list(map(self.env.served_action, self.env.actions.decode(chosen["action"]), observations))


def load_policy(
    run: str | os.PathLike[str] | Run,
    *,
    checkpoint: str | None = None,
    model: nn.Module | None = None,
    seed: int | None = None,
    trust: bool = False,
) -> TrainedPolicy:
    """Load a run's policy onto the CPU, from `checkpoint` or else `best` or `last`. `run` may be a weights file.

    A run that trained your own `nn.Module` needs a new instance of it as `model`.
    `seed` makes sampled actions reproducible. With `trust`, weights that are not your own may name any code.
    """
    return TrainedPolicy(*read_policy(run, checkpoint, model, trust), seed)


def export(
    run: str | os.PathLike[str] | Run,
    path: str | os.PathLike[str],
    *,
    checkpoint: str | None = None,
    model: nn.Module | None = None,
    trust: bool = False,
) -> Path:
    """Write a run's policy as an ONNX graph or a C file, by the suffix of `path`. The options are `load_policy`'s."""
    return load_policy(run, checkpoint=checkpoint, model=model, trust=trust).export(path)
