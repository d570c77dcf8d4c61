"""Run one env across episodes, tracking its return and action history. Used by the serial and subprocess managers."""

import copy
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.attributes import Request, mask_owner, owner_of
from rlpipe.envs.episode import Episode, Score
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.outcomes import as_number
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.statistics import running_statistics
from rlpipe.utils.errors import UsageError

EnvFactory = Callable[[], gymnasium.Env[Any, Any]]

MAX_HISTORY = 100_000
"""The longest episode, in steps, that is replayed on resume."""
_FLOATS = np.float64, np.float32


class EnvRunner:
    """Steps and resets one env, and records the current episode's actions so that a resume can replay them."""

    def __init__(self, factory: EnvFactory, options: EnvOptions) -> None:
        env = factory()
        adapter = env if isinstance(env, EnvAdapter) else EnvAdapter(env, obs_keys=options.obs_keys)
        self._adapter, self._options = adapter, options
        self.env, self.close, self.identity = adapter.env, adapter.close, adapter.identity
        self.adopt(adapter.description)
        game = getattr(self.env.unwrapped, "game", None)
        self._game = game if isinstance(game, Score) else None
        self._score, self._length = 0.0, 0
        self._origin: int | Mapping[str, Any] = 0  # the last full reset's seed, or the RNG state before it
        self._actions: list[Any] = []
        self._trace = array("d")  # for each reset and step since then, a checksum of the observation and the reward
        self._has_reset = False
        self._changes = 0  # the number of the last attribute change that it has made
        self.info: Mapping[str, Any] = {}
        """The `info` of the last `step` or `reset`."""

    def probe(self) -> EnvDescription:
        """Return the env's full description. This may reset the env, to see whether its info has an action mask."""
        options = self._options
        found = self.description.variant(options.obs_keys, options.channel_axis, options.state)
        found.set_frame_stack(options.frame_stack)
        if self._game is None and found.may_have_mask_in_info:
            in_info = masks.KEY in self._checked(self.env.reset(seed=0))[1]
            found.mask_from_method = not in_info and options.mask_method and mask_owner(self.env) is not None
            found.mask_in_info = in_info or found.mask_from_method
        found.running_statistics = running_statistics(self.env)
        return found

    def adopt(self, description: EnvDescription) -> None:
        """Use the description that `probe` found, in this env or in another of its manager."""
        self.description = description
        self._adapter.adopt(description)
        self._shape, self._dtype = description.raw_space.shape, description.raw_space.dtype  # None if it has parts
        self._row = np.zeros(1, description.record_type)
        self._plain_action = not records.is_composite(description.action_space)
        self._box_action = isinstance(description.action_space, gymnasium.spaces.Box)
        self._mask_owner = owner_of(self.env, masks.METHOD) if description.mask_from_method else None

    def serve(self, index: int, request: Request) -> Any:
        """Apply a get, set or call request to this env, whose index is `index`."""
        if request.after_reset and not self._has_reset:
            self.reset(0)
        self._changes = max(self._changes, request.number)
        return request.copy().apply(self.env) if request.is_for(index) else None

    def catch_up(self, index: int, changes: Sequence[Request]) -> None:
        """Apply the attribute changes that this env has missed."""
        for change in changes:
            if change.number > self._changes:
                self.serve(index, change)

    @property
    def between_lives(self) -> bool:
        """Whether an unseeded `reset` now would continue the same game after a lost life, rather than start anew."""
        return self._game is not None and self._game.goes_on

    def reset(self, seed: int | None = None) -> Any:
        self._score, self._length, self._has_reset = 0.0, 0, True
        if seed is not None or not self.between_lives:
            self._origin = self._random_state() if seed is None else seed
            self._actions, self._trace = [], array("d")
        obs, self.info = self._checked(self.env.reset(seed=seed))
        return self._observe(obs, 0.0, False, False)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, bool]:
        """Step once. If the last item is true, the caller copies the observation and then calls `reset`."""
        if len(self._actions) <= MAX_HISTORY:
            self._actions.append(action.copy() if type(action) is np.ndarray else action)  # the env may mutate it
        if not self._plain_action or (self._box_action and type(action) is not np.ndarray):
            action = self.description.unpack_action(action)
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        if type(reward) is not float:
            reward = float(reward) if type(reward) in _FLOATS else as_number(reward, "reward", self.description.name)
        try:
            terminated, truncated = bool(terminated), bool(truncated)
        except (ValueError, RuntimeError):  # an array or a tensor of several flags
            terminated = bool(as_number(terminated, "flag terminated", self.description.name))
            truncated = bool(as_number(truncated, "flag truncated", self.description.name))
        self._score += reward
        self._length += 1
        obs = self._observe(obs, reward, terminated, truncated)
        return obs, reward, terminated, truncated, terminated or truncated

    def keys_of_info(self) -> list[str]:
        return list(map(str, self.info or ()))

    def episode(self) -> Episode:
        """Return the episode that is under way or has just ended. Where lives are episodes, that is the whole game."""
        if self._game is None:
            return Episode(self._score, self._length, self._adapter.episode_info())
        return Episode(self._game.total, self._game.length, {})

    def is_replayable(self) -> bool:
        """False if the env or a wrapper has `replayable = False`, since its actions have effects outside it."""
        return bool(getattr(owner_of(self.env, "replayable"), "replayable", True))

    def history(self) -> dict[str, Any] | None:
        """Return what `replay` needs to restore this episode, or None if it is longer than `MAX_HISTORY` steps."""
        if len(self._actions) > MAX_HISTORY:
            return None
        actions = np.zeros(len(self._actions), self.description.action_type)
        for index, action in enumerate(self._actions):
            actions[index] = action
        return {
            "origin": self._origin,
            "actions": np.frombuffer(actions, np.uint8),
            "trace": np.array(self._trace),
            "outcome": self._outcome(),
        }

    def replay(self, history: dict[str, Any], index: int, changes: Sequence[Request]) -> Any:
        """Replay a history's actions and return the last observation, or None if the env diverged from it.

        No action is sent after an observation or a reward has differed. Each change is made where it was: its `step`
        counts back from the end of the history.
        """
        actions = np.frombuffer(bytearray(history["actions"]), self.description.action_type)
        pending = deque(changes)

        def change_up_to(step: int) -> None:
            while pending and pending[0].step <= step:
                self.catch_up(index, [pending.popleft()])

        change_up_to(-len(actions) - 1)
        if isinstance(history["origin"], int):
            obs = self.reset(history["origin"])
        elif history["origin"]["bit_generator"] == self._random_state()["bit_generator"]:
            self._set_random_state(history["origin"])
            obs = self.reset()
        else:
            return None
        for step, action in enumerate(actions, -len(actions)):
            if not self._follows(history["trace"]):
                return None
            change_up_to(step)
            obs, *_, over = self.step(action)
            if over and not self.between_lives:
                return None
            if over:
                obs = self.reset()
        obs = copy.deepcopy(obs)  # it may be the env's own array, which a last change could alter
        change_up_to(0)
        return obs if self._outcome() == history["outcome"] else None

    def _follows(self, trace: Array | None) -> bool:
        """Whether the last observation and reward are those of `trace`. A history without one is checked at its end."""
        end = len(self._trace)
        return trace is None or self._trace[-2:].tolist() == trace[end - 2 : end].tolist()

    def _observe(self, obs: Any, reward: float, terminated: bool, truncated: bool) -> Any:
        """Return `obs` in a form that a row can be assigned, and add it to the trace."""
        row, info = obs, self.info
        is_plain = type(obs) is np.ndarray and obs.shape == self._shape and obs.dtype == self._dtype
        if not is_plain or (info and masks.KEY in info):  # the common case skips the cost of `description.record`
            row = self._row
            row[0] = obs = self._record(obs, terminated, truncated)
        if len(self._actions) <= MAX_HISTORY:
            self._trace.append(zlib.crc32(row.tobytes()))
            self._trace.append(reward)
        return obs

    def _record(self, obs: Any, terminated: bool, truncated: bool) -> Any:
        info = self.info
        if self._mask_owner is not None and not terminated:
            info = {masks.KEY: getattr(self._mask_owner, masks.METHOD)()}
        return self.description.record(obs, info, terminated or truncated)

    def _random_state(self) -> Mapping[str, Any]:
        rng: Any = self.env.unwrapped.np_random  # dm_control's is a legacy RandomState
        return rng.bit_generator.state if isinstance(rng, np.random.Generator) else rng.get_state(legacy=False)

    def _set_random_state(self, state: Mapping[str, Any]) -> None:
        rng: Any = self.env.unwrapped.np_random
        if isinstance(rng, np.random.Generator):
            rng.bit_generator.state = state
        else:
            rng.set_state(state)

    def _checked(self, result: Any) -> tuple[Any, dict[str, Any]]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            name = self.description.name
            raise UsageError(f"The reset of {name} must return (observation, info), not {result!r:.80}")
        return result

    def _outcome(self) -> str:
        return repr((self._score, self._length, self._random_state()))
