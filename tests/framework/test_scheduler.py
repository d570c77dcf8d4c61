"""Order, yield, errors, composition, wrappers and the reads/writes check."""

from dataclasses import dataclass
from functools import partial

import pytest

from rlpipe import UsageError
from rlpipe.framework import Context, OnlineRLContext, SkipRest, Task
from rlpipe.framework.middleware import middleware
from tests.kit import run


@pytest.fixture
def trace():
    return []


@pytest.fixture
def plain(trace):
    return lambda name: lambda ctx: trace.append(name)


@pytest.fixture
def around(trace):
    def generator(name, ctx):
        trace.append(f"{name}(")
        try:
            yield
        except Exception as error:
            trace.append(f"{name} saw {error}")
            raise
        trace.append(f"){name}")

    return lambda name: partial(generator, name)


def fail(ctx):
    raise KeyError(1)


def test_middleware_run_in_order_in_every_iteration(trace, plain):
    run(plain("a"), plain("b"), steps=2)
    assert trace == ["a", "b", "a", "b"]


def test_what_follows_a_yield_runs_after_the_later_middleware_in_reverse(trace, plain, around):
    run(around("a"), plain("b"), around("c"), plain("d"))
    assert trace == ["a(", "b", "c(", "d", ")c", ")a"]


def test_a_generator_may_return_before_its_yield(trace, plain):
    def odd_iterations(ctx):
        if ctx.total_step % 2:
            yield
            trace.append("odd")

    run(odd_iterations, plain("a"), steps=2)
    assert trace == ["a", "a", "odd"]


def test_an_error_is_thrown_into_suspended_generators_innermost_first(trace, plain, around):
    with pytest.raises(KeyError):
        run(around("a"), around("b"), fail, plain("never"))
    assert trace == ["a(", "b(", "b saw 1", "a saw 1"]


def test_an_error_after_a_yield_reaches_the_outer_generators(trace, around):
    def fail_late(ctx):
        yield
        fail(ctx)

    with pytest.raises(KeyError):
        run(around("a"), fail_late, around("b"))
    assert trace == ["a(", "b(", ")b", "a saw 1"]


def test_a_generator_that_handles_an_error_lets_the_run_go_on(trace, around):
    def forgive(ctx):
        try:
            yield
        except KeyError:
            trace.append("forgiven")

    run(around("a"), forgive, fail, steps=2)
    assert trace == ["a(", "forgiven", ")a"] * 2


def test_a_second_yield_is_an_error_that_names_the_middleware(trace):
    def greedy(ctx):
        try:
            yield
            yield
        finally:
            trace.append("cleaned up")

    with pytest.raises(UsageError, match="greedy yielded twice"):
        run(greedy)
    assert trace == ["cleaned up"]


def test_skip_rest_skips_the_later_middleware_and_resumes_the_earlier(trace, plain, around):
    def skip_first(ctx):
        if ctx.total_step == 0:
            raise SkipRest

    run(around("a"), skip_first, plain("b"), steps=2)
    assert trace == ["a(", ")a", "a(", "b", ")a"]


def test_skip_rest_where_there_is_nothing_to_skip_is_an_error_that_names_its_source():
    def too_late(ctx):
        yield
        raise SkipRest

    class TooEarly:
        def __call__(self, ctx): ...

        def on_start(self, task):
            raise SkipRest

    with pytest.raises(UsageError, match="too_late raised SkipRest after its yield"):
        run(too_late)
    with pytest.raises(UsageError, match="on_start raised SkipRest outside an iteration"):
        run(TooEarly())


async def coroutine(ctx): ...


@pytest.mark.parametrize("wrong", [None, 3, dict, coroutine])
def test_what_is_no_middleware_is_refused(wrong):
    with pytest.raises(UsageError, match="A middleware is a plain function of ctx"):
        Task().use(wrong)


