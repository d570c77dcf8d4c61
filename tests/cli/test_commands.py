import json
import sys
from pathlib import Path

import gymnasium
import pytest
import yaml

from rlpipe.cli import main
from rlpipe.config.dump import as_yaml
from rlpipe.run import Run
from tests.kit import settings
from tests.toys import Counter


@pytest.fixture
def rlpipe(capsys):
    """Run a command line, and return its status, stdout and stderr."""
    Path("tiny.yaml").write_text(as_yaml(settings("dqn", {"env.kwargs.length": 4})))

    def call(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def test_train_prints_the_result_and_then_the_folder(rlpipe):
    status, out, _ = rlpipe("train tiny.yaml --steps 2e1 --seed 7 --set policy.learn.update_per_collect=2")
    result, folder = out.splitlines()
    assert (status, Path(folder)) == (0, Path("runs/tiny").resolve())
    assert result.startswith("Finished after 24 env steps")
    assert result.endswith("best evaluation return 4.0")
    assert Run.open(folder).summary["train_iter"] == 6
    assert yaml.safe_load(Path(folder, "config.yaml").read_text())["seed"] == 7


def test_train_takes_an_algorithm_and_an_env_from_the_current_folder(rlpipe, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("local_env.py").write_text("import gymnasium\ngymnasium.register('Local-v0', 'tests.toys:Counter')")
    status, out, _ = rlpipe("train --algo dqn --env local_env:Local-v0 --set env.stop_value=3")
    assert (status, out.split()[0]) == (0, "Solved")
    assert rlpipe("eval runs/local-v0_dqn")[1].startswith("Mean return 3.0 over 10 episodes")


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ("--env CartPole-v1", (1_000_000, 475)),
        ("--env gymnasium:CartPole-v1", (1_000_000, 475)),
        ("--env Taxi-v1", (1_000_000, 8)),
        ("--env Pendulum-v1", (1_000_000, None)),
        ("--env CartPole-v1 --steps 8", (None, None)),
        ("--env CartPole-v1 --set max_env_step=null", (None, None)),
        ("--env CartPole-v1 --set env.stop_value=30", (None, 30)),
        ("--env CartPole-v1 --set env.stop_value=null", (None, None)),
        ("--env CartPole-v1 tiny.yaml", (None, None)),
    ],
)
def test_only_a_bare_algorithm_and_env_get_a_default_ending(rlpipe, monkeypatch, caplog, options, ending):
    trained = []
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("rlpipe.tools.train.train", lambda config, **_: trained.append(config) or sys.exit())
    caplog.set_level("INFO")
    rlpipe(f"train --algo ppo {options}")
    assert (trained[0].get("max_env_step"), trained[0].env.get("stop_value")) == ending
    assert ("ends after 1,000,000 env steps" in caplog.text) == bool(ending[0])


@pytest.mark.parametrize("command", ["train --seed 1", "config"])
def test_a_bad_value_is_blamed_on_its_file_unless_it_was_set(rlpipe, command):
    Path("bad.yaml").write_text("env: {env_id: CartPole-v1}\npolicy: {type: dqn, nstep: 0}")
    err = rlpipe(f"{command} bad.yaml --set policy.discount_factor=2")[2]
    problems = {line.partition(" is ")[0] for line in err.removeprefix("error: ").splitlines()}
    assert problems == {"bad.yaml: policy.nstep", "policy.discount_factor"}


def test_out_is_the_run_folder_and_must_be_absent_or_empty(rlpipe):
    Path("here").mkdir()
    assert rlpipe("train tiny.yaml --steps 8 --out here")[0] == 0
    summary = Run.open("here").summary
    status, _, err = rlpipe("train tiny.yaml --steps 16 --out here")
    assert status == 2
    assert err == "error: here already holds something; name a new or empty folder, or add --resume to go on there\n"
    assert Run.open("here").summary == summary


@pytest.mark.parametrize("options", ["", "--checkpoint last --seed 3", "--env tests.toys:Counter-v0"])
def test_eval_prints_one_json_object_for_the_env_as_it_was_configured(rlpipe, options):
    rlpipe("train tiny.yaml --steps 8")
    status, out, _ = rlpipe(f"eval runs/tiny --episodes 3 --json {options}")
    assert (status, json.loads(out)) == (0, {"mean_return": 4, "std_return": 0, "returns": [4] * 3, "lengths": [4] * 3})


