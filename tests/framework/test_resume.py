"""What a snapshot holds, and what resuming makes of it."""

import json
import logging
import random
import shlex
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import UsageError, resume
from rlpipe.cli import main
from rlpipe.config import compile_config, load_config
from rlpipe.envs.factory import make_manager
from rlpipe.framework import Task
from rlpipe.framework import middleware as mw
from rlpipe.policy import PPOPolicy
from rlpipe.recipes import pipeline
from rlpipe.run.weights import load_weights
from rlpipe.utils import set_pkg_seed
from tests.framework.resuming import (
    ALGORITHMS,
    DQN,
    PPO,
    STEPS,
    Crash,
    at_step,
    config,
    crash,
    crashed,
    newest_slot,
    outcome,
)
from tests.run.test_folder import tensorboard_scalars
from tests.toys import Counter

SHORT = {"max_env_step": 160}


@pytest.fixture(autouse=True)
def with_log(caplog):
    caplog.set_level(logging.INFO, "rlpipe")


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_that_crashes_and_resumes_equals_one_that_never_did(name, caplog):
    cfg = config(ALGORITHMS[name], {"max_env_step": 320})
    rlpipe.train(cfg, out="whole", overrides={"snapshot.enabled": False})
    for env_step in (32, 208):
        crashed(cfg, env_step)
    assert resume("broken").summary["train_iter"] > 0
    assert outcome("broken") == outcome("whole")
    assert {"Resuming at env step 192", "Resuming at update 192"} & {*caplog.messages}
    assert [each for each in warnings(caplog) if "emulates bf16" not in each] == []


@pytest.mark.slow_after_first
@pytest.mark.parametrize("changes", [DQN, PPO], ids=["dqn", "ppo"])
def test_a_larger_budget_gives_the_longer_run_wherever_the_folder_has_moved(changes, capsys):
    cfg = config(changes, {"snapshot.every_seconds": None})
    whole = rlpipe.train(cfg, out="whole")
    short = rlpipe.train(cfg, steps=300, out="short")  # it ends between two rows of metrics
    closing = [row for row in short.metrics if "eval_return" in row][-1]
    short.path.rename("moved")
    assert main(["resume", "moved", "--steps", str(STEPS)]) == 0

    # The short run's closing evaluation, which the whole run never made, also competes for `best`.
    evaluations = [closing, *(row for row in whole.metrics if "eval_return" in row)]
    winner = max(evaluations, key=lambda row: (row["eval_return"], row["env_step"]))
    assert load_weights(Path("moved/ckpt/best.safetensors"))[1]["env_step"] == winner["env_step"]
    for name in ("whole", "moved"):
        Path(name, "ckpt/best.safetensors").unlink()
    expected = outcome("whole")
    expected["summary"]["best_eval_return"] = winner["eval_return"]
    assert outcome("moved") == expected
    assert capsys.readouterr().out.startswith(f"Finished after {STEPS} env steps")
    assert load_config("moved/config.yaml").max_env_step == STEPS
    assert not Path("short").exists()


@pytest.mark.parametrize(("changes", "advice"), [({}, "raise its budget"), ({"env.stop_value": 1}, "env.stop_value")])
def test_a_run_that_has_ended_stays_as_it_is_until_told_to_go_further(changes, advice, caplog):
    rlpipe.train(config(PPO, SHORT, changes), out="run")
    before = outcome("run")
    resume("run")
    assert outcome("run") == before
    assert advice in warnings(caplog)[0]
    assert resume("run", steps=192, overrides={"env.stop_value": None}).summary["env_step"] == 192


def test_rows_from_after_the_snapshot_are_dropped_from_tensorboard_too():
    cfg = config(PPO, {"snapshot.every_seconds": None})
    rlpipe.train(cfg, steps=96, out="broken")
    assert crashed(cfg, 400).metrics[-1]["env_step"] > 300
    with Path("broken/metrics.jsonl").open("a") as file:
        file.write('{"env_step": 4')
    rows = resume("broken", steps=240).metrics
    assert [row["env_step"] for row in rows if "episode_return" in row or "entropy" in row] == [
        48,
        80,
        128,
        160,
        208,
        240,
    ]
    plotted = [step for name, step, _ in tensorboard_scalars("broken") if name == "wall_seconds"]
    assert plotted == [row["env_step"] for row in rows]
    seconds = [row["wall_seconds"] for row in rows]
    assert seconds == sorted(seconds)


