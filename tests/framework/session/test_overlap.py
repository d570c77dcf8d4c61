"""`async_mode`: the next rollout is collected while the learner trains, with a lag of exactly one iteration."""

import copy
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import RunError, UsageError
from rlpipe.envs import SerialEnvManager
from rlpipe.framework import Task, current_task
from rlpipe.framework import middleware as mw
from rlpipe.policy import DQNPolicy
from rlpipe.policy.lagging import LaggingCopy
from rlpipe.recipes import on_policy, pipeline
from tests.framework.resuming import ALGORITHMS, DQN, PPO, Crash, at_step, config, crash, newest_slot, outcome
from tests.kit import build, run, same_weights
from tests.shop import Shop, curriculum
from tests.toys import Counter

ASYNC = {"async_mode": True}
QUICK = {"max_env_step": 160, "snapshot.every_seconds": None, **ASYNC}


def collector(function):
    return mw.middleware(role="collector")(function)


def test_the_two_sides_run_at_once():
    meeting = threading.Barrier(2, timeout=30)

    @collector
    def collect(ctx):
        if ctx.total_step:
            meeting.wait()
        ctx.number, ctx.env_step = ctx.total_step, ctx.env_step + 10

    seen = []
    with Task().start(async_mode=True) as task:
        task.use(collect).use(lambda ctx: (meeting.wait(), seen.append((ctx.number, ctx.env_step))))
        task.run(3)
    assert seen == [(0, 10), (1, 20), (2, 30)]


