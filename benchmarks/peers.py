"""The libraries that we compare with, each installed on first use in a venv of its own under .peers/."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ATARI = ["ale-py", "opencv-python-headless"]
PACKAGES = {
    "sb3": ["stable-baselines3", "gymnasium-robotics", *ATARI],
    "sbx": ["sbx-rl"],
    "tianshou": ["tianshou>=2", *ATARI],
    "d3rlpy": ["d3rlpy"],
}


def peer_python(peer: str) -> Path:
    venv = Path(__file__).resolve().parents[1] / ".peers" / peer
    if not (venv / "installed").exists():
        print(f"Installing {peer} in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        shared = ["torch"] if peer == "d3rlpy" else ["torch", "gymnasium"]  # it pins its own, and steps no env
        same = [f"{name}=={version(name).partition('+')[0]}" for name in shared]
        subprocess.run([venv / "bin/pip", "install", "--quiet", *same, *PACKAGES[peer]], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"
