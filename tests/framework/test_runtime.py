"""Finishing, roles, labels, events, closing, and tasks side by side."""

import threading
from contextlib import nullcontext

import pytest

from rlpipe import UsageError, framework
from rlpipe.framework import OnlineRLContext, Task, current_task
from rlpipe.framework.middleware import middleware, termination_checker


def test_finish_takes_effect_at_the_end_of_the_iteration():
    seen = []
    with Task().start() as task:
        task.use(lambda ctx: setattr(task, "finish", ctx.total_step == 1))
        task.use(lambda ctx: seen.append(ctx.total_step)).run()
    assert seen == [0, 1]


def test_a_second_run_carries_on():
    with Task().start() as task:
        task.use(lambda ctx: None).run(max_step=2)
        task.run(max_step=3)
    assert task.ctx.total_step == 5


def test_misuse_of_a_task_is_explained():
    with Task().start(async_mode=False) as task:
        with pytest.raises(UsageError, match="nothing to run"):
            task.run()
        with pytest.raises(UsageError, match="already started"), task.start():
            pass
    with pytest.raises(UsageError, match=r"such as OnlineRLContext\(\)"), task.start(ctx=OnlineRLContext):
        pass
    with pytest.raises(UsageError, match="no role 'lerner'; choose from learner, collector, evaluator"):
        task.add_role("lerner")


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ([], ["learner", "collector", "evaluator", None]),
        ([Task.role.COLLECTOR], ["collector", None]),
        (["evaluator", "learner"], ["learner", "evaluator", None]),
    ],
)
@pytest.mark.parametrize("called", [False, True])
def test_middleware_of_a_role_that_the_node_lacks_are_skipped(roles, expected, called):
    seen = []

    def of(role):
        return middleware(role=role)(lambda ctx: seen.append(role))

    with Task().start() as task:
        pipeline = task.serial(*map(of, ["learner", "collector", "evaluator", None]))
        task.use((lambda ctx: pipeline(ctx)) if called else pipeline)
        for role in roles:
            task.add_role(role)
        task.run(1)
    assert seen == expected
    assert task.has_role("learner") == ("learner" in expected)


def test_labels_match_shell_patterns():
    with Task().start(labels=["gpu.0"]) as task:
        assert "gpu.0" in task.labels
        assert [task.match_labels(each) for each in ("gpu.*", "cpu", ["cpu", "*.0"])] == [True, False, True]


def test_handlers_run_in_order_until_they_are_removed():
    task, seen = Task(), []
    task.on("e", seen.append)
    task.once("e", lambda value: seen.append(-value))
    task.on("e", lambda value: seen.append(10 * value))
    task.emit("e", 1)
    task.emit("e", 2)
    task.off("e", seen.append)
    task.emit("e", value=3)
    task.off("e")
    task.emit("e", 4)
    assert seen == [1, -1, 10, 2, 20, 30]


def test_a_handlers_error_reaches_the_emitter():
    task = Task()
    task.on("e", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        task.emit("e")


def test_wait_for_returns_an_event_once():
    task = Task()
    emitter = threading.Thread(target=task.emit, args=("e", 1), kwargs={"event": 2})
    emitter.start()
    assert task.wait_for("e", timeout=30) == ((1,), {"event": 2})
    emitter.join()
    with pytest.raises(TimeoutError, match="'e'"):
        task.wait_for("e", timeout=0)


def test_hooks_run_once_around_the_iterations():
    seen = []

    class Hooked:
        def on_start(self, task):
            seen.append(task)

        def __call__(self, ctx):
            seen.append("call")

        def on_finish(self, ctx):
            seen.append(ctx.total_step)

        def close(self):
            seen.append("close")

    with Task().start() as task:
        hooked = Hooked()
        task.use(hooked).use(hooked).run(1)
    assert seen == [task, "call", "call", 1, "close"]


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt, SystemExit])
def test_leaving_closes_everything_last_first_whatever_the_reason(error):
    closed = []

    def closing(name):
        return middleware(close=lambda: closed.append(name))(lambda ctx: None)

    def leave(ctx):
        if error:
            raise error

    with pytest.raises(error) if error else nullcontext(), Task().start() as task:
        task.wrap(closing("wrapped"))
        task.use(closing("a")).use(leave).use(closing("b")).run(1)
    assert closed == ["b", "a", "wrapped"]


def test_a_close_that_fails_does_not_stop_the_others():
    closed = []
    with pytest.raises(ZeroDivisionError), Task().start() as task:
        task.use(middleware(close=lambda: closed.append("a"))(lambda ctx: None))
        task.use(middleware(close=lambda: 1 / 0)(lambda ctx: None))
    assert closed == ["a"]


def test_bundled_middleware_finish_only_the_task_that_runs_them():
    def run_inner(ctx):
        with Task().start(ctx=OnlineRLContext(env_step=5)) as inner:
            inner.use(termination_checker(max_env_step=5)).run(10)
        assert (inner.ctx.total_step, current_task()) == (1, outer)

    with Task().start() as outer:
        outer.use(run_inner).run(3)
    assert (outer.ctx.total_step, outer.finish) == (3, False)


def test_the_default_task_starts_afresh():
    seen = []
    with framework.task.start() as task:
        task.on("e", seen.append)
        task.add_role("collector")
        task.use(seen.append)
        task.finish = True
    with framework.task.start() as task:
        task.use(lambda ctx: task.emit("e", 1)).run(2)
        assert (seen, task.ctx.total_step, task.has_role("learner")) == ([], 2, True)
    assert type(task) is Task