def test_composed_pipelines_nest_as_if_added_one_by_one(trace, plain, around):
    with Task().start() as task:
        task.use(task.serial(around("a"), task.serial(around("b"), plain("c")))).use(plain("d")).run(1)
    assert trace == ["a(", "b(", "c", "d", ")b", ")a"]


def test_a_pipeline_that_is_called_runs_to_its_end(trace, plain, around):
    with Task().start() as task:
        inner = task.wrap(around("a"))
        task.use(lambda ctx: [inner(ctx), inner(ctx)]).use(plain("b")).run(1)
    assert trace == ["a(", ")a", "a(", ")a", "b"]


def test_an_error_leaves_a_called_pipeline_through_all_generators(trace, around):
    with Task().start() as task, pytest.raises(KeyError):
        inner = task.serial(around("b"), fail)
        task.use(around("a")).use(lambda ctx: inner(ctx)).run(1)
    assert trace == ["a(", "b(", "b saw 1", "a saw 1"]


def test_wrappers_reach_each_middleware_once_with_later_wrappers_outside(trace, plain, around):
    def marking(mark):
        def wrapper(inner):
            def wrapped(ctx):
                trace.append(mark)
                return inner(ctx)

            return wrapped

        return wrapper

    with Task().start() as task:
        task.use(around("a")).use_wrapper(marking(1)).use(task.serial(plain("b"))).use_wrapper(marking(2)).run(1)
    assert trace == [2, 1, "a(", 2, 1, "b", ")a"]


def declared(name, **declarations):
    return middleware(name=name, **declarations)(lambda ctx: None)


def test_an_input_without_a_writer_is_refused_before_anything_runs(trace, plain):
    with pytest.raises(UsageError, match=r"learn reads ctx\.trajectories.*add StepCollector or EpisodeCollector"):
        run(middleware(writes=[])(plain("a")), declared("learn", reads="trajectories"))
    assert trace == []


def test_a_writer_that_comes_too_late_is_named():
    with pytest.raises(UsageError, match=r"use reads ctx\.bonus.*move make before it"):
        run(declared("use", reads=["bonus"]), declared("make", writes=["bonus"]))


@pytest.mark.parametrize(
    "writer", [declared("make", writes="train_data"), lambda ctx: None, declared("only_a_role", role="learner")]
)
def test_a_writer_or_a_middleware_that_declares_no_writes_satisfies_a_reader(writer):
    assert len(run(writer, declared("use", reads=["train_data", "env_step"]))) == 1


def test_the_check_comes_after_role_filtering():
    with Task().start() as task:
        task.use(declared("collect", role="collector", writes=["trajectories"]))
        task.use(declared("learn", role="learner", reads=["trajectories"]))
        task.add_role("learner")
        with pytest.raises(UsageError, match=r"learn reads ctx\.trajectories"):
            task.run(1)


def test_state_needs_both_its_halves():
    with pytest.raises(UsageError, match="both state_dict and load_state_dict"):
        middleware(state_dict=dict)


def test_only_counters_and_kept_fields_survive_an_iteration():
    def write(ctx):
        ctx.env_step += 4
        if ctx.total_step == 0:
            ctx.kept, ctx.lost, ctx.eval_value, ctx.collect_kwargs["eps"] = 1, 2, 3.0, 0.5
            ctx.keep("kept", "never_set")

    last = run(write, steps=3)[-1]
    assert (last.env_step, last.kept, last.eval_value, last.collect_kwargs) == (12, 1, None, {})
    assert not hasattr(last, "lost")


def test_a_kept_field_needs_no_writer():
    ctx = OnlineRLContext(train_data="fixed")
    ctx.keep("train_data")
    with Task().start(ctx=ctx) as task:
        task.use(declared("use", reads=["train_data"])).run(2)
    assert task.ctx.train_data == "fixed"


def test_a_users_context_class_is_renewed_as_itself():
    @dataclass
    class Mine(Context):
        note: str = "fresh"

    with Task().start(ctx=Mine(note="used")) as task:
        task.use(lambda ctx: None).run(2)
    assert task.ctx == Mine(total_step=2, note="fresh")
