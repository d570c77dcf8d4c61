"""The libraries that we compare with, each installed on first use in a venv of its own under .peers/."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path


def ours(name: str) -> str:
    """A requirement for the version of a package that rlpipe runs with here."""
    return f"{name}=={version(name).partition('+')[0]}"


SHARED = [ours("torch"), ours("gymnasium")]
ATARI = ["ale-py", "opencv-python-headless"]
PACKAGES = {
    "sb3": [*SHARED, "stable-baselines3", "gymnasium-robotics", *ATARI],
    "sbx": [*SHARED, "sbx-rl"],
    "tianshou": [*SHARED, "tianshou>=2", *ATARI],
    "d3rlpy": [ours("torch"), "d3rlpy"],  # it pins its own Gymnasium, and steps no env
    "rejax": ["rejax"],
    "rltools": ["rltools", "gymnasium", "mkl", "mkl-include"],
}
WITHOUT_DEPENDENCIES = {"rejax": ["gymnax==0.0.9"]}  # its bounds would bring an old JAX


def peer_python(peer: str) -> Path:
    venv = (Path(__file__).resolve().parents[1] / ".peers" / peer).resolve()
    if not (venv / "installed").exists():
        print(f"Installing {peer} in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = [venv / "bin/pip", "install", "--quiet"]
        subprocess.run([*install, *PACKAGES[peer]], check=True)
        if peer in WITHOUT_DEPENDENCIES:
            subprocess.run([*install, "--no-deps", *WITHOUT_DEPENDENCIES[peer]], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"
