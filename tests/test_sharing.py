"""What shared files hold, and what opening a file may run. The marker of code that has run is an empty folder."""

import enum
import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import build_parser, main
from rlpipe.cli.launch import launch_options
from rlpipe.config import compile_config, load_config
from rlpipe.config.dump import as_yaml
from rlpipe.config.stored import read_config
from rlpipe.config.trust import refuse_code
from rlpipe.framework.router.plan import LaunchOptions, plan
from rlpipe.run import Run
from rlpipe.run.tensorfile import read_tensors, write_tensors
from rlpipe.utils.dotted import assign

SECRET = "MARKER-not-a-real-key"
TINY = {
    "env": {"env_id": "CartPole-v1", "collector_env_num": 1, "evaluator_env_num": 1, "n_evaluator_episode": 1},
    "policy": {
        "type": "ppo",
        "tape": False,
        "collect": {"n_sample": 8},
        "learn": {"batch_size": 8, "epoch_per_collect": 1},
    },
}
MODULE = """
import os, gymnasium, torch
os.makedirs("marker", exist_ok=True)
def make(**kwargs): return gymnasium.make("CartPole-v1")
def encoder(shape, **kwargs): return torch.nn.Linear(shape[0], 4)
"""
seen = []


def remote(**kwargs):
    seen.append(kwargs)
    return gymnasium.make("CartPole-v1")


class Tracker:
    def __init__(self, token):
        seen.append(token)

    def start(self, run_id, path, config):
        Path("tracked").write_text(repr(config))

    def log(self, env_step, metrics): ...

    def finish(self, summary):
        Path("summarised").write_text(repr(summary))


def train(overrides=None, **options):
    return rlpipe.train(TINY, steps=8, overrides=overrides, **{"out": "run", **options})


def holders(text):
    return {path for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()}


@pytest.fixture(autouse=True)
def stranger(monkeypatch, tmp_path):
    """A module that can be imported but has not been, and leaves the marker when it is."""
    Path("stranger.py").write_text(MODULE)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    seen.clear()
    yield
    sys.modules.pop("stranger", None)


def forget_stranger():
    del sys.modules["stranger"]
    Path("marker").rmdir()


