"""Atari games with the standard preprocessing (Mnih et al., 2015; Machado et al., 2018)."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.envs.callables import FactoryId
from rlpipe.envs.episode import Score
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import UsageError
from rlpipe.utils.lazy import require
from rlpipe.utils.machine import usable_cores

FRAME_SKIP, FRAME_STACK, SCREEN_SIZE = 4, 4, 84

_ATARI_ID = re.compile(r"ale_py:.*|ALE/.*|\w+NoFrameskip-v[04]")
PLAIN_ID = re.compile(r"\w+-v[04]")
"""The form of ids such as `Pong-v4`, which other envs have too."""


def is_atari(settings: EnvSettings) -> bool:
    """Whether the id is an Atari id, such as `ALE/Pong-v5`, `PongNoFrameskip-v4` or `Pong-v4`. Works without ale-py."""
    env_id = settings.env_id or ""
    if isinstance(env_id, FactoryId):
        return False
    return bool(_ATARI_ID.fullmatch(env_id)) or is_plain_atari_id(env_id)


def is_plain_atari_id(env_id: str) -> bool:
    """Whether it is an id such as `Pong-v4`, which only the registry can tell from another env's."""
    if _ATARI_ID.fullmatch(env_id) or not PLAIN_ID.fullmatch(env_id):
        return False
    if env_id not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # which registers its ids
    return env_id in gymnasium.registry and str(gymnasium.registry[env_id].entry_point).startswith("ale_py")


class AtariEnv(gymnasium.Env[Array, Any]):
    """An Atari game with frame skip, max-pooling, 84x84 greyscale frames and frame stacking.

    `cfg` is the config's `env` section. The frames match Gymnasium's `AtariPreprocessing` and `FrameStackObservation`.
    Driving the emulator directly avoids the colour screen and the info that they build for every skipped frame.

    With `is_train`, rewards are clipped to their sign and a lost life ends the episode (episodic life); an unseeded
    `reset` then continues the same game. `game` always holds the unclipped score of the whole game.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}  # noqa: RUF012
    """Gymnasium's metadata: the render modes and the frame rate."""
    render_mode = "rgb_array"
    """Always `rgb_array`."""

    def __init__(self, cfg: Mapping[str, Any] | EnvSettings) -> None:
        self.settings = settings = EnvSettings.parse(cfg, "env")
        self._cv2 = require("cv2", "atari")
        self._console = _make_console(settings)
        self._ale, self.spec = self._console.ale, self._console.spec
        full = self.spec is not None and self.spec.kwargs.get("full_action_space")
        self._actions = self._ale.getLegalActionSet() if full else self._ale.getMinimalActionSet()
        self._fire = next((a for a in self._actions if a.name == "FIRE" and settings.auto_fire), None)
        shape = (settings.frame_stack or FRAME_STACK, SCREEN_SIZE, SCREEN_SIZE)
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = spaces.Discrete(len(self._actions))
        self._last, self._before_last = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._stack, self._lives = np.zeros(shape, np.uint8), 0
        self.game, self._max_steps = Score(), _max_steps(settings)
        self._start = None
        if not self._ale.getFloat("repeat_action_probability"):
            # Without sticky actions, restoring this state leaves `np_random` as the only randomness, with no ROM
            # reload. Gymnasium resets the console in place, so a few games, such as Q*bert, depend on the last game.
            self._ale.reset_game()
            self._start = self._ale.cloneState(include_rng=True)
            self._start_screen = self._ale.getScreenGrayscale()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start a new game, or continue the current one after a lost life if `seed` is None."""
        if seed is not None or not self.game.goes_on:
            self._new_game(seed)
        self.game.goes_on = False
        self._stack = np.repeat(self._stack[-1:], len(self._stack), axis=0)
        return self._stack, {"lives": self._lives}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Repeat `action` for four frames, and return Gymnasium's five values. `info` has `lives`."""
        ale, game = self._ale, self.game
        reward = self._hold(self._actions[action])
        lives = ale.lives()
        lost_life, self._lives = lives < self._lives, lives
        if lost_life and self._fire is not None and not ale.game_over():
            reward += self._hold(self._fire)
        self._push_frame()
        game.total += reward
        game.length += 1
        terminated = ale.game_over(with_truncation=False)
        truncated = ale.game_truncated() or game.length == self._max_steps
        if self.settings.is_train:
            game.goes_on = lost_life and not (terminated or truncated)
            reward = max(-1, min(1, reward))  # scores are whole numbers, so this is the sign
            terminated = terminated or lost_life
        return self._stack, float(reward), terminated, truncated, {"lives": lives}

    def render(self) -> Any:
        """The current screen, as a full-size RGB array."""
        return self._ale.getScreenRGB()

    def _new_game(self, seed: int | None) -> None:
        ale = self._ale
        if seed is None and self._start is None:  # seed sticky actions from `np_random`, so a resume repeats them
            seed = int(self.np_random.integers(2**31))
        if seed is not None:
            self._console.seed_game(seed)
            self.np_random = self._console.np_random
            if self._start is None:
                self._console.load_game()  # only this seeds the sticky actions
        self._restart()
        noops = self.np_random.integers(1, self.settings.noop_max + 1) if self.settings.noop_max else 0
        for _ in range(noops):
            ale.act(self._actions[0])
            ale.getScreenGrayscale(self._last)
            if ale.game_over():
                self._restart()
        self._before_last.fill(0)
        self.game.total = 0.0 if self._fire is None else float(self._hold(self._fire))
        self.game.length = 0
        self._lives = ale.lives()
        self._push_frame()

    def _restart(self) -> None:
        if self._start is None:
            self._ale.reset_game()
            self._ale.getScreenGrayscale(self._last)
        else:
            self._ale.restoreState(self._start)
            self._last[:] = self._start_screen  # an emulator state does not include the screen

    def _hold(self, action: Any) -> int:
        """Repeat `action` for `FRAME_SKIP` frames, or until the game is over, and return the summed reward."""
        ale, points = self._ale, 0
        for frame in range(1, FRAME_SKIP + 1):
            points += ale.act(action)
            if ale.game_over():
                break
            if frame >= FRAME_SKIP - 1:  # only the last two frames are max-pooled
                ale.getScreenGrayscale(self._last if frame == FRAME_SKIP else self._before_last)
        return points

    def _push_frame(self) -> None:
        """Max-pool, resize and append the newest frame. The stack is a new array: the caller may keep the old one."""
        np.maximum(self._last, self._before_last, out=self._last)
        stack = np.empty_like(self._stack)
        stack[:-1] = self._stack[1:]
        self._cv2.resize(self._last, (SCREEN_SIZE, SCREEN_SIZE), stack[-1], interpolation=self._cv2.INTER_AREA)
        self._stack = stack


