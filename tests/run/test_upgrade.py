"""Stored configs are converted whole, and a resumed run keeps its own settings."""

import copy
import itertools
import json
import logging
import os
import shutil
from pathlib import Path

import pytest

import rlpipe
from rlpipe.cli import main
from rlpipe.config import compile_config, load_config
from rlpipe.config.stored import read_config
from rlpipe.policy import PPOPolicy
from rlpipe.run import Run
from rlpipe.run.origin import Origin, TrainCall
from rlpipe.run.tensorfile import FORMAT, read_tensors
from rlpipe.run.upgrade import OLDEST_FORMAT, upgrade_config
from rlpipe.utils.plain import flattened
from rlpipe.utils.settings import Fraction
from tests.run.format1 import cases

EVERY_RUN = sorted(path.parent.relative_to(cases.HERE).as_posix() for path in cases.HERE.rglob("config.yaml"))


def copied(stored, name="run"):
    return Run.open(shutil.copytree(cases.HERE / stored, name))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("stored", EVERY_RUN)
def test_a_converted_config_has_todays_keys_and_no_others(stored, caplog):
    """A key that is added, renamed or removed needs its conversion."""
    run = Run.open(cases.HERE / stored)
    config = read_config(run)
    compiled = flattened(compile_config(config))
    assert {key: value for key, value in flattened(config).items() if value is not None or key in compiled} == compiled
    assert flattened(Origin.read(run).config) == flattened(config)
    assert warnings(caplog) == []


@pytest.mark.parametrize("stored", EVERY_RUN)
def test_converting_a_config_again_changes_nothing(stored):
    once = read_config(Run.open(cases.HERE / stored))
    twice = copy.deepcopy(once)
    upgrade_config(twice, OLDEST_FORMAT)
    assert twice == once


def test_the_call_of_train_is_read_from_either_release():
    calls = [Origin.read(Run(cases.HERE / each)).train for each in ("0.1/collectors", "0.2/curriculum", "0.1/script")]
    assert calls == [TrainCall(collectors=1), TrainCall(needs=["middleware"]), None]


def test_a_resume_writes_the_present_format_and_leaves_the_other_slot_alone():
    run = rlpipe.resume(copied("0.2/ppo"), steps=cases.MORE_STEPS)
    files = run.weights_path("last"), *sorted(run.snapshot_dir.rglob("state.safetensors"))
    assert [read_tensors(path)[1]["format"] for path in files] == [FORMAT, 1, FORMAT]
    assert json.loads(run.origin_path.read_text())["format"] == FORMAT == 2


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["0.1/priorities", "0.2/ppo"])
def test_the_first_resume_of_an_older_run_may_be_killed_at_any_write(stored, monkeypatch):
    """Every file is renamed into place, so stopping all renames from the nth on leaves each mixed folder in turn."""
    expected = json.loads((cases.HERE / stored / "expected.json").read_text())["resumed"]["last weights"]
    rename = os.replace
    for allowed in itertools.count():
        run, renames = copied(stored, f"run{allowed}"), itertools.count()

        def dying(source, target, allowed=allowed, renames=renames):
            if next(renames) >= allowed:
                raise Killed
            rename(source, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "replace", dying)
                rlpipe.resume(run, steps=cases.STEPS + 32)
            break
        except Killed:
            rlpipe.resume(run, steps=cases.MORE_STEPS)
        weights = rlpipe.load_policy(run, checkpoint="last").policy.weights().values()
        assert sum(each.double().abs().sum().item() for each in weights) == pytest.approx(expected, rel=1e-4), allowed
    assert allowed >= 5  # the config, the origin, the weights, the snapshot and the summary


def test_training_from_an_older_runs_config_repeats_its_settings(caplog):
    assert main(["train", str(cases.HERE / "ppo" / "config.yaml"), "--steps", "32", "--out", "new"]) == 0
    config = load_config("new/config.yaml")
    assert (config.policy.learn.kl_guard, config.env.channel_axis) == (None, "shorter")
    assert warnings(caplog) == []


def test_a_copy_of_an_older_runs_config_trains_as_that_run_did(caplog):
    shutil.copy(cases.HERE / "0.2" / "mappo" / "config.yaml", "mine.yaml")
    run = rlpipe.train("mine.yaml", steps=32, out="mappo")
    assert run.summary["env_step"] == 32
    stored = flattened(read_config(Run(cases.HERE / "0.2" / "mappo")))
    assert flattened(read_config(run)).items() <= (stored | {"max_env_step": 32}).items()
    assert warnings(caplog) == []


def test_a_users_file_that_is_named_config_yaml_is_not_taken_for_an_older_runs():
    Path("config.yaml").write_text("env: {env_id: CartPole-v1}\npolicy: {type: ppo, collect: {n_sample: 64}}")
    assert read_config(rlpipe.train("config.yaml", steps=64, out="run"))["env"]["channel_axis"] == "auto"


def test_a_repeated_command_keeps_what_the_older_release_did():
    """0.1 had no KL guard, and ignored `optimizer`."""
    run = copied("ppo")
    run.config_path.write_text(run.config_path.read_text().replace("  learn:\n", "  learn:\n    optimizer: radam\n"))
    shutil.copy(run.config_path, "mine.yaml")
    rlpipe.train("mine.yaml", out=run.path, resume=True, steps=208)
    learn = read_config(run)["policy"]["learn"]
    assert (learn["kl_guard"], learn["optimizer"]) == (None, "adam")
    rlpipe.train(cases.config("ppo"), out=run.path, resume=True, steps=240, overrides={"policy.reward_norm": False})
    assert read_config(run)["policy"]["learn"]["kl_guard"] is None  # though the folder now has the present format


def release_with(decay):
    """An algorithm whose default changes between two of its releases."""

    class Settings(PPOPolicy.Settings):
        entropy_decay: Fraction = decay

    return Settings


class Decaying(PPOPolicy):
    Settings = release_with(0.9)


DECAYING = {"policy.type": f"{__name__}:Decaying", "exp_name": "run"}


@pytest.mark.parametrize("variable", ["run", "auto"])
def test_a_new_default_applies_to_new_runs_only(variable, monkeypatch, caplog):
    config = load_config(cases.config("ppo"), DECAYING)
    rlpipe.train(config, steps=32, out="run")
    monkeypatch.setattr(Decaying, "Settings", release_with(0.5))
    assert compile_config(config).policy.entropy_decay == 0.5

    caplog.set_level(logging.INFO)
    resumed = rlpipe.train(config, steps=64, out="run", resume=True)
    assert read_config(resumed)["policy"]["entropy_decay"] == 0.9
    assert "policy.entropy_decay stays 0.9, as in the run; the default is 0.5" in caplog.messages

    monkeypatch.setenv("RLPIPE_RESUME", variable)  # as for a script
    assert compile_config(config).policy.entropy_decay == 0.9
    assert compile_config(load_config(config, {"policy.entropy_decay": 0.7})).policy.entropy_decay == 0.7


def test_leaving_out_a_key_that_is_unset_by_default_turns_it_off():
    config = cases.config("priorities")
    first = rlpipe.train(
        config, steps=64, out="run", overrides={"env.stop_value": 1, "env.kwargs.sutton_barto_reward": False}
    )
    assert first.summary["status"] == "solved"
    run = rlpipe.train(config, steps=64, out="run", resume=True)
    assert (run.summary["status"], read_config(run)["env"]["kwargs"]) == ("finished", {})
