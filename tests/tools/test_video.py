import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest

import rlpipe
from rlpipe.cli import main
from tests.kit import settings
from tests.toys import Counter


class Painter(Counter):
    """Its frames, whose sides are odd, get redder with each step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, length=3, render_mode=None, fault=None, white=None):
        super().__init__(length)
        self.render_mode, self.fault, self.white = render_mode, fault, white

    def render(self):
        if self.fault == "pygame":
            raise gymnasium.error.DependencyNotInstalled("pygame is not installed")
        shape = {"grey": (15, 21), "growing": (15 + self.count, 21, 3)}.get(self.fault, (15, 21, 3))
        frame = np.resize(np.array([50 * self.count, 0, 0], np.uint8), shape)
        return frame if self.white is None else frame / 255 * self.white


gymnasium.register("Painter-v0", Painter, disable_env_checker=True)


@pytest.fixture(autouse=True)
def without_a_display():
    with patch.dict(os.environ):
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
            os.environ.pop(name, None)
        yield


def trained(env_id, **kwargs):
    overrides = {"env.env_id": env_id, "env.kwargs": kwargs, "policy.eval.evaluator.eval_freq": 0}
    if "Pong" in env_id:
        overrides |= {"policy.model.encoder_hidden_size_list": [4, 4, 4, 8], "policy.num_threads": 1}
    return str(rlpipe.train(settings("ppo", {**overrides, "env.manager.type": "base"}), steps=8, out="run").path)


def frames(path):
    stream = imageio_ffmpeg.read_frames(path)
    width, height = next(stream)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in stream])


@pytest.mark.parametrize("name", ["new folder/-a.mp4", "b.GIF"])
def test_a_video_has_each_frame_of_one_episode_of_the_env_as_it_was_configured(name):
    assert main(["eval", trained("Painter-v0", length=4), "--video", name]) == 0
    np.testing.assert_allclose(frames(name)[:, 5, 5], [[red, 0, 0] for red in (0, 50, 100, 150, 200)], atol=6)
    assert {str(path) for path in Path().iterdir()} == {"run", Path(name).parts[0]}


@pytest.mark.parametrize("white", [1, 255])
def test_frames_of_floats_give_the_same_picture(white):
    assert main(["eval", trained("Painter-v0", white=white), "--video", "a.mp4"]) == 0
    np.testing.assert_allclose(frames("a.mp4")[:, 5, 5], [[red, 0, 0] for red in (0, 50, 100, 150)], atol=6)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "name", "status", "message"),
    [
        ("Painter-v0", {}, "a.avi", 2, "ends in .mp4 or .gif"),
        ("Counter-v0", {}, "a.mp4", 2, "needs an env that takes render_mode='rgb_array'"),
        ("Painter-v0", {"fault": "grey"}, "a.mp4", 2, "[height, width, 3] array, not an array of (15, 21)"),
        ("Painter-v0", {"white": 65535}, "a.mp4", 2, "float64 values from 0 to 12850"),
        ("Painter-v0", {"fault": "growing"}, "a.gif", 1, "changed in shape"),
        ("Painter-v0", {"fault": "pygame"}, "a.mp4", 2, "pip install '.[video]'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_what_cannot_be_filmed_is_explained_and_an_older_file_stays(env_id, kwargs, name, status, message, capsys):
    Path(name).write_text("older")
    assert main(["eval", trained(env_id, **kwargs), "--video", name]) == status
    assert message in capsys.readouterr().err
    assert Path(name).read_text() == "older"
    assert {str(path) for path in Path().iterdir()} == {"run", name}


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("PongNoFrameskip-v4", {"max_num_frames_per_episode": 200}),
        ("InvertedPendulum-v5", {"max_episode_steps": 60, "width": 64, "height": 64}),
    ],
)
def test_real_envs_are_filmed_with_no_display_and_stdout_stays_json(env_id, kwargs):
    command = "eval", trained(env_id, **kwargs), "--episodes", "1", "--seed", "3", "--json", "--video", "a.mp4"
    done = subprocess.run([sys.executable, "-m", "rlpipe", *command], capture_output=True, text=True)
    if "MuJoCo cannot draw" in done.stderr:
        assert done.returncode == 2
        pytest.skip("this machine has neither EGL nor OSMesa")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    film = frames("a.mp4")
    assert len(film) == json.loads(done.stdout)["lengths"][0] + 1
    assert film[0].std() > 5 and not np.array_equal(film[0], film[-1])
