"""Checking a `TorchEnv` before it is used: that its functions are pure, and return the right shapes and types."""

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rlpipe.envs.blame import raised_at
from rlpipe.envs.managers.formats import map_nested
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.actions import ActionCodec
from rlpipe.envs.spaces.records import Space
from rlpipe.envs.torch_env.functions import Functions, State, action_tensors, is_real
from rlpipe.utils.errors import UsageError

_COUNT = 11  # states, which is unlikely to be another of the env's sizes too
_DRAW = "pass generator=generator and device=generator.device to torch.rand, randn or randint"
_APART = "keep the first dimension apart, as with x.sum(1) and x.squeeze(1) for x.sum() and x.squeeze()"


def check_functions(env: Functions, device: torch.device) -> list[str]:
    """Take one step with random actions, and refuse whatever is amiss. Return the keys of the env's info."""
    name, limit = type(env).__name__, env.max_episode_steps
    if missing := [each for each in ("observation_space", "action_space") if not hasattr(env, each)]:
        raise UsageError(f"{name} has no {missing[0]}; set it in the class or in its __init__")
    if limit is not None and not (isinstance(limit, int | np.integer) and limit > 0):
        raise UsageError(f"{name}.max_episode_steps is {limit!r}; make it a whole number above 0, or None")
    generator = torch.Generator(device).manual_seed(0)

    state = (call := _Call(env, "initial", device))(_COUNT, generator)
    call.check_state(state)
    obs = (call := _Call(env, "observation", device))(state)
    call.check_observation(env.observation_space, obs)
    call.check_rows_apart(obs, state)

    action = _random_actions(env.action_space, obs, device)
    next_state = (call := _Call(env, "transition", device))(state, action, generator)
    call.check_state(next_state, like=state)
    call.check_draws_apart(state, action, generator)

    reward = (call := _Call(env, "reward", device))(state, action, next_state)
    call.check_tensor(reward, "a reward", ())
    call.check_rows_apart(reward, state, action, next_state)
    terminal = (call := _Call(env, "terminal", device))(next_state)
    call.check_tensor(terminal, "a result", (), torch.bool)
    call.check_rows_apart(terminal, next_state)

    info = (call := _Call(env, "transition_info", device))(state, action, next_state)
    if not isinstance(info, Mapping):
        call.refuse(f"returned a {type(info).__name__}", "return a dict of tensors")
    for key, value in info.items():
        call.check_tensor(value, f"an info[{key!r}]", ())
    return list(info)


