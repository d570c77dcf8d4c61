"""Record a video of an evaluation episode, without needing a display."""

import ctypes.util
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.callables import FactoryId, takes
from rlpipe.envs.factory import in_this_process, make_env, with_callable
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.serial import SerialEnvManager
from rlpipe.envs.options import options_of
from rlpipe.envs.settings import EnvSettings
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.lazy import missing_extra, require

_FORMATS = {
    # Video players need an even width and height, and 4:2:0 chroma subsampling.
    ".mp4": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-movflags", "+faststart"],
    # Browsers slow a GIF of over 50 frames a second to 10. A palette per frame avoids buffering frames.
    ".gif": ["-vf", "fps='min(source_fps,50)',split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"],
}
_OVERSHOOT = 0.25  # the share of its range by which a frame may stray, as after resampling; it is clipped


class Video:
    """Streams frames to an .mp4 or .gif file, which appears only when the `with` block exits without an error."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if self.path.suffix.lower() not in _FORMATS:
            raise UsageError(f"Cannot write a video to {path}; use a name that ends in {' or '.join(_FORMATS)}")
        self._program = require("imageio_ffmpeg", "video").get_ffmpeg_exe()
        self._ffmpeg: subprocess.Popen[bytes] | None = None
        self._stack = ExitStack()
        self._white = 1.0
        _draw_offscreen()  # before any env has imported pygame or MuJoCo

    def __enter__(self) -> "Video":
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=self.path.parent)))
        self._draft = self._scratch.absolute() / f"video{self.path.suffix.lower()}"
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            if self._ffmpeg:
                self._ffmpeg.communicate()
                if not failure:
                    if self._ffmpeg.returncode:
                        raise RunError(f"ffmpeg could not write {self.path}: {(self._scratch / 'log').read_text()}")
                    self._draft.replace(self.path)

    def add(self, frame: Any, rate: float) -> None:
        frame = self._pixels(frame)
        if self._ffmpeg is None:
            self._shape = height, width, _ = frame.shape
            source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {rate} -i -".split()
            command = [self._program, "-loglevel", "error", *source, *_FORMATS[self._draft.suffix], self._draft]
            with (self._scratch / "log").open("wb") as errors:
                self._ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors)
        if frame.shape != self._shape:
            raise RunError(f"The env's frames changed in shape from {self._shape} to {frame.shape}; keep to one size")
        assert self._ffmpeg.stdin
        with suppress(BrokenPipeError):  # ffmpeg has exited, and `__exit__` reports its log
            self._ffmpeg.stdin.write(frame.tobytes())

    def _pixels(self, frame: Any) -> Any:
        """Convert to uint8. Floats count as 0 to 1 until a frame is brighter, and as 0 to 255 from then on."""
        if frame.dtype == np.uint8:
            return frame
        low, high = float(frame.min()), float(frame.max())
        if frame.dtype.kind in "iu" or high > 1 + _OVERSHOOT:
            self._white = 255.0
        if not -_OVERSHOOT <= low / self._white <= high / self._white <= 1 + _OVERSHOOT:
            raise UsageError(
                f"The env's render() returned {frame.dtype} values from {low:g} to {high:g}; "
                "a video needs 0 to 255, or floats from 0 to 1"
            )
        return (frame.astype(np.float32) * (255 / self._white)).round().clip(0, 255).astype(np.uint8)


class _VideoRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records the env's first episode."""

    def __init__(self, env: gymnasium.Env[Any, Any], video: Video) -> None:
        super().__init__(env)
        self._video, self._over = video, False

    def step(self, action: Any) -> Any:
        self._add_frame()  # not in `reset`, which a manager may call several times before the first step
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            self._add_frame()
            self._over = True
        return obs, reward, terminated, truncated, info

    def _add_frame(self) -> None:
        if not self._over:
            self._video.add(_render(self.env), self.metadata.get("render_fps") or 30)


@contextmanager
def filmed_env(settings: EnvSettings, video: Video) -> Iterator[EnvManager]:
    """A manager of one env, whose first episode goes to `video`."""
    env_id, kwargs = with_callable(in_this_process(settings)).env_id, dict(settings.kwargs)
    if not isinstance(env_id, FactoryId) or takes(env_id.factory, "render_mode"):
        kwargs["render_mode"] = "rgb_array"
    try:
        env = make_env(settings.model_copy(update={"kwargs": kwargs, "is_train": False})).env
    except UsageError as error:
        raise UsageError(f"A video needs an env that takes render_mode='rgb_array'. {error}") from None
    if hasattr(env.unwrapped, "mujoco_renderer"):
        _check_opengl()
    filmed, options = _VideoRecorder(env, video), replace(options_of(settings), info_keys={})
    with video, closing(SerialEnvManager([lambda: filmed], options=options)) as envs:
        yield envs


def _draw_offscreen() -> None:
    defaults = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        defaults["MUJOCO_GL"] = "osmesa" if _has_only_osmesa() else "egl"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _has_only_osmesa() -> bool:
    return bool(ctypes.util.find_library("OSMesa")) and not ctypes.util.find_library("EGL")


def _check_opengl() -> None:
    """Check that MuJoCo can render offscreen. Gymnasium's own error is obscure, and repeats in a destructor."""
    backend = os.environ.get("MUJOCO_GL")
    try:
        if backend in ("egl", "osmesa"):
            importlib.import_module(f"mujoco.{backend}").GLContext(1, 1).free()
    except Exception as error:
        raise UsageError(
            f"MuJoCo cannot draw with MUJOCO_GL={backend} ({error}). Without a display it needs EGL or OSMesa; "
            "on Debian, install libegl1 and libgl1-mesa-dri"
        ) from None


def _render(env: gymnasium.Env[Any, Any]) -> Any:
    try:
        frame: Any = env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise (missing_extra("pygame", "video") if "pygame" in str(error) else UsageError(str(error))) from None
    if np.shape(frame)[2:] != (3,):
        found = f"an array of {frame.shape}" if isinstance(frame, np.ndarray) else repr(type(frame).__name__)
        raise UsageError(f"A video needs the env's render() to return a [height, width, 3] array, not {found}")
    return np.asarray(frame)