def test_eval_follows_its_seed(rlpipe):
    rlpipe("train cartpole_ppo --steps 8 --set env.env_id=Pendulum-v1 --out run")
    first, again, other = (rlpipe(f"eval run --episodes 1 --json --seed {seed}")[1] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "message"), [("--env CartPole-v1", "same spaces"), ("--checkpoint bset", "it has best, last")]
)
def test_eval_refuses_what_does_not_suit_the_run(rlpipe, options, message):
    rlpipe("train tiny.yaml --steps 8")
    status, out, err = rlpipe(f"eval runs/tiny {options}")
    assert (status, out) == (2, "")
    assert message in err


def test_config_lists_presets_or_fills_in_defaults_and_writes_nothing(rlpipe):
    assert {"cartpole_dqn", "cartpole_ppg", "cartpole_ppo", "pendulum_ppo"} <= set(rlpipe("config")[1].splitlines())
    config = json.loads(rlpipe("config cartpole_dqn --set seed=4 --json")[1])
    assert (config["seed"], config["policy"]["model"]["obs_shape"], config["checkpoint"]["keep"]) == (4, [4], 3)
    assert yaml.safe_load(rlpipe("config cartpole_dqn --set seed=4")[1]) == config
    assert list(Path().iterdir()) == [Path("tiny.yaml")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train tiny.yaml --set policy.learn.batchsize=3", "did you mean policy.learn.batch_size?"),
        ("train tiny.yaml --set policy.discount_factor=2", "less than or equal to 1"),
        ("train tiny.yaml --set policy.model.attention=2", "no setting policy.model.attention"),
        ("config tiny.yaml --set policy.model.attention=2", "no setting policy.model.attention"),
        ("train tiny.yaml --set seed", "--set takes KEY=VALUE"),
        ("train tiny.yaml --set seed=[", "Cannot read the value"),
        ("train tiny.yaml --set env.env_id.x=1", "env.env_id is a value and not a section"),
        ("train tiny.yaml --set env.kwargs.colour=1", "does not take env.kwargs"),
        ("train tiny.yaml --set env.env_id=null", "env.env_id"),
        ("train tiny.yaml --set policy.other.replay_buffer.replay_buffer_size=4", "raise replay_buffer_size"),
        ("train tiny.yaml --set policy.learn.lr_schedule=linear", "set max_env_step"),
        ("train tiny.yaml --out tiny.yaml/run", "Cannot create the run folder"),
        ("train cartpole_dqn --set policy.model.obs_shape=5", "obs_shape is [5], but CartPole-v1 needs [4]"),
        ("train cartpole_dqm", "did you mean cartpole_dqn?"),
        ("train absent.yaml", "There is no config file absent.yaml"),
        ("train --algo ppo --env CartPol-v1", "CartPole"),
        ("train --algo ppo --env absent_module:Env-v0", "absent_module"),
        ("train --algo sarsa --env CartPole-v1", "There is no algorithm 'sarsa'"),
        ("train --algo dqn --env Pendulum-v1", "dqn needs discrete or multi_discrete actions"),
        ("train --algo dqn", "both --algo and --env"),
        ("eval absent", "absent is not a run folder"),
    ],
)
def test_bad_input_gives_one_message_and_status_2_and_no_folder(rlpipe, line, message):
    status, out, err = rlpipe(line)
    assert (status, out, err[:7], err.count("error:")) == (2, "", "error: ", 1)
    assert message in err
    assert "Traceback" not in err
    assert list(Path().iterdir()) == [Path("tiny.yaml")]


@pytest.mark.parametrize("line", ["", "fly", "train x --steps 0", "train x --seed -1", "eval x --episodes 1.5"])
def test_bad_usage_gives_status_2(rlpipe, line):
    status, out, err = rlpipe(line)
    assert (status, out, err[:13]) == (2, "", "usage: rlpipe")


class Faulty(Counter):
    def __init__(self, length, fault):
        super().__init__(length)
        self.fault = fault

    def step(self, action):
        if self.fault != "nan":
            raise {"raise": KeyError, "interrupt": KeyboardInterrupt}[self.fault]
        return self.observe(), float("nan"), False, False, {}


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize(
    ("fault", "status", "ending", "shown"),
    [("nan", 1, "failed", "NaN"), ("raise", 1, "failed", "Traceback"), ("interrupt", 130, "stopped", "Stopped")],
)
def test_a_run_that_breaks_off_says_so_in_its_status(rlpipe, monkeypatch, fault, status, ending, shown):
    monkeypatch.setitem(gymnasium.registry, "Faulty-v0", gymnasium.envs.registration.EnvSpec("Faulty-v0", Faulty))
    found, out, err = rlpipe(f"train tiny.yaml --env Faulty-v0 --set env.kwargs.fault={fault} --out run")
    assert (found, out, Run.open("run").summary["status"]) == (status, "", ending)
    assert shown in err