def become_another_user(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another").absolute()))


@pytest.fixture(scope="module")
def originals():
    return []


@pytest.fixture
def run(originals):
    """A copy of this user's run, which is trained once."""
    if not originals:
        originals.append(train(out="original").path)
    return Run(Path(shutil.copytree(originals[0], "copy")).absolute())


def edit(run, key, value):
    config = read_config(run)
    assign(config, key, value)
    run.config_path.write_text(as_yaml(config))


def edit_weights(run, key, value):
    for path in run.checkpoint_dir.iterdir():
        tensors, header = read_tensors(path)
        assign(header, key, value)
        write_tensors(path, tensors, header)


def test_no_secret_or_local_path_reaches_what_is_shared(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    spec = gymnasium.envs.registration.EnvSpec("Remote-v0", "tests.test_sharing:remote")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--token", SECRET])
    settings = {
        "env.kwargs": {"api_key": SECRET, "url": f"db://me:{SECRET}@host", "map": tmp_path / "map.txt"},
        "policy.model": {"encoder": "stranger:encoder", "encoder_kwargs": {"token": SECRET, "file": str(tmp_path)}},
        "trackers": [{"tests.test_sharing:Tracker": {"token": SECRET}}],
        "mine.password": SECRET,
    }
    run = train(settings, env=spec.id)
    rlpipe.collect(run, dataset="me/x-v0", episodes=1)
    assert SECRET in seen and seen[-1]["api_key"] == SECRET and Path("tracked").exists()
    private = {Path("run/config.yaml"), Path("run/origin.json"), *Path("run/snapshot").rglob("state.safetensors")}
    assert holders(SECRET) <= private and holders(str(tmp_path)) <= private
    assert {path.stat().st_mode & 0o777 for path in private} == {0o600}

    with pytest.raises(UsageError, match=r"encoder_kwargs\.token is <redacted>"):
        rlpipe.load_policy(shutil.copy(run.weights_path(), "alone.safetensors"))
    with pytest.raises(UsageError, match=r"env\.kwargs\.api_key is <redacted>"):
        compile_config({"policy": {"type": "bc", "dataset": "me/x-v0"}})


def test_the_error_of_a_failed_run_is_redacted():
    def fails(ctx):
        raise RuntimeError(f"{SECRET} was refused")

    with pytest.raises(RuntimeError):
        train({"mine.token": SECRET, "trackers": [{"tests.test_sharing:Tracker": {"token": 1}}]}, middleware=[fails])
    assert Run.open("run").summary["error"] == "RuntimeError: <redacted> was refused"
    assert Path("summarised") in holders("was refused") - holders(SECRET)


def test_a_variable_is_read_where_it_is_used_and_stored_as_written(monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    trackers = [{"tests.test_sharing:Tracker": {"token": "${env:KEY}"}}]
    run = train({"env.kwargs.login": "me ${env:KEY}", "trackers": trackers, "mine.key": "${env:KEY}"}, env=remote)
    assert {"login": f"me {SECRET}"} in seen and SECRET in seen and holders(SECRET) == set()
    assert compile_config(load_config(run.config_path)).mine.key == SECRET
    monkeypatch.setenv("KEY", "new")
    rlpipe.evaluate(run, episodes=1)
    assert seen[-1] == {"login": "me new"}
    monkeypatch.delenv("KEY")
    with pytest.raises(UsageError, match="variable KEY is not set"):
        rlpipe.evaluate(run)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.env_id", "os:mkdir"),
        ("env.env_id", "stranger:make"),
        ("env.env_id", "stranger:CartPole-v1"),
        ("env.env_id", "pettingzoo:stranger"),
        ("env.env_id", "pettingzoo:stranger:Team-v0"),
        ("env.eval_env_id", "stranger:make"),
        ("env.wrappers", ["stranger.make"]),
        ("env.wrappers", [{"RecordVideo": {"video_folder": "marker"}}]),
        ("env.kwargs.plugin", "os.mkdir"),
        ("env.kwargs.url", "${env:HOME}"),
        ("policy.type", "stranger:Agent"),
        ("policy.model.encoder", "stranger:encoder"),
        ("policy.learn.optimizer", "stranger:Adam"),
        ("recipe", "stranger:make"),
        ("trackers", ["stranger:Tracker"]),
        ("trackers", [{"mlflow": {"tracking_uri": "marker"}}]),
    ],
)
def test_an_altered_config_runs_nothing(run, key, value):
    edit(run, key, value)
    opens = [rlpipe.resume]
    if key.startswith("env."):
        opens += [rlpipe.evaluate, lambda run: rlpipe.collect(run, dataset="me/x-v0")]
    for each in opens:
        with pytest.raises(UsageError, match="--trust"):
            each(run)
    assert not Path("marker").exists()


@pytest.mark.parametrize("key", ["policy.type", "policy.learn.optimizer"])
def test_a_config_that_resumes_an_altered_run_takes_no_code_from_it(run, key):
    edit(run, key, "stranger:Thing")
    with pytest.raises(UsageError, match="--trust"):
        train(out=run.path, resume=True)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "stranger:Agent"},
        {"algorithm": "mine", "code": {"class": "stranger:Agent", "folders": {"stranger": "."}}},
        {"policy.model.encoder": "stranger:encoder"},
        {"policy.model.encoder": "os:mkdir"},
    ],
)
def test_altered_weights_run_nothing(run, changes, capsys):
    for key, value in changes.items():
        edit_weights(run, key, value)
    assert main(["export", str(run.path), "a.onnx"]) == 2 and "--trust" in capsys.readouterr().err
    if "policy.model.encoder" in changes:
        with pytest.raises(UsageError, match="--trust"):
            train(init_from=run)
    assert not Path("marker").exists()


def test_the_folders_of_an_altered_origin_are_not_searched(run):
    origin = json.loads(run.origin_path.read_text())
    run.origin_path.write_text(json.dumps({**origin, "code": {"class": None, "folders": {"absent": "theirs"}}}))
    rlpipe.evaluate(run, episodes=1)
    rlpipe.resume(run, steps=16)
    assert "theirs" not in sys.path


