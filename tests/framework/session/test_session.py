"""What a script gets without asking: the folder, the budget, the summary and the time table."""

import logging
from pathlib import Path

import pytest

from rlpipe.framework import Task, ding_init
from rlpipe.framework.middleware import StepCollector, middleware
from rlpipe.framework.session.display import log_to_stderr, time_table
from rlpipe.run import Run
from tests.kit import build, counters, run


def collector(overrides=None):
    cfg, policy = build("ppo", overrides)
    return StepCollector(cfg, policy.collect_mode, counters(3, 3))


def test_a_task_without_a_config_writes_nothing():
    ding_init(build()[0])
    run(lambda ctx: None)
    assert list(Path().iterdir()) == []


def test_a_node_that_is_no_learner_writes_nothing():
    with Task().start() as task:
        task.add_role("collector")
        task.use(collector()).run(1)
    assert list(Path().iterdir()) == []


def test_the_configs_budget_ends_a_script():
    run(collector({"max_env_step": 20, "exp_name": "mine"}), steps=None)
    summary = Run.open("mine").summary
    assert [summary[key] for key in ("status", "env_step", "train_iter", "best_eval_return")] == [
        "finished", 24, 0, None,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "value"), [("cfg", {"scale": 2}), ("max_env_step", 1), ("policy", "greedy"), ("envs", ["CartPole-v1"])]
)
def test_a_users_own_attributes_are_not_taken_for_the_runs(name, value):
    def mine(ctx): ...

    setattr(mine, name, value)
    assert len(run(mine, collector({"max_env_step": 16, "exp_name": "mine"}), steps=5)) == 2
    assert [path.name for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize(("error", "status"), [(KeyError, "failed"), (KeyboardInterrupt, "stopped")])
def test_the_summary_says_how_a_run_was_broken_off(error, status):
    def leave(ctx):
        if ctx.total_step == 1:
            raise error

    with pytest.raises(error):
        run(collector(), leave, steps=5)
    assert (Run.open("run").summary["status"], Run.open("run").summary["env_step"]) == (status, 16)


def test_each_middleware_is_charged_its_own_time_on_both_sides_of_a_yield(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr("rlpipe.framework.scheduler.perf_counter", lambda: clock[0])

    def outer(ctx):
        clock[0] += 1
        yield
        clock[0] += 2

    @middleware(name="work")
    def inner(ctx):
        clock[0] += 10

    caplog.set_level(logging.INFO)
    run(collector(), outer, inner, inner, steps=2)
    expected = {"StepCollector": 0, "outer": 6, "work": 20, "work#2": 20, "append": 0}
    assert Run.open("run").summary["stage_seconds"] == expected
    assert caplog.messages[-1].startswith("Where the time went:\n  StepCollector")
    assert "[" not in "".join(message for message in caplog.messages if "run folder" not in message)


def test_the_time_table_accounts_for_the_whole_run():
    assert time_table({"collect": 1, "learn": 2}, 4).splitlines() == [
        "  collect      1.00 s   25%",
        "  learn        2.00 s   50%",
        "  the rest     1.00 s   25%",
    ]


@pytest.mark.parametrize(("handlers", "shown"), [([], "warning: careful\n"), ([logging.NullHandler()], "")])
def test_a_run_adds_a_stderr_handler_only_when_there_is_none(handlers, shown, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", handlers)
        with log_to_stderr():
            logging.getLogger("rlpipe.test").warning("careful")
    assert capsys.readouterr().err == shown
    assert logging.getLogger("rlpipe").handlers == []
