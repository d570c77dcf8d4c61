"""Stored configs are converted whole, and a resumed run keeps its own settings."""

import copy
import itertools
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlpipe
from rlpipe.cli import main
from rlpipe.config import compile_config, load_config
from rlpipe.config.stored import read_config
from rlpipe.envs import Episode
from rlpipe.policy import PPOPolicy
from rlpipe.run import Run
from rlpipe.run.origin import Origin, TrainCall
from rlpipe.run.snapshot import slots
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
        assert cases.weight_sum(rlpipe.load_policy(run, checkpoint="last")) == pytest.approx(expected, rel=1e-4), (
            allowed
        )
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


def edit(run, old, new):
    text = run.config_path.read_text()
    assert old in text
    run.config_path.write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("stored", ["0.1/priorities", "0.2/begun_in_0_1"])
def test_a_run_of_0_1_still_ignores_masks_and_accepts_running_statistics(stored):
    env = load_config(cases.HERE / stored / "config.yaml").env
    assert (env.mask_method, env.allow_running_statistics, "compat_0_1" in env) == (False, True, False)


@pytest.mark.parametrize(
    ("compat", "env_id", "converted", "has_limit"),
    [
        (True, "Pong-v4", "ale_py.env:Pong-v4", True),
        (True, "PongNoFrameskip-v4", "PongNoFrameskip-v4", False),
        (True, "CartPole-v0", "CartPole-v0", True),
        (False, "Pong-v4", "Pong-v4", True),
    ],
)
def test_an_atari_run_of_0_1_keeps_its_env(compat, env_id, converted, has_limit):
    pytest.importorskip("ale_py")
    env = load_config({"env": {"env_id": env_id, "compat_0_1": compat, "kwargs": {"max_episode_steps": 9}}}).env
    assert (env.env_id, "max_episode_steps" in env.kwargs) == (converted, has_limit)


def test_a_mappo_run_does_not_gain_ppos_guard_even_if_its_config_named_one():
    run = copied("0.2/mappo")
    edit(run, "  learn:\n", "  learn:\n    kl_guard: 0.001\n")
    assert read_config(run)["policy"]["learn"]["kl_guard"] is None
    assert rlpipe.load_policy(run).policy.settings.learn.kl_guard is None


def test_an_older_offline_run_reads_its_dataset_and_builds_its_actor_as_it_did():
    """0.2 did not read a column `done`, so reading it now would count as a change of the dataset."""
    columns = dict(np.load(cases.DATASET))
    np.savez("data.npz", **columns, done=np.ones(len(columns["rewards"])))
    run = rlpipe.resume(copied("0.2/offline"), dataset="data.npz", updates=cases.MORE_UPDATES)
    assert run.summary["train_iter"] == cases.MORE_UPDATES
    assert rlpipe.load_policy(run).policy.model.settings.state_dependent_std


def newest_state(run):
    written = [slot for slot in slots(run.path, 0) if slot.path.exists()]
    return max(written, key=lambda slot: slot.label()["serial"]).read()


@pytest.mark.parametrize("name", ["mappo", "overlapped"])
def test_a_resume_goes_on_counting_the_calls_of_each_captured_function(name):
    def captures(run):
        states = cases.dicts(newest_state(run))
        return [history for each in states if "captures" in each for history in sorted(each["captures"].items())]

    run = copied(f"0.2/{name}")
    before, after = captures(run), captures(rlpipe.resume(run, steps=cases.MORE_STEPS))
    since_0_2 = ("_one_update", "_run_learn", "_values")  # whole epochs, whole calls of `learn`, and value estimates
    assert [name for name, _ in before] == [name for name, _ in after if not name.startswith(since_0_2)]
    assert sum(each["calls"] for _, each in after) > sum(each["calls"] for _, each in before)
    assert {each["changes"] for _, each in after} == {0}


@pytest.mark.parametrize(
    ("name", "episode"),
    [("overlapped", Episode(12.0, 12, {})), ("overlapped_infos", Episode(2.3503819892033206, 11, {"cost": 0.6}))],
)
def test_both_older_forms_of_an_episode_are_read(name, episode):
    """The figures are those in the JSON of these snapshots."""
    states = cases.dicts(newest_state(Run(cases.HERE / "0.2" / name)))
    assert episode in [each for state in states for each in state.get("finished_episodes", ())]


def test_a_key_that_0_2_only_warned_of_is_an_error_only_where_it_is_new(caplog):
    run = copied("0.2/ppo")
    edit(run, "  learn:\n", "  learn:\n    optimiser: sgd\n")
    edit(run, "seed: 0\n", "seed: 0\ndevice: mine\n")
    with pytest.raises(rlpipe.UsageError, match=r"did you mean policy\.learn\.optimizer"):
        rlpipe.resume(run, steps=160)

    origin = json.loads(run.origin_path.read_text())  # now it is as if 0.2 had run with them
    origin["config"]["policy"]["learn"]["optimiser"], origin["config"]["device"] = "sgd", "mine"
    run.origin_path.write_text(json.dumps(origin))
    assert len(rlpipe.evaluate(run, episodes=1).returns) == 1
    rlpipe.report([run.path], out="report.html")
    for steps in (160, 192):
        assert rlpipe.resume(run, steps=steps).summary["env_step"] == steps
    assert warnings(caplog) == ["rlpipe does not use these settings: policy.learn.optimiser"] * 2
    assert flattened(read_config(run)).items() >= {"policy.learn.optimizer": "adam", "device": "mine"}.items()
    with pytest.raises(rlpipe.UsageError, match=r"did you mean policy\.learn\.optimizer"):
        rlpipe.train(run.config_path, out="new")


def test_a_script_in_di_engines_dialect_resumes_with_the_runs_own_values(monkeypatch):
    """0.1 neither doubled `alpha`, nor limited CliffWalking's episodes, nor followed `reward_model`."""
    config = load_config(cases.config("priorities"), {"policy.other.replay_buffer.alpha": 0.6})
    create = {"env": {"type": "cliffwalking"}, "reward_model": {"type": "rnd"}}
    del config["env"]["env_id"]

    def implied():
        cfg = compile_config(config, create)
        return cfg.policy.other.replay_buffer.alpha, cfg.env.kwargs, cfg.policy.rnd_exploration.weight

    assert implied() == (1.2, {"max_episode_steps": 300}, 0.01)
    monkeypatch.setenv("RLPIPE_RESUME", str(cases.HERE / "0.1" / "priorities"))
    assert implied() == (0.6, {}, 0)
    config["policy"]["other"]["replay_buffer"]["alpha"] = 0.2
    config["reward_model"] = {"intrinsic_reward_weight": 0.3}
    assert implied() == (0.4, {}, 0.3)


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


@pytest.mark.parametrize("key", ["recipe", "baseline"])
def test_a_users_own_section_whose_name_is_now_ours_is_kept_under_another(key):
    run = copied("0.2/ppo")
    edit(run, "seed: 0\n", f"seed: 0\n{key}: {{flour: 2}}\n")
    assert rlpipe.resume(run, steps=160).summary["env_step"] == 160
    assert (read_config(run)[key], read_config(run)[f"own_{key}"]) == (None, {"flour": 2})


def test_a_copy_of_an_older_config_may_be_given_a_recipe():
    Path("copy.yaml").write_text(copied("0.2/ppo").config_path.read_text() + "recipe: mine:loop\n")
    assert load_config("copy.yaml")["recipe"] == "mine:loop"
