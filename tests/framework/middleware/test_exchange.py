"""Jobs whose nodes are threads with real sockets, and then jobs of real processes."""

import os
import signal
from collections import defaultdict
from concurrent.futures import Future
from pathlib import Path
from threading import Event, Thread

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe.config.dump import as_yaml
from rlpipe.data import Batch
from rlpipe.framework import Task, Uses
from rlpipe.framework.middleware import ContextExchanger, ModelExchanger, middleware, model_exchanger
from rlpipe.run import Run
from rlpipe.utils.errors import RunError, UsageError
from tests.framework.middleware.nodes import BATCH
from tests.framework.router.helpers import LOOPBACK, Command, Proxy, free_address, freeze, open_router, thaw, until
from tests.kit import build, mean_return, run, settings


class Node(Task):
    """A task with a router of its own, running on a thread."""

    router = None

    def __init__(self, stack, node_id, role, *pipeline, dial=(), steps=None, **place):
        super().__init__()
        self.router = open_router(stack, node_id, *dial, **place)
        self.address, self.outcome = self.router.place.listen, Future()
        self.exchanger = ContextExchanger()
        Thread(target=self._run, args=[role, pipeline, steps], daemon=True).start()
        stack.callback(self._stop)

    def _run(self, role, pipeline, steps):
        try:
            with self.start():
                self.add_role(role)
                for each in (self.exchanger, *pipeline):
                    self.use(each)
                self.run(steps)
            self.outcome.set_result(None)
        except Exception as error:
            self.outcome.set_exception(error)

    def _stop(self):
        self.finish = True
        self.outcome.exception(60)


def collect(ctx):
    ctx.trajectories = Batch(reward=np.zeros((BATCH, 1)))


def learn(ctx):
    ctx.train_iter += 1


@pytest.mark.parametrize(("algo", "lag"), [("ppo", 0), ("dqn", 1)])
def test_a_collector_acts_on_the_learners_weights_and_counters_from_its_first_step(stack, algo, lag):
    theirs, ours = (torch.nn.Linear(1, 1).requires_grad_(False) for _ in range(2))
    theirs.bias.fill_(100)
    seen, lags = [], []

    def update(ctx):
        lags.append(ctx.policy_lag)
        ctx.train_iter += 1
        theirs.bias += 1

    def act(ctx):
        seen.append((ours.bias.item() - 100, ctx.train_iter, ctx.env_step / BATCH))
        collect(ctx)

    update.uses = Uses(policy=build(algo)[1])
    learner = Node(stack, 0, "learner", ModelExchanger(theirs), update, steps=20)
    collector = Node(stack, 1, "collector", model_exchanger(ours), act, dial=[learner.address])
    learner.outcome.result(60)
    collector.outcome.result(60)

    assert seen[0] == (0, 0, 0)
    assert all(weights == updates == batches for weights, updates, batches in seen)
    assert max(lags) == lag
    ledger = learner.exchanger.summary_fields
    assert ledger["transitions_sent"] == ledger["transitions_received"] == BATCH * len(seen)
    assert ledger["transitions_consumed"] == BATCH * 20 == ledger["transitions_sent"] - ledger["transitions_queued"]


def test_a_node_of_another_build_and_a_second_learner_are_refused_while_the_job_goes_on(stack):
    def model(width):
        return ModelExchanger(torch.nn.Linear(1, width))

    learner = Node(stack, 0, "learner", model(1), learn)
    with pytest.raises(UsageError, match="give both the same config"):
        Node(stack, 1, "collector", model(2), collect, dial=[learner.address]).outcome.result(60)
    collector = Node(stack, 2, "collector", model(1), collect, dial=[learner.address])
    until(lambda: learner.ctx.total_step)
    with pytest.raises(UsageError, match="another role"):
        Node(stack, 3, "learner", model(1), learn, dial=[learner.address, collector.address]).outcome.result(60)

    before = learner.ctx.total_step
    until(lambda: learner.ctx.total_step > before + 10)
    collector.finish = True  # any node may end the job
    learner.outcome.result(60)


def configured(step, overrides=None):
    def copy(ctx):
        step(ctx)

    copy.uses = Uses(cfg=build(overrides=overrides)[0])
    return copy


def test_a_node_with_other_settings_is_refused_unless_the_learner_allows_them(stack):
    ours = {"env.kwargs": {"length": 3}, "nodes_may_differ": ["policy.other"]}
    learner = Node(stack, 0, "learner", configured(learn, ours), steps=2)
    harmless = {"seed": 5, "env.collector_env_num": 4, "policy.learn.batch_size": 4, "policy.other.eps.end": 0.5}
    other = configured(collect, {"env.kwargs": {"length": 9, "terminates": True}, **harmless})
    with pytest.raises(UsageError, match="nodes_may_differ") as refusal:
        Node(stack, 1, "collector", other, dial=[learner.address]).outcome.result(60)
    assert str(refusal.value).splitlines()[1:] == [
        "  env.kwargs.length is 3 on the learner, but 9 on the other",
        "  env.kwargs.terminates is not set on the learner, but True on the other",
    ]
    Node(stack, 2, "collector", configured(collect, {"env.kwargs": {"length": 3}, **harmless}), dial=[learner.address])
    learner.outcome.result(60)