def test_a_setting_may_change_but_not_the_algorithm_the_model_or_the_env(caplog):
    cfg = config(DQN, SHORT)
    weights = torch.nn.utils.parameters_to_vector
    before = weights(rlpipe.load_policy(rlpipe.train(cfg, out="run"), checkpoint="last").policy.model.parameters())
    for key, value in {"env.env_id": "gymnasium:CartPole-v1", "policy.model.encoder_hidden_size_list": [4]}.items():
        with pytest.raises(UsageError, match=f"has {key} .* start a new run"):
            resume("run", overrides={key: value})
    with pytest.raises(UsageError, match=r"has policy\.type dqn"):
        rlpipe.train(config(PPO), out="run", resume=True)
    with pytest.raises(UsageError, match="replay buffer has size 150"):
        resume("run", overrides={"policy.other.replay_buffer.replay_buffer_size": 99})
    assert load_config("run/config.yaml").policy.other.replay_buffer.replay_buffer_size == 150

    resume("run", steps=320, overrides={"policy.learn.learning_rate": 1e-30})
    assert "policy.learn.learning_rate changes from 0.002 to 1e-30" in caplog.messages
    after = weights(rlpipe.load_policy("run", checkpoint="last").policy.model.parameters())
    torch.testing.assert_close(after, before, rtol=0, atol=1e-20)


class Wayward(Counter):
    """Its randomness is not `np_random`'s."""

    def observe(self):
        return np.array([random.SystemRandom().random()], np.float32)


gymnasium.register("Wayward-v0", Wayward, kwargs={"length": 7})


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"env.env_id": "Wayward-v0"}, {}, "Wayward-v0 does not repeat itself"),
        ({"env.manager.type": "vector"}, {}, "a native vector env cannot be replayed"),
        ({}, {"env.collector_env_num": 4}, "there were 2 envs, and now there are 4"),
    ],
)
def test_envs_that_cannot_be_replayed_get_a_warning_and_new_episodes(before, after, reason, caplog):
    crashed(config(DQN, SHORT, before), 96)
    summary = resume("broken", overrides=after).summary
    assert (summary["status"], summary["env_step"], summary["train_iter"]) == ("finished", 160, 16)
    (warning,) = warnings(caplog)
    assert "start anew" in warning and reason in warning


def test_a_run_that_died_before_its_first_snapshot_starts_over(caplog):
    cfg = config(PPO, SHORT, {"snapshot.every_seconds": None})
    rlpipe.train(cfg, out="whole")
    assert not any(crashed(cfg, 96).snapshot_dir.iterdir()), "an exception leaves no state worth saving"
    Path("unborn").mkdir()
    Path("unborn/config.yaml").touch()
    for out in ("broken", "unborn"):
        rlpipe.train(cfg, out=out, resume=True)
        assert outcome(out) == outcome("whole")
    assert warnings(caplog) == ["The run ended before its first snapshot, so it starts over"] * 2


@pytest.mark.parametrize("enabled", [True, False])
def test_results_are_not_overwritten_for_want_of_a_snapshot(enabled):
    run = crashed(config(PPO, {"snapshot.enabled": enabled}), 96)
    shutil.rmtree(run.snapshot_dir, ignore_errors=True)  # as a copy without the bulk would be
    before = outcome("broken")
    with pytest.raises(UsageError, match="has no snapshot to resume from"):
        resume("broken", overrides={"snapshot.enabled": True})
    assert outcome("broken") == before


def test_one_process_at_a_time_writes_a_run():
    def intrude():
        with pytest.raises(UsageError, match="Another process is writing"):
            resume("run")

    rlpipe.train(config(PPO, SHORT), out="whole")
    with at_step(96, intrude):
        rlpipe.train(config(PPO, SHORT), out="run")
    assert outcome("run") == outcome("whole")


# A user's script


def script(*own, changes=SHORT):
    """The standard DQN pipeline, with `own` after the collector."""
    cfg = compile_config(config(DQN, changes))
    set_pkg_seed(cfg.seed)
    standard = list(pipeline(cfg))
    with Task().start() as task:
        for each in [*standard[:3], *own, *standard[3:]]:
            task.use(each)
        task.run()
        return task.run_path


class Bonus:
    """Pays more as time goes by, with noise from each of the process-wide generators."""

    def __init__(self, scale):
        self.total, self.scale, self.events = np.zeros(1), scale, []

    def __call__(self, ctx):
        ctx.keep("visits")
        ctx.visits = getattr(ctx, "visits", 0) + 1
        self.total += self.scale * (random.random() + np.random.rand() + torch.rand(1).item())
        ctx.trajectories.reward += float(self.total[0] / ctx.visits)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def on_resume(self, ctx):
        self.events.append(("resume", ctx.env_step, ctx.visits))

    def on_failure(self, error):
        self.events.append(type(error))

    @property
    def summary_fields(self):
        return {f"bonus_{self.scale}": float(self.total[0])}


def closure():
    seen = []

    @mw.middleware(state_dict=lambda: seen, load_state_dict=seen.extend)
    def penalty(ctx):
        seen.append(ctx.env_step)
        ctx.trajectories.reward -= 0.01 * len(seen)

    return penalty


