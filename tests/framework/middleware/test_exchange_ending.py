"""The evaluation with which a job ends."""

import logging
from threading import Event

import pytest
import torch

import rlpipe
from rlpipe.framework import Uses, current_task
from rlpipe.framework.context import Evaluation
from rlpipe.framework.middleware import ModelExchanger
from rlpipe.run.weights import load_weights
from tests.framework.middleware.test_exchange import Node, collect
from tests.framework.router.helpers import until
from tests.kit import build, same_weights, settings


class Scorer:
    """Returns the model's bias, at the start and when it is asked to."""

    role = "evaluator"

    def __init__(self, model, before=lambda ctx: None):
        self.model, self.before, self.scores = model, before, []

    def __call__(self, ctx):
        if not self.scores:
            ctx.eval_output = self.evaluate(ctx)

    def next_evaluation(self):
        return "train_iter", 1000 if self.scores else 0

    def on_final_weights(self, ctx):
        current_task().report_evaluation(self.evaluate(ctx))

    def evaluate(self, ctx):
        self.before(ctx)
        self.scores.append(self.model.bias.item())
        return Evaluation(self.scores[-1:], [1], ctx.env_step, ctx.train_iter, {})


class Job:
    """Five updates, each of which adds 1 to the bias."""

    def __init__(self, stack, before=lambda ctx: None, last=lambda task: None, late=False, timeout=600):
        theirs, ours, idle = (torch.nn.Linear(1, 1).requires_grad_(False) for _ in range(3))
        theirs.bias.zero_()
        self.scorer = Scorer(ours, before)

        def learn(ctx):
            ctx.train_iter += 1
            theirs.bias += 1
            if ctx.train_iter == 5:
                last(current_task())

        def idle_until_started(ctx): ...

        self.evaluations = []
        learn.uses = Uses(cfg=build(overrides={"rank_timeout": timeout})[0])
        learn.on_evaluation = self.evaluations.append
        idle_until_started.on_start = lambda _: until(lambda: not late or self.learner.ctx.train_iter == 5)
        self.learner = Node(stack, 0, "learner", ModelExchanger(theirs), Scorer(theirs), learn, steps=5)
        dial = [self.learner.address]
        self.evaluator = Node(stack, 1, "evaluator", ModelExchanger(ours), idle_until_started, self.scorer, dial=dial)
        until(lambda: self.learner.router.links if late else self.evaluator.ctx.total_step)
        Node(stack, 2, "collector", ModelExchanger(idle), collect, dial=dial)
        self.learner.outcome.exception(60)
        self.run = self.learner.session.store.archive.run


@pytest.mark.parametrize(("late", "scores"), [(False, [0, 5]), (True, [5])])
def test_the_evaluator_scores_the_final_weights_once_even_if_it_is_slow_to_start(stack, late, scores):
    job = Job(stack, late=late)
    assert job.scorer.scores == scores
    assert (job.evaluations[-1].mean_return, job.evaluations[-1].train_iter, job.evaluations[-1].env_step) == (5, 5, 20)
    assert [row["eval_return"] for row in job.run.metrics if "eval_return" in row] == scores


def test_the_final_evaluation_may_solve_the_run(stack):
    job = Job(stack, before=lambda ctx: setattr(current_task(), "solved", ctx.train_iter == 5))
    assert job.run.summary["status"] == "solved"


def test_a_solved_run_needs_no_final_evaluation(stack):
    job = Job(stack, last=lambda task: setattr(task, "solved", True))
    job.evaluator.outcome.result(60)
    assert job.scorer.scores == [0]


def test_the_wait_for_the_final_evaluation_is_logged_and_bounded(stack, caplog, monkeypatch):
    monkeypatch.setattr("rlpipe.framework.middleware.exchange.leader._FAREWELL_SECONDS", 0)
    caplog.set_level(logging.INFO)
    released = Event()
    job = Job(stack, before=lambda ctx: ctx.train_iter and released.wait(60), timeout=0.2)
    released.set()
    assert "Waiting up to 0.2 s for node 1 to evaluate the final weights" in caplog.text
    assert "The final weights were not evaluated: node 1 took more than 0.2 s" in caplog.text
    assert (job.run.summary["status"], job.evaluations[-1].mean_return) == ("finished", 0)


def test_an_evaluator_that_fails_at_the_end_costs_only_that_evaluation(stack, caplog):
    def fail(ctx):
        if ctx.train_iter:
            current_task().router.close()
            raise ZeroDivisionError

    job = Job(stack, before=fail)
    assert "The final weights were not evaluated: node 1 is gone" in caplog.text
    assert job.run.summary["status"] == "finished"


@pytest.mark.slow
def test_a_job_with_collectors_ends_with_an_evaluation_of_its_last_weights():
    run = rlpipe.train(settings("dqn", {"policy.eval.evaluator.eval_freq": 1000}), steps=80, collectors=1)
    (best, header), (last, _) = (load_weights(run.weights_path(name)) for name in ("best", "last"))
    assert (header["env_step"], header["train_iter"]) == (80, 10)
    assert same_weights(best, last)

    rows = len(run.metrics)
    assert len(rlpipe.resume(run).metrics) == rows, "a run that had ended has no new weights to evaluate"
