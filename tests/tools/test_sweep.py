"""Sweeps and searches, with real processes."""

import json
import os
import re
import signal
import statistics
from pathlib import Path

import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.cli.sweep import _values
from rlpipe.config import load_config
from rlpipe.config.dump import as_yaml
from rlpipe.run import Run
from rlpipe.tools.sweep import pool
from rlpipe.tools.sweep.plan import Job, claim, grid_jobs
from tests.framework.resuming import DQN, PPO, Crash, at_step, config, crash, outcome
from tests.framework.router.helpers import LOOPBACK, Command, is_alive, until
from tests.shop import Shop

RATE = "policy.learn.learning_rate"
SHORT = config(PPO, {"max_env_step": 64, "snapshot.every_seconds": None})


@pytest.fixture
def short():
    Path("short.yaml").write_text(as_yaml(SHORT))
    return "short.yaml"


@pytest.fixture
def in_this_process(monkeypatch):
    """Each run trains at once and without a process, for the tests of what is run."""
    started = []

    def start(self, job):
        started.append(job.name)
        try:
            rlpipe.train(job.config, out=job.folder, resume=True)
        except rlpipe.RunError as error:
            self.failures[job.name] = str(error)
        self.ended = [*getattr(self, "ended", ()), job]

    def wait(self):
        return vars(self).pop("ended", [])

    monkeypatch.setattr(pool.Pool, "start", start)
    monkeypatch.setattr(pool.Pool, "wait", wait)
    monkeypatch.setattr(pool.Pool, "has_room", property(lambda self: not hasattr(self, "ended")))
    return started


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"--grid {RATE}=0.1,-1", "learning_rate=-1: .*greater than 0"),
        ("--grid policy.learn.lerning_rate=1,2", "did you mean policy.learn.learning_rate"),
        ("--grid policy.nothing_like_it=1,2", "nothing_like_it is not a setting; policy has"),
        ("--grid policy.model.depth=1,2", "no setting policy.model.depth"),
        ("--grid seed=1,2", "--seeds"),
        (f"--grid {RATE}=", "takes each KEY once"),
        (f"--grid {RATE}=1e-3,0.001", "twice"),
        (f"--grid {RATE}=1,2 --seeds 1-9000", "18,000 runs"),
        ("--seeds 1,1", "different whole numbers"),
        ("--set max_env_step=null", "--steps"),
        ("--set trackers=[wandbb]", "choose from wandb"),
        ("--shard 3/2", "from 0 to N - 1"),
        ("--trials 3", "--search"),
        (f"--search {RATE}=log:1e-2:1e-5", "empty"),
        (f"--search {RATE}=uniform:-1:1", "greater than 0"),
        (f"--search {RATE}=normal:0:1", "log:LOW:HIGH"),
        (f"--search {RATE}=1", "two or more"),
        (f"--search {RATE}=1,2 --seeds 0-2", "leave that out"),
        (f"--search {RATE}=1,2 --grid policy.recompute_adv=true,false", "neither"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(short, line, message, capsys):
    assert main(["sweep", short, "--out", "sweep", *line.split()]) == 2
    assert re.search(message, capsys.readouterr().err) and not Path("sweep").exists()


def test_an_empty_range_of_seeds_is_refused(short, capsys):
    with pytest.raises(SystemExit):
        main(["sweep", short, "--out", "sweep", "--seeds", "5-3"])
    assert "0 seeds" in capsys.readouterr().err


def test_the_same_sweep_again_does_only_what_is_new_and_another_is_refused(in_this_process):
    rlpipe.sweep(SHORT, out="sweep", seeds=[1], grid={RATE: [0.1]})
    result = rlpipe.sweep(SHORT, out="sweep", seeds=[1, 2], grid={RATE: [0.1, 0.2]})
    assert len(in_this_process) == len(set(in_this_process)) == len(result.runs) == 4
    settings = [load_config(run.config_path) for run in result.runs]
    assert [(x.seed, x.policy.learn.learning_rate) for x in settings] == [(1, 0.1), (1, 0.2), (2, 0.1), (2, 0.2)]
    assert "learning_rate 0.2  2 " in str(result)
    for arguments, message in [({"steps": 128}, "max_env_step was 64 there"), ({"search": {RATE: [1, 2]}}, "--search")]:
        with pytest.raises(UsageError, match=f"holds another sweep.*{message}"):
            rlpipe.sweep(SHORT, out="sweep", **arguments)
    with pytest.raises(UsageError, match="it is of config"):
        rlpipe.sweep("cartpole_ppo", out="sweep")
    with pytest.raises(UsageError, match="not a sweep"):
        rlpipe.sweep(SHORT, out=result.runs[0].path)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_do_each_run_once_however_they_are_numbered(in_this_process, first):
    done = [rlpipe.sweep(SHORT, out="sweep", seeds=range(4), shard=(first + index, 3)).runs for index in range(3)]
    assert sorted(map(len, done)) == [1, 1, 2] and len(set(in_this_process)) == len(in_this_process) == 4


def test_values_that_look_alike_as_file_names_get_folders_of_their_own():
    grid = {"env.kwargs.crash_file": ["../a", ".._a", "A" * 300, "a" * 300]}
    jobs = grid_jobs(Path("sweep"), {"shop": load_config(SHORT, {"env.env_id": "tests.shop:Shop"})}, grid, [0])
    assert len({job.name.lower() for job in jobs}) == 4 and all(len(job.folder.parts) == 3 for job in jobs)


@pytest.mark.slow
def test_a_search_prunes_goes_on_as_if_unbroken_and_scores_its_winner_on_fresh_seeds(in_this_process):
    """The return is five times the price."""
    shop = config(DQN, {"max_env_step": 80, "env.env_id": "tests.shop:Fixed", "snapshot.enabled": False})
    search = {"search": {"env.kwargs.price": "uniform:1:2", "policy.nstep": [1, 2]}, "seeds": [7, 8]}
    whole = rlpipe.sweep(shop, out="whole", trials=12, **search)
    rlpipe.sweep(shop, out="parts", trials=11, **search)
    rlpipe.sweep(shop, out="parts", trials=12, **search)
    trials, in_parts = (json.loads(Path(name, "trials.json").read_text())["trials"] for name in ("whole", "parts"))
    assert trials == in_parts and [trial["state"] for trial in trials[:5]] == ["complete"] * 5
    prices = [trial["params"]["env.kwargs.price"] for trial in trials]
    for number in range(5, 12):
        earlier = [price for price, x in zip(prices[:number], trials, strict=False) if x["state"] == "complete"]
        assert (trials[number]["state"] == "pruned") == (prices[number] < statistics.median(earlier))
    assert any(trial["state"] == "pruned" for trial in trials)
    assert whole.best["env.kwargs.price"] == max(prices) == load_config("whole/best.yaml").env.kwargs.price
    assert [load_config(run.config_path).seed for run in whole.runs] == [7, 8, 7, 8]
    assert len(Path(rlpipe.report("whole", out="a.csv")[0]).read_text().splitlines()) == 3  # the trials are left out


def test_a_search_goes_on_after_an_interruption_a_failure_and_a_wrong_metric_and_repeats_no_point(in_this_process):
    def search(**arguments):
        changes = {"env.env_id": Shop, "env.stop_value": -1}
        return rlpipe.sweep(SHORT, out="search", search={RATE: [0.1, 0.2]}, seeds=[1], overrides=changes, **arguments)

    with pytest.raises(UsageError, match=r"one of .*eval_return"):
        search(metric="eval_retrun")
    with pytest.raises(Crash), at_step(32, crash):
        search(metric="train_iter")
    record = json.loads(Path("search/trials.json").read_text())
    record["trials"][0] |= {"state": "failed", "error": "It was killed by SIGKILL"}
    Path("search/trials.json").write_text(json.dumps(record))
    assert search(metric="train_iter").failures == {}
    trials = json.loads(Path("search/trials.json").read_text())["trials"]
    assert sorted((trial["params"][RATE], trial["score"]) for trial in trials) == [(0, 8), (1, 8)]
    assert load_config("search/best.yaml").env.env_id == "tests.shop:Shop"
    with pytest.raises(UsageError, match="a search by train_iter"):
        search()


def test_a_run_that_failed_is_taken_up_again_and_lambdas_are_refused(in_this_process):
    with pytest.raises(Crash), at_step(32, crash):
        rlpipe.sweep(SHORT, out="sweep")
    assert rlpipe.sweep(SHORT, out="sweep").runs[0].summary["env_step"] == 64
    with pytest.raises(UsageError, match="name lambdas"):
        rlpipe.sweep(SHORT, out="other", grid={"env.env_id": [lambda: Shop(1), lambda: Shop(2)]})


def test_a_grid_takes_lists_in_either_brackets():
    assert _values("--grid", ["a=(8,8),(4)", "b=[1,2],null"]) == {"a": [[8, 8], [4]], "b": [[1, 2], None]}


@pytest.mark.parametrize("collectors", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_evaluations_can_go_by_env_steps(collectors):
    pace = {"policy.eval.evaluator": {"eval_freq": 0, "eval_every_steps": 160}, "snapshot.every_seconds": None}
    options = {"collectors": collectors, "address": LOOPBACK} if collectors else {}
    run = rlpipe.train(config(DQN, pace), steps=1600 if collectors else 320, **options)
    if not collectors:
        rlpipe.resume(run, steps=400)
    steps = [row["env_step"] for row in run.metrics if "eval_return" in row]
    if collectors:
        assert len(steps) > 2 and len({step // 160 for step in steps}) == len(steps)
    else:
        assert steps == [0, 160, 320, 400]


@pytest.mark.slow
def test_a_failed_run_is_listed_with_its_cause_and_stops_no_other(short, capsys):
    line = f"sweep {short} --env tests.shop:Shop --grid env.kwargs.price=1e39,1 --out sweep"
    assert main(line.split()) == 1
    assert re.search(r"Failed: short,price=1e\+39_\w+/seed_0: .*NaN or infinite", capsys.readouterr().out)
    assert [Run(path.parent).summary["status"] for path in Path("sweep").glob("*price=1_*/*/summary.json")] == [
        "finished"
    ]


def test_a_sweep_that_had_an_unused_key_goes_on_without_it():
    claim(Path("old"), {"a": {**SHORT, "gamma": 0.5, "async_mode": True}})
    with pytest.raises(UsageError, match=r"another sweep: async_mode was True there, and is not set now\. Name"):
        claim(Path("old"), {"a": SHORT})


def test_a_stopping_sweep_names_a_frozen_run_and_kills_it(monkeypatch, caplog):
    monkeypatch.setattr(pool, "_FROZEN_SECONDS", 0.2)
    caplog.set_level("INFO")
    with pool.Pool.open(1, 1) as runs:
        runs.start(Job("a/seed_0", Path("a/seed_0"), SHORT))
        process = runs._running["a/seed_0"].process
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            runs.wait()
        assert process.returncode == -signal.SIGKILL
    assert "Waiting for a/seed_0" in caplog.text and "a/seed_0 does not respond" in caplog.text


def children(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.slow
def test_a_sweep_that_is_killed_or_stopped_leaves_no_process_and_ends_with_the_same_weights(stack, short):
    def command(out):
        grid = "--seeds", "0-2", "--grid", f"{RATE}=1e-3,1e-2"
        return Command(stack, "sweep", short, *grid, "--steps", 2400, "--jobs", 2, "--out", out)

    assert command("whole").status() == 0
    for number, begun in (signal.SIGKILL, 3), (signal.SIGTERM, 5):
        sweep = command("parts")
        until(lambda begun=begun: sum(bool(x.stat().st_size) for x in Path("parts").rglob("metrics.jsonl")) >= begun)
        workers = children(sweep.process.pid)
        sweep.process.send_signal(number)
        assert sweep.status() in (-signal.SIGKILL, 143) and workers
        until(lambda workers=workers: not any(map(is_alive, workers)))
    last = command("parts")
    assert last.status() == 0 and "have already finished" in last.log
    assert any("Resuming at" in path.read_text() for path in Path("parts").rglob("*.log"))
    folders = [path.parent.relative_to("whole") for path in Path("whole").rglob("summary.json")]
    assert len(folders) == 6 and all(outcome("parts" / each) == outcome("whole" / each) for each in folders)


def test_a_sweeps_runs_do_not_inherit_the_id_of_one_tracked_run(monkeypatch):
    start_child, show = pool.start_child, ["sh", "-c", "env | grep =given"]
    monkeypatch.setattr(pool, "start_child", lambda _, env, output: start_child(show, env, output))
    for name in ("WANDB_RUN_ID", "MLFLOW_RUN_ID", "WANDB_PROJECT"):
        monkeypatch.setenv(name, "given")
    [job] = grid_jobs(Path("sweep"), {"a": load_config(SHORT)}, {}, [0])
    with pool.Pool.open(1, 1) as runs:
        runs.start(job)
        until(runs.wait)
    assert re.findall(r"(\w+)=given", job.log_path.read_text()) == ["WANDB_PROJECT"]