def test_own_code_opens_for_its_maker_and_for_others_only_with_trust(monkeypatch):
    run = train({"policy.model.encoder": "stranger:encoder"}, env="stranger:make")
    forget_stranger()
    edit(run, "policy.learn.learning_rate", 0.5)
    rlpipe.resume(run, steps=16)
    rlpipe.evaluate(run, episodes=1)
    forget_stranger()
    become_another_user(monkeypatch)
    assert main(["eval", "run"]) == main(["resume", "run"]) == 2 and not Path("marker").exists()
    assert (
        main(["eval", "run", "--episodes", "1", "--trust"]) == main(["resume", "run", "--steps", "24", "--trust"]) == 0
    )


def test_a_dataset_names_code_only_for_its_maker_or_with_trust(monkeypatch):
    pytest.importorskip("minari")
    folder = rlpipe.collect(env="stranger:make", dataset="me/x-v0", episodes=1)
    config = {"policy": {"type": "bc", "dataset": "me/x-v0"}}
    assert compile_config(config).env.env_id == "stranger:make"
    forget_stranger()
    become_another_user(monkeypatch)
    with pytest.raises(UsageError, match="--trust"):
        compile_config(config)
    assert not Path("marker").exists() and compile_config(config, trust=True).env.env_id == "stranger:make"

    forget_stranger()
    path = folder / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    spec = json.loads(metadata["env_spec"]) | {"entry_point": "stranger:make"}
    path.write_text(json.dumps({**metadata, "env_spec": json.dumps(spec)}))
    with pytest.raises(UsageError, match="stores no spaces"):
        compile_config(config)
    assert not Path("marker").exists()


def test_bundled_and_imported_classes_need_no_trust_but_only_in_their_place():
    wrappers = ["rlpipe.envs:ScaleImages", {"TimeLimit": {"max_episode_steps": 5}}]
    env = {"env_id": "gymnasium.envs.classic_control:CartPoleEnv", "wrappers": wrappers, "kwargs": {"on": "cuda:0"}}
    policy = {"learn": {"optimizer": "torch.optim:SGD"}, "model": {"encoder": "torch.nn:Identity"}}
    refuse_code({"env": env, "policy": policy, "trackers": [{"wandb": {"project": "a"}}]}, "A run")
    for env_id in ("torch.nn:Identity", "subprocess:Popen", "rlpipe.__main__:A-v0", b"os:mkdir"):
        with pytest.raises(UsageError, match="--trust"):
            refuse_code({"env": {"env_id": env_id}}, "A run")


def test_env_arguments_come_back_with_their_types():
    market = {"prices": np.float32([5, 7]), "map": Path("a.txt"), "size": (1, 2), "keys": 1}
    run = train({"env.kwargs": {"items": 5, "market": market}}, env=remote)
    rlpipe.evaluate(run, episodes=1)
    rlpipe.resume(run, steps=16)
    train({"env.kwargs": {"items": 5, "market": market}}, env=remote, resume=True)
    assert {repr(kwargs) for kwargs in seen} == {repr({"items": 5, "market": market})}


@pytest.mark.parametrize("value", [enum.IntEnum("Mode", "EASY").EASY, np.array(["a"]), [{1: 2}], len])
def test_an_env_argument_that_no_file_can_hold_is_refused_at_the_start(value):
    with pytest.raises(UsageError, match=r"env\.kwargs\.market\.mode.* config\.yaml cannot hold"):
        train({"env.kwargs.market.mode": value}, env=remote)
    assert not Path("run").exists()


@pytest.mark.parametrize(("flags", "encrypts"), [([], True), (["--encrypt"], True), (["--no-encrypt"], False)])
def test_tcp_is_encrypted_by_default(flags, encrypts):
    args = build_parser().parse_args(["launch", "--main", "a.b", "--protocol", "tcp", *flags])
    assert plan(LaunchOptions.parse(launch_options(args)), Path())[0].encrypt is encrypts