def test_a_rollout_is_collected_with_the_weights_of_one_iteration_before():
    cfg, policy = build("ppo", {**ASYNC, "policy.learn.learning_rate": 0.1, "policy.eval.evaluator.eval_freq": 0})
    chances = []

    def look(ctx):  # before this iteration's update
        chances.append(policy.inspect(rlpipe.data.Batch(obs=torch.zeros(1, 1)))["probabilities"][0].tolist())

    contexts = run(*pipeline(cfg, policy, middleware=[look]), steps=5)
    assert [ctx.policy_lag for ctx in contexts] == [0, 1, 1, 1, 1] and len({tuple(each) for each in chances}) == 5
    for ctx, expected in zip(contexts, [chances[0], *chances], strict=False):
        first = ctx.trajectories[ctx.trajectories.obs[..., 0] == 0]
        np.testing.assert_allclose(np.exp(first.log_prob), np.take(expected, first.action), rtol=1e-5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("algo", ["dqn", "ppo", "sac"])
def test_slowing_either_side_leaves_the_weights_the_same(algo):
    def pause(ctx):
        time.sleep(0.01)

    for name, slow in {"neither": [], "learner": [pause], "collector": [collector(lambda ctx: pause(ctx))]}.items():
        rlpipe.train(config(ALGORITHMS[algo], QUICK), middleware=slow, out=name)
    assert outcome("learner") == outcome("neither") == outcome("collector")
    assert outcome("neither")["summary"]["env_step"] == 160


@pytest.mark.slow_after_first
@pytest.mark.parametrize("algo", ["ppg", "td3", "ppo-recurrent", "own", "dqn-on-device", "impala"])
def test_every_algorithm_resumes_exactly_with_a_larger_budget(algo):
    cfg = config(ALGORITHMS[algo], QUICK, {"policy.eval.evaluator.eval_freq": 0})
    rlpipe.train(cfg, out="whole")
    rlpipe.resume(rlpipe.train(cfg, steps=80, out="parts"), steps=160)
    assert outcome("parts")["weights"] == outcome("whole")["weights"]


def test_a_curriculum_changes_the_envs_between_rollouts_and_resumes_exactly():
    given = {"env": Shop, "middleware": [curriculum]}
    rlpipe.train(config(PPO, ASYNC), steps=160, out="whole", **given)
    with pytest.raises(Crash), at_step(100, crash):
        rlpipe.train(config(PPO, ASYNC), steps=160, out="parts", **given)
    rlpipe.resume("parts", **given)
    assert outcome("parts") == outcome("whole")
    cfg, policy = build("ppo", {**ASYNC, "env.env_id": Shop})
    contexts = run(*pipeline(cfg, policy, middleware=[curriculum]), steps=4)
    assert [ctx.trajectories.next_obs[0, 0, 0] for ctx in contexts] == pytest.approx([1, 1, 1.08, 1.16])


def test_an_env_that_draws_from_np_random_does_not_slow_the_learner(caplog):
    class Noisy(Counter):
        def step(self, action):
            time.sleep(np.random.uniform(0, 0.002))
            return super().step(action)

    rlpipe.train(config(DQN, QUICK), env=Noisy)
    assert "plain torch" not in caplog.text


def test_what_learning_changes_reaches_the_copy_that_acts():
    class Counting(DQNPolicy):
        def build(self):
            super().build()
            self.counts, self.tensor = {"updates": 0}, torch.nn.ParameterDict({"log": torch.zeros(())})
            self.calls = torch.zeros(())

        def learn(self, data, rng):
            self.counts["updates"] += 1
            self.tensor["log"].data += 1
            yield from super().learn(data, rng)

        def explore(self, inputs, generator):
            self.calls += 1
            total = self.counts["updates"] + 10 * self.tensor["log"] + 100 * self.settings.nstep
            return super().explore(inputs, generator) | {
                "total": total.expand(len(inputs)),
                "calls": self.calls.repeat(len(inputs)),
            }

    def change(ctx):
        policy.settings.nstep = 2

    cfg, _ = build("dqn", {**ASYNC, "policy.tape": False})
    policy = Counting(cfg.policy)
    contexts = run(*pipeline(cfg, policy, middleware=[change]), steps=4)
    assert [ctx.trajectories.total[0, 0] for ctx in contexts] == [100, 100, 211, 222]
    assert contexts[-1].trajectories.calls[-1, 0] == 16

    here, resumed = threading.current_thread(), Counting(copy.deepcopy(cfg.policy))
    lagging = LaggingCopy(policy, here)
    lagging.refresh()
    policy.acting_copies[here.ident].calls += 3
    LaggingCopy(resumed, here).load_state_dict(lagging.state_dict())
    assert resumed.acting_copies[here.ident].calls == 3


def test_each_side_has_its_own_kept_fields_and_both_may_not_change_one():
    @collector
    def note(ctx):
        ctx.keep("notes")
        ctx.notes = getattr(ctx, "notes", [])
        ctx.notes.append(ctx.total_step)
        ctx.handle = object()

    def read(ctx):
        time.sleep(0.01)
        lengths.append(len(ctx.notes))

    cfg, policy = build("ppo", ASYNC)
    lengths = []
    contexts = run(note, *on_policy(cfg, policy)[1:], read, steps=3)
    assert lengths == [1, 2, 3] and contexts[-1].renew().notes == [0, 1, 2]
    assert "trajectories" in newest_slot("run").read()["parts"]["Overlap"]["in_hand"]["fields"]
    with pytest.raises(UsageError, match=r"both .* ctx.notes"):
        run(note, *on_policy(cfg, policy)[1:], lambda ctx: ctx.notes.clear(), steps=3)


def test_an_envs_error_ends_the_run():
    class Fails(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            return super().step(action) if self.steps < 30 else 1 / 0

    with pytest.raises(RunError, match="ZeroDivisionError"):
        rlpipe.train(config(PPO, QUICK), env=Fails, eval_env=Counter, out="run")
    assert outcome("run")["summary"]["status"] == "failed"


def test_the_learners_error_stops_the_collector_before_its_envs_close(caplog):
    events, stepping = [], threading.Event()

    class Watched(Counter):
        def step(self, action):
            events.append("step")
            if len(events) > 1000:
                stepping.set()
                time.sleep(0.01)
            return super().step(action)

        def close(self):
            events.append("close")

    def fail(ctx):
        stepping.wait(30)
        crash()

    cfg, policy = build("dqn", {**ASYNC, "policy.collect.n_sample": 1000, "policy.random_collect_size": 5000})
    with pytest.raises(Crash):
        run(mw.eps_greedy_handler(cfg), mw.StepCollector(cfg, policy.collect_mode, SerialEnvManager([Watched])), fail)
    assert events[-1] == "close" and 1000 < len(events) < 1500 and "has not stopped" not in caplog.text


@pytest.mark.parametrize("side", [collector, lambda function: function])
def test_a_signal_on_either_side_ends_with_a_snapshot_that_resumes_exactly(side):
    def interrupt(ctx):
        if ctx.total_step == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    whole = rlpipe.train(config(DQN, QUICK))
    with pytest.raises(SystemExit, match="143"):
        rlpipe.train(config(DQN, QUICK), middleware=[side(interrupt)], out="parts")
    policies = (rlpipe.load_policy(x, checkpoint="last") for x in (whole, rlpipe.resume("parts", middleware=[])))
    assert same_weights(*(each.policy.weights() for each in policies))


def test_what_cannot_overlap_is_refused():
    with pytest.raises(UsageError, match="has none"), Task().start(async_mode=True) as task:
        task.use(lambda ctx: current_task()).run(1)
    _, policy = build("ppo")
    with pytest.raises(UsageError, match="must declare its policy"), Task().start(async_mode=True) as task:
        task.use(collector(lambda ctx: policy.collect_mode(rlpipe.data.Batch(obs=np.zeros((1, 1)))))).run(1)
