"""The hook specification, and what a task gathers from declarations."""

import pytest

from rlpipe import UsageError, recipes
from rlpipe.framework import Evaluation, Hooks, Task, Uses, current_task
from rlpipe.framework.middleware import CkptSaver, middleware, termination_checker
from rlpipe.run import Run
from tests.kit import build, counters, run


class Listener(Hooks):
    def __init__(self):
        self.calls = []
        for name, hook in vars(Hooks).items():
            if name.startswith("on_") or name == "close":
                setattr(self, name, lambda *args, name=hook.__name__: self.calls.append(name))

    def __call__(self, ctx):
        self.calls.append("call")

    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


def test_hooks_come_in_the_documented_order(monkeypatch):
    first, second = Listener(), Listener()
    run(*recipes.on_policy(*build("ppo")), first)
    monkeypatch.setenv("RLPIPE_RESUME", "run")
    run(*recipes.on_policy(*build("ppo")), second, steps=2)

    ending = ["on_finish", "on_evaluation", "on_final_weights", "close"]  # the evaluator is earlier in the list
    assert first.calls == ["on_start", "on_open", "call", "on_evaluation", *ending]
    assert second.calls == ["on_start", "on_resume", "on_open", "call", *ending]


def test_only_declarations_make_up_the_setup():
    cfg, policy = build("dqn", {"max_env_step": 500})
    envs, other = counters(3), counters(4)

    def lookalike(ctx): ...

    lookalike.cfg, lookalike.policy, lookalike.envs = cfg, policy, other
    with Task().start() as task:
        task.use(lookalike)
        assert (task.setup.has_config, task.setup.policies, task.setup.envs) == (False, [], None)
        task.use(middleware(role="evaluator", uses=Uses(envs=other))(lambda ctx: None))
        task.use(middleware(role="collector", uses=Uses(cfg=cfg, policy=policy, envs=envs))(lambda ctx: None))
        task.use(termination_checker(max_env_step=200))
        setup = task.setup
        assert (setup.cfg is cfg, setup.policies, setup.envs, setup.managers) == (True, [policy], envs, [other, envs])
        assert (setup.clock.counter, setup.clock.budget) == ("env_step", 200)


def test_a_declaration_of_another_kind_is_refused():
    with pytest.raises(UsageError, match=r"mine\.uses is .* make it a Uses"):
        run(middleware(name="mine", uses={"cfg": None})(lambda ctx: None))


def test_inner_middleware_run_when_their_holder_says_and_get_hooks():
    class EveryOther(Hooks):
        def __init__(self, *inner):
            self.inner_middleware = inner

        def __call__(self, ctx):
            if ctx.total_step % 2:
                current_task().inner(self)(ctx)

    run(EveryOther(inner := Listener()), steps=5)
    assert inner.calls == ["on_start", "on_open", "call", "call", "on_finish", "on_final_weights", "close"]


def scored(policy, *returns):
    @middleware(role="evaluator", writes=["eval_output"])
    def evaluate(ctx):
        ctx.eval_output = Evaluation(returns[ctx.total_step], [1, 1], ctx.total_step, 0, policy.weights())

    return evaluate


def test_the_saver_alone_decides_what_is_best():
    class Safest(Hooks):
        worst = float("-inf")

        def __call__(self, ctx): ...

        def on_evaluation(self, result):
            if min(result.returns) > self.worst:
                self.worst, self.summary_fields = min(result.returns), {"best_eval_return": result.mean_return}
                current_task().checkpoints(policy).save("best", result)

        def on_finish(self, ctx):
            self.saved = current_task().checkpoints(policy).load("best")

    cfg, policy = build("ppo", {"exp_name": "own"})
    safest = Safest()
    safest.uses = Uses(cfg=cfg)
    run(scored(policy, [0, 10], [3, 3], [1, 9]), safest, steps=3)
    assert (safest.saved.env_step, safest.saved.eval_return, Run.open("own").summary["best_eval_return"]) == (1, 3, 3)

    cfg.exp_name = "bundled"
    run(CkptSaver(cfg, policy), scored(policy, [0, 10], [3, 3], [1, 7]), steps=3)
    assert Run.open("bundled").summary["best_eval_return"] == 5
