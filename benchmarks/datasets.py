"""The time and the memory that loading a million transitions takes, from each kind of dataset."""

import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

ROWS, LENGTH = 1_000_000, 1000


def made_up_rows(count: int) -> dict[str, np.ndarray]:
    """Of HalfCheetah's sizes, in episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    states = rng.standard_normal((count // LENGTH, LENGTH + 1, 17), np.float32)
    return {
        "observations": states[:, :-1].reshape(count, 17),
        "next_observations": states[:, 1:].reshape(count, 17),
        "actions": rng.uniform(-1, 1, (count, 6)).astype(np.float32),
        "rewards": rng.standard_normal(count, np.float32),
        "terminals": np.zeros(count, bool),
        "timeouts": np.arange(count) % LENGTH == LENGTH - 1,
    }


def write() -> None:
    import h5py
    from gymnasium.spaces import Box

    from rlpipe.data.datasets.minari import write_dataset

    columns = made_up_rows(ROWS)
    np.savez("data.npz", **columns)
    with h5py.File("data.hdf5", "w") as file:
        file.update(columns)
    parts = [{name: x[start : start + LENGTH] for name, x in columns.items()} for start in range(0, ROWS, LENGTH)]
    episodes = (
        {"observations": np.vstack([x["observations"], x["next_observations"][-1]]), "actions": x["actions"]}
        | {"rewards": x["rewards"], "terminations": x["terminals"], "truncations": x["timeouts"]}
        for x in parts
    )
    write_dataset("data-v0", episodes, (Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,))), {}, None, "")
    stored = sum(column.nbytes for column in columns.values())
    once = stored - columns["next_observations"].nbytes
    print(f"The columns take {stored / 1e6:.0f} MB, or {once / 1e6:.0f} MB with each observation once")


def load(name: str) -> None:
    import h5py  # noqa: F401 (so that its code does not count as data)
    import minari  # noqa: F401

    from rlpipe.config import compile_config
    from rlpipe.framework import task
    from rlpipe.framework.middleware import dataset_loader
    from rlpipe.policy import BCPolicy

    policy = BCPolicy({"dataset": name, "model": {"obs_shape": 17, "action_shape": 6, "action_space": "continuous"}})
    cfg = {"policy": {"type": "bc", "dataset": name, "max_updates": 1}}
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with task.start():
        task.use(dataset_loader(compile_config(cfg), policy)).run(max_step=1)
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6
    print(f"{name}: {time.perf_counter() - began:.1f} s, and {added:.0f} MB more at the peak")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write() if sys.argv[1] == "write" else load(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            variables = {**os.environ, "MINARI_DATASETS_PATH": scratch}
            for step in ("write", "data.npz", "data.hdf5", "data-v0"):  # each in a process with a peak of its own
                subprocess.run([sys.executable, __file__, step], cwd=scratch, env=variables, check=True)
