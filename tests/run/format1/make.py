"""Store the runs of `cases.py`, as made by an earlier release. Runs that are already there are never made again.

    mkdir old && git archive d8fbe2b rlpipe configs | tar x -C old    # 0.2; for 0.1, which comes first, d496b2f
    PYTHONPATH=$PWD/old:$PWD python tests/run/format1/make.py

Each run gets an `expected.json`: what that release measured on it, and on a copy that it resumed.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch

import rlpipe
from rlpipe.run.tensorfile import read_tensors, write_tensors
from tests.run.format1 import cases


def record_dataset():
    env, rows = gymnasium.make("Pendulum-v1", max_episode_steps=20), []
    env.action_space.seed(0)
    for episode in range(3):
        observation, truncated = env.reset(seed=episode)[0], False
        while not truncated:
            action = env.action_space.sample()
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, terminated, truncated, following))
            observation = following
    names = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    np.savez(cases.DATASET, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


def anonymous(text):
    """Replace this machine's paths."""
    for path, name in ((sys.executable, "python"), (cases.HERE.parents[2], "/project"), (Path.cwd(), "/project")):
        text = text.replace(str(path), name)
    return text


def store(name, folder):
    cases.train(name)
    shutil.copytree(name, folder, ignore=shutil.ignore_patterns("tensorboard", ".lock"))
    for path in (folder / "config.yaml", folder / "origin.json"):
        path.write_text(anonymous(path.read_text()))
    for path in folder.rglob("*.safetensors"):
        tensors, header = read_tensors(path)
        if "index" in tensors:  # a snapshot's JSON
            text = anonymous(tensors["index"].numpy().tobytes().decode())
            tensors["index"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        write_tensors(path, tensors, json.loads(anonymous(json.dumps(header))))

    expected = {"stored": cases.behaviour(name)}
    cases.resume(name)
    expected["resumed"] = cases.behaviour(name) | cases.progress(name)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    release = rlpipe.__version__.removesuffix(".0")
    if not cases.DATASET.exists():
        record_dataset()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in cases.RELEASES[release]:
            if not (cases.HERE / release / name).exists():
                store(name, cases.HERE / release / name)