class _Call:
    """One of an env's functions, with the checks on it."""

    def __init__(self, env: Functions, name: str, device: torch.device) -> None:
        self._env, self._name, self._device = env, f"{type(env).__name__}.{name}", device
        self._function: Callable[..., Any] = getattr(env, name)

    def __call__(self, *arguments: Any) -> Any:
        """Call it twice, and check that it is pure."""
        generators = [each for each in arguments if isinstance(each, torch.Generator)]
        states = [each.get_state() for each in generators]
        given = [each for each in arguments if not isinstance(each, torch.Generator)]
        before, attributes, others = _contents(given), _attributes(self._env), _global_generators(self._device)
        result = self._run(*arguments)

        if _global_generators(self._device) != others:
            self.refuse("draws from a global generator", _DRAW if generators else "draw in transition, into the state")
        if _contents(given) != before:
            self.refuse("changes its arguments", "make new tensors and a new dict, as with x = x + 1 or x.clone()")
        now = _attributes(self._env)
        if changed := [key for key in now if now[key] != attributes.get(key)]:
            self.refuse(f"changes self.{changed[0]}", f"keep what changes in the state, and for randomness {_DRAW}")
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if _contents(result) != _contents(self._run(*arguments)):
            self.refuse("gives another result for the same arguments", f"keep what changes in the state, and {_DRAW}")
        return result

    def refuse(self, fault: str, fix: str) -> NoReturn:
        raise UsageError(f"{self._name} {fault}; {fix}")

    def check_state(self, state: Any, like: State | None = None) -> None:
        if not isinstance(state, Mapping) or not state:
            self.refuse(f"returned {state!r:.60}", "return a dict of tensors, each [count, ...]")
        if like is not None and state.keys() != like.keys():
            self.refuse(f"returned the keys {list(state)}, but initial {list(like)}", "return every part of the state")
        for key, value in state.items():
            if like is None:
                self.check_tensor(value, f"a state[{key!r}]", tuple(np.shape(value)[1:]))
            else:
                self.check_tensor(value, f"a state[{key!r}]", tuple(like[key].shape[1:]), like[key].dtype)

    def check_observation(self, space: Space, obs: Any, part: str = "an observation") -> None:
        if not records.is_composite(space):
            self.check_tensor(obs, part, space.shape or ())
            if obs.is_floating_point() and not is_real(space):
                self.refuse(f"returned {part} of {obs.dtype}, but its space is {space}", "convert it with .long()")
            return
        for _, key, subspace in records.parts(space):
            if not (key in obs if isinstance(obs, Mapping) else isinstance(obs, tuple) and key in range(len(obs))):
                self.refuse(f"returned {part} without the part {key!r}", f"return the parts of {space}")
            self.check_observation(subspace, obs[key], f"{part}[{key!r}]")

    def check_tensor(self, value: Any, what: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        if not isinstance(value, Tensor):
            self.refuse(f"returned {what} that is a {type(value).__name__}", "return a torch tensor")
        if value.shape != (_COUNT, *shape):
            needed = ", ".join(map(str, ["count", *shape]))
            self.refuse(f"returned {what} of shape {list(value.shape)} for {_COUNT} states", f"make it [{needed}]")
        if dtype is not None and value.dtype != dtype:
            self.refuse(f"returned {what} of {value.dtype}", f"make it {dtype}")
        if value.device.type != self._device.type:
            self.refuse(f"returned {what} on {value.device}", "make tensors with device=generator.device")

    def check_rows_apart(self, result: Any, *arguments: Any) -> None:
        """Refuse a function in which one env's result depends on the others, as with a sum that lacks its `dim`."""
        alone = self._run(*map_nested(lambda each: each[-1:], arguments))
        for whole, part in zip(_tensors(result), _tensors(alone), strict=False):
            expected = whole[-1:].double()
            tolerance = 1e-4 * float(whole.double().nan_to_num().abs().max())
            if part.shape != expected.shape or ((part.double() - expected).abs() > tolerance).any():
                self.refuse("gives another result for a state alone than in a batch", _APART)

    def check_draws_apart(self, state: State, action: Any, generator: torch.Generator) -> None:
        """The same for `transition`. Its noise depends on the batch's size, so the other rows become the first."""
        copies = map_nested(lambda each: each[[0] * _COUNT], (state, action))
        first, second = (torch.Generator(self._device).set_state(generator.get_state()) for _ in range(2))
        results = self._run(state, action, first), self._run(*copies, second)
        if not first.get_state().equal(second.get_state()):  # how much it draws depends on the states
            return
        for key in state:
            among_others, among_copies = (each[key][0].double() for each in results)
            if not torch.allclose(among_others, among_copies, rtol=1e-4, atol=1e-6, equal_nan=True):
                self.refuse(f"gives a state[{key!r}] that depends on the other states in the batch", _APART)

    def _run(self, *arguments: Any) -> Any:
        try:
            with torch.no_grad():
                return self._function(*arguments)
        except Exception as error:
            shapes = map_nested(lambda x: list(x.shape) if isinstance(x, Tensor) else type(x).__name__, arguments)
            raise UsageError(
                f"{self._name} raised {error!r}{raised_at(error)}. It works on a batch, and was given {shapes}"
            ) from error


def _random_actions(space: Space, obs: Any, device: torch.device) -> Any:
    codec = ActionCodec(space)
    mask = obs.get(masks.KEY) if isinstance(obs, Mapping) and codec.choices else None
    allowed = None if mask is None else mask.reshape(_COUNT, -1).numpy(force=True) != 0
    values = records.unpack(space, codec.decode(codec.sample(_COUNT, np.random.default_rng(0), allowed)))
    return action_tensors(space, map_nested(lambda each: torch.tensor(each, device=device), values))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _attributes(env: Functions) -> dict[str, Any]:
    return {key: _contents(value) for key, value in vars(env).items()}


def _global_generators(device: torch.device) -> Any:
    own = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return _contents([torch.get_rng_state(), own, np.random.get_state(), hash(random.getstate())])


def _contents(value: Any) -> Any:
    """A copy of a value that can be compared with `==`. An object of an unknown kind counts as unchanged."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    if isinstance(value, Tensor):
        value = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Mapping):
        return [(key, _contents(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [_contents(each) for each in value]
    return repr(value) if isinstance(value, int | float | str | np.number) else type(value)