def test_a_second_evaluator_is_named(stack, caplog):
    learner = Node(stack, 0, "learner", learn)
    for node_id in 1, 2:
        assert "evaluator" not in caplog.text
        evaluator = Node(stack, node_id, "evaluator", lambda ctx: None, dial=[learner.address])
        until(lambda: evaluator.ctx.total_step)  # noqa: B023
    assert "Node 2 is another evaluator, beside node 1" in caplog.text


def test_two_learners_are_refused_at_the_start(stack):
    first = Node(stack, 0, "learner", learn)
    for node in first, Node(stack, 1, "learner", learn, dial=[first.address]):
        with pytest.raises(UsageError, match="is a learner too"):
            node.outcome.result(60)


def test_a_learners_error_reaches_its_collectors(stack):
    learner = Node(stack, 0, "learner", lambda ctx: 1 / 0)
    with pytest.raises(RunError, match="The learner failed: ZeroDivisionError"):
        Node(stack, 1, "collector", collect, dial=[learner.address]).outcome.result(60)


@pytest.mark.slow
def test_a_learner_that_leaves_without_ending_the_job_has_a_deadline(stack):
    held = Event()
    learner = Node(stack, 0, "learner", lambda ctx: held.wait(60))
    stack.callback(held.set)
    collector = Node(stack, 1, "collector", collect, dial=[learner.address], peer_timeout=3)
    until(lambda: collector.ctx.total_step)
    learner.router.close()
    with pytest.raises(RunError, match="The learner is gone"):
        collector.outcome.result(60)


@pytest.mark.slow
def test_a_collector_that_the_learner_has_dropped_rejoins(stack):
    learner = Node(stack, 0, "learner", learn, peer_timeout=3)
    proxy = Proxy(stack, learner.address)
    collector = Node(stack, 1, "collector", collect, dial=[proxy.address])
    until(lambda: learner.ctx.total_step)
    proxy.down = True
    proxy.cut()
    until(lambda: not learner.router.links)
    before, proxy.down = learner.ctx.total_step, False
    until(lambda: learner.ctx.total_step > before + 10)
    assert collector.router.incarnation == 1


class Peer(Task):
    router = None

    def __init__(self, router):
        super().__init__()
        self.router = router


def test_events_reach_the_directly_linked_nodes_when_those_look(stack):
    hub = Peer(open_router(stack, 0, labels=["gpu"]))
    left, right = (Peer(open_router(stack, node_id, hub.router.place.listen)) for node_id in (1, 2))
    until(lambda: len(hub.router.links) == 2)
    heard = defaultdict(list)
    for name, task in {"hub": hub, "left": left, "right": right}.items():
        task.on("news", lambda value, name=name: heard[name].append(value))

    left.emit("news", "from the left")
    left.emit("news", "private", only_local=True)
    left.emit("done", np.arange(2), by="left", only_remote=True)
    assert "hub" not in heard
    (array,), keywords = hub.wait_for("done", 60)
    assert (array.tolist(), keywords) == ([0, 1], {"by": "left"})
    hub.emit("news", "from the hub", only_remote=True)
    assert right.wait_for("news", 60) == (("from the hub",), {})
    assert heard == {"left": ["from the left", "private"], "hub": ["from the left"], "right": ["from the hub"]}
    with pytest.raises(TimeoutError):
        left.wait_for("done", 0.01)

    assert hub.labels == {"gpu", "node.0"}
    assert hub.match_labels("g*") and not left.match_labels("g*")


@pytest.mark.parametrize(
    ("role", "pipeline", "cause"),
    [
        (None, ["exchanger", "learn"], "has no role"),
        ("learner", ["learn", "exchanger"], "put that first"),
        ("learner", ["model", "learn"], "add that before it"),
        ("learner", ["exchanger", "learn"], "Without ModelExchanger"),
    ],
)
def test_a_pipeline_that_could_not_work_as_a_job_is_refused(stack, role, pipeline, cause):
    policy = build()[1]
    parts = {"exchanger": ContextExchanger(), "model": ModelExchanger(policy.model)}
    parts["learn"] = middleware(role="learner")(lambda ctx: None)
    parts["learn"].uses = Uses(policy=policy)
    with Peer(open_router(stack, 0)).start() as task, pytest.raises(UsageError, match=cause):
        if role:
            task.add_role(role)
        for name in pipeline:
            task.use(parts[name])
        task.run(1)


def test_in_a_lone_process_the_exchangers_do_nothing():
    assert model_exchanger is ModelExchanger
    (ctx,) = run(ContextExchanger(skip_n_iter=1), ModelExchanger(torch.nn.Linear(1, 1)), collect)
    assert ctx.trajectories.reward.size == BATCH


def numbered(stack, *options):
    return Command(stack, "launch", "--main", "tests.framework.middleware.nodes.numbered", *options)