def make_vector_atari(settings: EnvSettings, count: int) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
    """Make ale-py's C++ vector env, with the id's sticky actions and preprocessing as close to `AtariEnv` as it can."""
    spec = _make_console(settings).spec
    kwargs = {**spec.kwargs, "frameskip": FRAME_SKIP}
    if steps := _max_steps(settings):
        frames = kwargs.get("max_num_frames_per_episode") or steps * FRAME_SKIP
        kwargs["max_num_frames_per_episode"] = min(frames, steps * FRAME_SKIP)
    try:
        env: gymnasium.vector.VectorEnv[Any, Any, Any] = require("ale_py", "atari").AtariVectorEnv(
            num_envs=count,
            **{"num_threads": min(count, usable_cores()), **kwargs},
            autoreset_mode="SameStep",
            stack_num=settings.frame_stack or FRAME_STACK,
            noop_max=settings.noop_max,
            use_fire_reset=settings.auto_fire,
            reward_clipping=False,  # the manager clips, after it has counted the score
            life_loss_info=settings.is_train,  # its `episodic_life` would restart the whole game at each life
        )
    except TypeError as error:
        raise UsageError(f"Atari's vector env does not take env.kwargs {settings.kwargs}: {error}") from None
    env.spec = spec
    return env


def _max_steps(settings: EnvSettings) -> int | None:
    """The limit on a game's steps. Gymnasium applies it with a wrapper, which `_make_console` strips."""
    steps = settings.kwargs.get("max_episode_steps")
    return None if steps == -1 else steps


def _make_console(settings: EnvSettings) -> Any:
    """Make ale-py's unwrapped env, which knows each id's ROM, mode and sticky actions."""
    ale_py = require("ale_py", "atari")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if fixed := sorted(settings.kwargs.keys() & {"frameskip", "obs_type", "continuous", "sound_obs"}):
        raise UsageError(f"AtariEnv's preprocessing decides env.kwargs.{fixed[0]}; remove it, or make the env yourself")
    try:
        console = gymnasium.make(settings.env_id or "", **settings.kwargs).unwrapped
    except gymnasium.error.Error as error:
        raise UsageError(
            f"env.env_id is {settings.env_id!r}, but AtariEnv needs a game such as PongNoFrameskip-v4: {error}"
        ) from None
    except TypeError as error:
        raise UsageError(f"{settings.env_id} does not take env.kwargs {settings.kwargs}: {error}") from None
    if not isinstance(console, ale_py.AtariEnv):
        raise UsageError(f"{settings.env_id} is not an Atari game; use gymnasium.make for it, not AtariEnv")
    return console
