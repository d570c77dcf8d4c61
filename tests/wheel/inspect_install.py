"""What `run` checks from inside the new venv, once it has trained `alone` and `job` there."""

import io
import sys
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path

import rlpipe
from rlpipe.cli import main
from rlpipe.run import Run

OF_EXTRAS = (
    "ale_py cv2 Box2D mujoco onnx onnxscript matplotlib imageio_ffmpeg pygame gym ditk pytest optuna wandb mlflow"
    " minari h5py pandas pyarrow"
)
NEEDS = {
    "train pong_ppo": "atari",
    "train lunarlander_ppo": "box2d",
    "train hopper_ppo": "mujoco",
    "export alone policy.onnx": "onnx",
    "sweep cartpole_ppo --search policy.learn.batch_size=32,64 --out sweep": "search",
    "train cartpole_ppo --set trackers=[mlflow]": "mlflow",
    "report alone": "report",
    "train spread_mappo": "pettingzoo",
    "collect alone --dataset me/cartpole-v0": "data",
    "eval alone --video film.mp4": "video",
}


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


checkout, package = Path(sys.argv[1]), Path(rlpipe.__file__).parent
assert package.is_relative_to(sys.prefix), f"rlpipe comes from {package}"

shipped = files(package)
wanted = files(checkout / "rlpipe") | {f"config/presets/{name}" for name in files(checkout / "configs")}
assert shipped == wanted, f"missing: {wanted - shipped}; stray: {shipped - wanted}"
assert {"py.typed", "compute/capture/prelude.hpp", "config/presets/cartpole_ppo.yaml"} <= shipped

assert Run.open("alone").summary["env_step"] == 2048
assert Run.open("job").summary["transitions_consumed"] == 4096

present = [name for name in OF_EXTRAS.split() if find_spec(name)]
assert not present, f"a base install has {present}"
for command, extra in NEEDS.items():
    with redirect_stderr(io.StringIO()) as message:
        status = main(command.split())
    assert status == 2 and f"pip install '.[{extra}]'" in message.getvalue(), (command, status, message.getvalue())