def pid(job, node_id, life=1):
    return int(job.says(rf"node {node_id} \w+: pid (\d+)\n", life)[life - 1])


def listed(name):
    """The numbers of the batches of each process."""
    numbers = defaultdict(list)
    for line in Path(name).read_text().split("\n")[:-1] if Path(name).exists() else ():
        numbers[int(line.split()[0])].append(int(line.split()[1]))
    return numbers


def progresses(collector):
    before = len(listed("consumed")[collector])
    until(lambda: len(listed("consumed")[collector]) > before + 10)
    made, consumed = listed("made"), listed("consumed")
    assert all(len(made[each]) <= len(consumed[each]) + 2 for each in made), "the slow learner holds collectors back"


@pytest.mark.slow
def test_every_batch_is_consumed_once_and_in_order_or_left_queued_whatever_befalls_the_collectors(stack):
    job = numbered(stack, "--parallel-workers", 3, "--address", LOOPBACK)
    steady, killed = pid(job, 1), pid(job, 2)
    progresses(killed)
    os.kill(killed, signal.SIGKILL)
    progresses(steady)

    proxy = Proxy(stack, job.address(0), budget=300_000)
    remote = numbered(stack, "--node-ids", 3, "--attach-to", proxy.address)
    late, restarted = pid(remote, 3), pid(job, 2, life=2)
    until(lambda: proxy.cuts >= 5)
    progresses(restarted)

    freeze(stack, steady)
    job.says("node 0 learner: Node 1 is silent")
    progresses(late)
    thaw(steady)
    progresses(steady)
    Path("end").touch()
    assert job.status() == remote.status() == 0

    made, consumed, summary = listed("made"), listed("consumed"), Run(Path("run")).summary
    assert consumed.keys() == {steady, killed, restarted, late}
    assert all(numbers == list(range(len(numbers))) for numbers in consumed.values())
    for node_id, lives in {"1": [steady], "2": [killed, restarted], "3": [late]}.items():
        counts = summary["nodes"][node_id]
        assert counts["joins"] == len(lives)
        assert counts["consumed"] == BATCH * sum(len(consumed[each]) for each in lives)
        assert counts["sent"] == counts["received"] == counts["consumed"] + counts["queued"]
        unsent = sum(len(made[each]) for each in lives) - counts["received"] / BATCH
        assert 0 <= unsent <= 2 * (killed in lives)
        assert counts["queued"] <= 2 * BATCH
    assert summary["transitions_consumed"] == summary["env_step"]
    assert summary["transitions_sent"] == summary["transitions_received"]
    assert summary["transitions_received"] == summary["env_step"] + summary["transitions_queued"]


@pytest.mark.slow
def test_a_collector_waits_aloud_for_its_learner_and_exits_when_that_dies(stack):
    address = free_address()
    remote = numbered(stack, "--node-ids", 1, "--attach-to", address, "--peer-timeout", 12)
    remote.says(f"Waiting for a learner at {address}")
    job = numbered(stack, "--address", LOOPBACK, "--ports", address.rpartition(":")[2])
    progresses(pid(remote, 1))
    assert listed("consumed")[pid(remote, 1)][:10] == list(range(10))

    os.kill(pid(job, 0), signal.SIGKILL)
    assert job.status() == remote.status() == 1
    assert "The learner has been silent for 12 s" in remote.log
    assert "Restart" not in remote.log


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize(("local", "attached"), [(1, 0), (2, 0), (2, 2)])
def test_updates_per_env_step_are_those_of_one_process(stack, local, attached):
    overrides = {"policy.eval.evaluator.eval_freq": 0, "policy.learn.update_per_collect": 3, "max_env_step": 800}
    alone = rlpipe.train(settings("dqn", overrides)).summary
    config = settings("dqn", {**overrides, "env.env_id": "tests.framework.middleware.nodes:Gated-v0"})
    Path("dqn.yaml").write_text(as_yaml(config))
    jobs = [Command(stack, "train", "dqn.yaml", "--out", "run", "--collectors", local, "--address", LOOPBACK)]
    if attached:
        jobs[0].says("has joined as collector")
        jobs.append(Command(stack, "train", "dqn.yaml", "--collectors", attached, "--attach-to", jobs[0].address(0)))
    jobs[0].says("has joined as collector", local + attached)
    Path("go").touch()
    assert {job.status() for job in jobs} == {0}

    summary = Run(Path("run")).summary
    assert (summary["env_step"], summary["train_iter"]) == (alone["env_step"], alone["train_iter"]) == (800, 300)
    assert [node["received"] > 0 for node in summary["nodes"].values()] == [True] * (local + attached)


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cartpole_ppo", "cartpole_ppg"])
def test_policy_gradients_solve_cartpole_with_two_collectors(preset):
    result = rlpipe.train(preset, collectors=2)
    assert result.summary["status"] == "solved"
    assert result.summary["best_eval_return"] >= 475
    assert any(row.get("policy_lag") for row in result.metrics)
    assert mean_return(result) > 300
