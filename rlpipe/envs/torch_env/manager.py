"""The env manager of a `TorchEnv`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import Batch, to_arrays, tree_map
from rlpipe.data.columns import like
from rlpipe.envs.attributes import Request
from rlpipe.envs.blame import raised_at
from rlpipe.envs.episode import Episode, episodes_of
from rlpipe.envs.infos import SUCCESS
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.formats import map_nested
from rlpipe.envs.managers.step import Step
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.spaces import records
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.torch_env.checks import check_functions
from rlpipe.envs.torch_env.functions import action_tensors, observation_rows
from rlpipe.envs.torch_env.stepper import Stepper
from rlpipe.utils.errors import RunError, UsageError

CPU = torch.device("cpu")


class TorchEnvManager(EnvManager):
    """Steps `num_envs` copies of the `TorchEnv` that `env_fn` makes, as one batch.

    Beside `step`, it offers whole rollouts, which collectors and evaluators compile together with the policy.
    """

    def __init__(self, env_fn: Callable[[], Any], num_envs: int, *, options: EnvOptions | None = None) -> None:
        super().__init__(num_envs, options)
        self._env_fn, self._device = env_fn, CPU
        self._env: Any = None
        self._stepper: Stepper | None = None
        self._changes_made = 0
        self._own_tensors: dict[str, Tensor] = {}  # the env's attributes that `set_attr` made
        self._carried = Batch()  # on a CPU, arrays on the memory of the stepper's `carried`
        self._first_obs: Any = None  # an encoded observation, for its types

    def reset(self, seeds: Sequence[int], *, tensors: bool = False) -> Any:
        obs = super().reset(seeds)
        on_device = tensors and self._device != CPU
        return tree_map(lambda each: like(self._opened().length, each), obs) if on_device else obs

    def use_device(self, device: torch.device) -> None:
        """Keep the states on this device from the next `reset` on."""
        if device != self._device:
            self._device, self._stepper, self._has_reset = device, None, False

    def begin_rollout(self, carried: Batch) -> Stepper:
        """Return what takes a rollout's steps, from the encoded `obs` that were last given, and any recurrent state."""
        stepper = self._started()
        for name in carried.keys() - stepper.carried.keys():
            stepper.carried[name] = like(stepper.length, carried[name]).clone()
        if self._device == CPU:  # where NumPy copies much sooner than torch
            if self._carried.keys() != stepper.carried.keys():
                self._carried = to_arrays(stepper.carried)
            tree_map(partial(np.copyto, casting="unsafe"), self._carried, to_arrays(carried))
        else:
            tree_map(lambda place, each: place.copy_(torch.as_tensor(each)), stepper.carried, carried)
        return stepper

    def end_rollout(self, steps: Batch) -> tuple[Batch, list[tuple[int, Episode]]]:
        """Check the stacked results of `Stepper.step`, and change them into a trajectory's fields.

        Return what is now carried, and the episodes that ended, each with its env's index.
        """
        faulty, scores, lengths = (to_arrays(steps[name]) for name in ("faulty", "score", "length"))
        del steps["faulty"], steps["score"], steps["length"]
        if np.count_nonzero(faulty):
            self._refuse_values(steps, *np.argwhere(faulty)[0])
        self._steps += len(faulty)
        turns, indices = to_arrays(steps.terminated | steps.truncated).nonzero()
        episodes = episodes_of(scores[turns, indices], lengths[turns, indices]) if len(turns) else []
        if "info" in steps:
            episodes = self._tally.add_steps(dict(to_arrays(steps.info).items()), turns, indices, episodes)
            steps.info = steps.info.select(*self.options.info_keys)
            if not self.options.info_keys:
                del steps["info"]

        if self._device != CPU:
            carried = self._opened().carried.map(Tensor.clone)
        else:  # in the types that `step` gives
            carried = self._carried.map(np.ndarray.copy)
            carried.obs = tree_map(_cast, carried.obs, self._first_obs)
            example = self.description.inputs(self._first_obs)["obs"]
            steps.obs, steps.next_obs = tree_map(_cast, steps.obs, example), tree_map(_cast, steps.next_obs, example)
        self._stacks = to_arrays(carried.obs) if self.description.stack else None
        return carried, list(zip(indices.tolist(), episodes, strict=True))

    @property
    def raw_obs(self) -> Any:
        """The observations to act on now, as rows of `description.record_type`."""
        return self._rows(self._opened().observe())

    @raw_obs.setter
    def raw_obs(self, rows: Any) -> None:
        """They follow from the states."""

    def state_dict(self) -> dict[str, Any]:
        if not self._has_reset:
            return super().state_dict()
        stepper = self._opened()
        tensors = Batch(state=stepper.state, score=stepper.score, length=stepper.length)
        generators = [each.get_state() for each in stepper.generators]
        return super().state_dict() | {"envs": {"tensors": to_arrays(tensors), "generators": generators}}

    def close(self) -> None:
        env, self._env, self._stepper, self._has_reset, self._changes_made = self._env, None, None, False, 0
        if env is not None:
            env.close()

    def _describe(self) -> EnvDescription:
        env, options = self._made(), self.options
        observations = with_keys(env.observation_space, options.obs_keys)
        env_id = env.spec.id if env.spec else None
        found = EnvDescription(env_id, observations, env.action_space, channel_axis=options.channel_axis)
        found.set_frame_stack(options.frame_stack)
        return found

    def _reset(self, seeds: Sequence[int], tensors: bool) -> Any:
        self._make_changes()
        self._opened().reset(seeds)
        return self.raw_obs

    def _step(self, actions: Array) -> Step:
        stepper, space = self._started(), self.description.action_space
        values = map_nested(lambda each: like(stepper.length, each), records.unpack(space, actions))
        try:
            outcome = stepper.advance(action_tensors(space, values))
        except Exception as error:
            raise RunError(f"{self._name}, at step {self._steps + 1}, raised {error!r}{raised_at(error)}") from error
        next_obs, obs = self._rows(outcome.pop("next_obs")), self._rows(outcome.pop("obs"))
        step = Batch(outcome).map(lambda each: each.numpy(force=True).copy())
        (ended,) = (step.terminated | step.truncated).nonzero()
        episodes = dict(zip(ended.tolist(), episodes_of(step.score[ended], step.length[ended]), strict=True))
        info = {key: values.astype(float) for key, values in step.info.items()}
        return Step(next_obs, step.reward, step.terminated, step.truncated, obs, episodes, info, None)

    def _running_episode(self, index: int) -> Episode:
        return Episode(float(self._opened().score[index]), int(self._opened().length[index]), {})

    def _serve(self, request: Request) -> list[Any]:
        env = self._made()
        if request.indices is not None and request.kind in ("set", "call"):
            raise UsageError(f"The copies of {self._name} share one object; leave indices out")
        self._changes_made = max(self._changes_made, request.number)
        count = len(request.indices or range(self.num_envs))
        if request.kind == "set" and isinstance(getattr(env, request.name, None), Tensor):
            self._set_tensor(request.name, *request.args)
            return [None] * count
        result = request.copy().apply(env)
        return [result.detach().clone() if isinstance(result, Tensor) else result] * count

    def _set_tensor(self, name: str, value: Any) -> None:
        """Change a tensor in place, so that compiled rollouts go on. The env's first is replaced: it may be shared."""
        old, new = getattr(self._env, name), torch.as_tensor(value)
        if new.shape in (old.shape, ()) and torch.can_cast(new.dtype, old.dtype):
            is_own = old is self._own_tensors.get(name) and old is vars(self._env).get(name)  # unlike a property's
            new = (old if is_own else old.detach().clone()).copy_(torch.as_tensor(value, dtype=old.dtype).detach())
        else:
            new = new.detach().to(old.device, copy=True)
        self._own_tensors[name] = new
        setattr(self._env, name, new)

    def _make_changes(self) -> None:
        for change in self.changes.since(self._changes_made):
            self._serve(change)

    def _replay(self, histories: Any, obs: Any, changes: list[Request]) -> str | None:
        if not isinstance(histories, Mapping):
            return "the envs had another env.manager.type"
        self.reset(range(self.num_envs))
        stepper = self._opened()
        tensors = Batch(state=stepper.state, score=stepper.score, length=stepper.length)
        if repr(to_arrays(tensors)) != repr(histories["tensors"]):
            return f"the states were {histories['tensors'].state}, and now they are {to_arrays(tensors.state)}"
        if len(histories["generators"][0]) != len(stepper.generators[0].get_state()):
            return "the envs have moved between a CPU and a GPU"
        tree_map(lambda place, saved: place.copy_(torch.as_tensor(saved)), tensors, histories["tensors"])
        for generator, state in zip(stepper.generators, histories["generators"], strict=True):
            generator.set_state(state)
        self._stacks = obs if self.description.stack else None
        return None

    @property
    def _name(self) -> str:
        return self.description.env_id or type(self._made()).__name__

    def _made(self) -> Any:
        if self._env is None:
            self._env = self._env_fn()
        return self._env

    def _opened(self) -> Stepper:
        if self._stepper is None:
            offered = check_functions(self._made(), self._device)
            if absent := [key for key in self.options.info_keys if key not in offered]:
                raise UsageError(
                    f"env.info_keys names {absent[0]!r}, but the transition_info of {self._name} has {offered}; "
                    "check the name, or return it there"
                )
            keys = [key for key in offered if key in self.options.info_keys or key == SUCCESS]
            self._stepper = Stepper(self._env, self.description, self.num_envs, keys, self._device)
            self._carried = Batch()
            self._first_obs = self.description.encode(np.zeros(1, self.description.record_type))
        return self._stepper

    def _started(self) -> Stepper:
        if not self._has_reset:
            raise UsageError("The envs have not started; call reset before step")
        return self._opened()

    def _rows(self, obs: Any) -> Array:
        return observation_rows(self.description.observation_space, obs, self.num_envs)

    def _refuse_values(self, steps: Batch, turn: int, index: int) -> None:
        reward = float(steps.reward[turn, index])
        fault = f"a reward of {reward}"
        if np.isfinite(reward):
            fault = "an observation with NaN, infinity, a value outside a discrete space or a mask that allows nothing"
        raise RunError(
            f"Env {index} of {self._name}, at step {self._steps + turn + 1}, returned {fault}, after the action "
            f"{to_arrays(steps.action[turn, index])} of the network. Fix the env's functions"
        )


def _cast(values: Array, example: Array) -> Array:
    return values.astype(example.dtype, copy=False)