@pytest.mark.parametrize("value", ["run", "auto"])
def test_a_script_resumes_through_its_environment_with_its_own_middleware(value, monkeypatch, caplog):
    script(Bonus(1), closure(), Bonus(2)).rename("whole")
    if value == "auto":
        monkeypatch.setenv("RLPIPE_RESUME", value)
    with pytest.raises(Crash), at_step(96, crash):
        script(first := Bonus(1), closure(), Bonus(2))
    monkeypatch.setenv("RLPIPE_RESUME", value)
    script(second := Bonus(1), closure(), Bonus(2))
    assert outcome("run") == outcome("whole")
    assert outcome("run")["summary"]["bonus_1"] == second.total[0]
    assert (first.events, second.events) == ([Crash], [("resume", 80, 10)])
    assert warnings(caplog) == []


def test_a_script_that_runs_in_several_calls_ends_where_it_would_have(monkeypatch):
    def in_three_calls():
        cfg = compile_config(config(PPO, {"exp_name": "run", "max_env_step": 10_000}))
        with Task().start() as task:
            task.use(mw.StepCollector(cfg, PPOPolicy(cfg.policy).collect_mode, make_manager(cfg.env, 2)))
            for _ in range(3):
                task.run(max_step=4)
        return task.ctx.total_step

    monkeypatch.setenv("RLPIPE_RESUME", "auto")
    assert in_three_calls() == 12
    assert in_three_calls() == 12


def test_a_hook_that_fails_on_failure_does_not_cost_the_summary():
    def failing(ctx):
        crash()

    failing.on_failure = lambda error: 1 / 0
    with pytest.raises(ZeroDivisionError):
        script(failing)
    assert json.loads(Path("run/summary.json").read_text())["error"].startswith("Crash")


def test_what_middleware_share_is_saved_once_and_comes_back(monkeypatch):
    def users_of_one_module():
        module = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        module.weight.zero_()
        users = [lambda ctx: module.weight.add_(1) for _ in range(2)]
        for user in users:
            user.shared = {"tally": module}
        return module, users

    script(*users_of_one_module()[1], changes={"max_env_step": 32})
    names = [name for name in newest_slot("run").read()["parts"] if name.startswith("shared")]
    assert sorted(names) == ["shared buffers", "shared buffers#2", "shared policy", "shared storage", "shared tally"]
    monkeypatch.setenv("RLPIPE_RESUME", "run")
    module, users = users_of_one_module()
    script(*users, changes={"max_env_step": 48})
    assert module.weight.item() == 6


def test_a_changed_pipeline_and_a_value_that_cannot_be_saved_are_named(monkeypatch, caplog):
    def odd(ctx):
        ctx.keep("handle")
        ctx.handle = object()

    script(odd, closure(), changes={"max_env_step": 48})
    monkeypatch.setenv("RLPIPE_RESUME", "run")
    script(mw.middleware(name="new", state_dict=dict, load_state_dict=print)(lambda ctx: None))
    left_out, new, gone = warnings(caplog)
    assert left_out.startswith("Snapshots leave out ctx.handle")
    assert "no state for new" in new and "state for penalty" in gone


def test_state_that_could_not_be_loaded_is_refused_before_the_folder_is_made():
    def forgetful(ctx): ...

    forgetful.state_dict = dict
    with pytest.raises(UsageError, match="forgetful needs both state_dict and load_state_dict"):
        script(forgetful)
    assert list(Path().iterdir()) == []


def test_episodes_that_are_half_collected_survive(monkeypatch):
    def episodic(name):
        cfg = compile_config(config(PPO, {"exp_name": name, "max_env_step": 300, "policy.collect.n_episode": 1}))
        set_pkg_seed(0)
        policy = PPOPolicy(cfg.policy)
        with Task().start() as task:
            task.use(mw.EpisodeCollector(cfg, policy.collect_mode, make_manager(cfg.env, 3)))
            task.use(mw.gae_estimator(cfg, policy.collect_mode)).use(mw.multistep_trainer(policy.learn_mode))
            task.use(mw.CkptSaver(policy)).run()

    monkeypatch.setenv("RLPIPE_RESUME", "auto")
    episodic("whole")
    with pytest.raises(Crash), at_step(150, crash):
        episodic("broken")
    episodic("broken")
    assert outcome("broken") == outcome("whole")


def test_for_a_scripts_run_the_resume_command_gives_the_scripts_own(monkeypatch, capsys):
    monkeypatch.setattr("sys.orig_argv", ["python", "my script.py", "--fast"])
    path = script(changes={"max_env_step": 16, "exp_name": "it's mine"})
    assert main(["resume", str(path)]) == 2
    words = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert words[:4] + words[5:] == ["cd", str(Path.cwd()), "&&", f"RLPIPE_RESUME={path}", "my script.py", "--fast"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("resume absent", "absent is not a run folder"), ("train cartpole_ppo --resume", "--resume needs --out")],
)
def test_resuming_nothing_is_refused(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err
