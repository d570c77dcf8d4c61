"""`rlpipe.train` with an env that has no id: metrics, curricula, held-out evaluation and resuming."""

import json
import logging
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import pytest
import torch
from gymnasium import spaces
from nbclient import NotebookClient

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.config.dump import as_yaml
from rlpipe.framework import current_task
from rlpipe.run import Run
from rlpipe.run.events import read_events
from tests.framework.resuming import DQN, PPO, Crash, at_step, config, crash, outcome
from tests.framework.router.helpers import LOOPBACK, Torchrun
from tests.shop import Masked, Pendulum, Shop, Talking, broken, curriculum
from tests.toys import Counter

ONE = Shop()
COST = {"env.info_keys": {"cost": "sum"}}
QUICK = {"max_env_step": 96, "snapshot.every_seconds": None}


class Counter3(Counter):
    def __init__(self, length=3, space=Shop.observation_space):
        super().__init__(length)
        self.observation_space = space

    def observe(self):
        return super().observe().repeat(3)


def train(*changes, algo=PPO, **arguments):
    return rlpipe.train(config(algo, QUICK, *changes), **{"env": Shop, **arguments})


def values(run, name):
    return [row[name] for row in run.metrics if name in row]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("manager", ["base", "subprocess", "vector"])
def test_any_callable_is_an_env_and_its_info_is_logged(manager):
    run = train(COST, {"env.manager.type": manager}, env=lambda: Shop(2.0), eval_env=partial(Shop, price=-1.0))
    found = {name: set(values(run, name)) for row in run.metrics for name in row if "_info/" in name}
    assert found == {
        "episode_info/cost": {15},
        "episode_info/is_success": {1},
        "eval_info/cost": {15},
        "eval_info/is_success": {0},
    }


def test_a_middleware_reads_info_shapes_rewards_and_logs_everywhere(caplog, monkeypatch):
    def penalise(ctx):
        assert ctx.train_data is None and ctx.trajectories.info.tip[:5, 0].sum() == 7.5
        ctx.trajectories.reward -= ctx.trajectories.info.tip
        current_task().log("tips", ctx.trajectories.info.tip.max())

    caplog.set_level(logging.INFO)
    monkeypatch.setattr("rlpipe.framework.session.display._SECONDS_PER_LINE", 0)
    run = train({"env.info_keys": {"tip": "sum"}}, middleware=[penalise])
    assert set(values(run, "tips")) == {5} and "tip 7.5  is_success 1  tips 5" in caplog.text
    events = read_events(next(run.path.glob("tensorboard/*")))
    assert {"tips", "episode_info/tip"} <= {value.tag for event in events for value in event.summary.value}
    assert main(["report", str(run.path)]) == 0
    assert all(f">{name}<" in (run.path / "report.html").read_text() for name in ("tips", "eval_info/tip"))


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "manager"), [(PPO, "base"), (DQN, "base"), (PPO, "subprocess")])
def test_a_curriculum_resumes_exactly(algo, manager, caplog):
    cfg = config(algo, COST, {"max_env_step": 240, "env.manager.type": manager})
    given = {"env": lambda: Shop(), "middleware": [curriculum]}
    whole = rlpipe.train(cfg, out="whole", **given)
    with pytest.raises(Crash), at_step(100, crash):
        rlpipe.train(cfg, out="parts", **given)
    with pytest.raises(Crash), at_step(170, crash):
        rlpipe.resume("parts", **given)
    rlpipe.resume("parts", **given)
    assert outcome("parts") == outcome("whole") and "anew" not in caplog.text
    assert values(whole, "episode_return")[-1] > 2


def test_a_curriculum_outlasts_a_resume_that_starts_new_episodes():
    def once(ctx):
        seen.append((current_task().envs.get_attr("level"), current_task().envs.get_attr("price")))
        if ctx.total_step == 0:
            current_task().envs.call("promote")
            current_task().envs.call("spoil")
            current_task().envs.set_attr("price", 5)

    seen = []
    run = train({"env.manager.type": "vector"}, middleware=[once])
    rlpipe.resume(run, steps=128, middleware=[once])
    rlpipe.resume(run, steps=160, middleware=[once], overrides={"env.manager.type": "base", "env.collector_env_num": 4})
    assert seen[-3:] == [([1] * count, [5] * count) for count in (2, 4, 4)]


@pytest.mark.parametrize("env", [Pendulum, "tests.shop:Pendulum"])
def test_a_class_is_not_taken_for_a_registered_env_of_its_name(env):
    run = rlpipe.resume(train({"env.kwargs.max_episode_steps": 2}, env=env), steps=128)
    assert rlpipe.evaluate(run, video="film.gif").lengths == [5] * 10 and Path("film.gif").exists()


def test_the_runs_kwargs_go_only_to_an_env_that_is_known_to_be_its_own():
    short = {"env.kwargs.max_episode_steps": 2}
    assert rlpipe.evaluate(train(short), env="tests.shop:Shop", episodes=1).lengths == [2]
    assert rlpipe.evaluate(train(short, env=partial(Shop)), env=partial(Shop), episodes=1).lengths == [5]


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"env": Shop()}, r"must be a new one.*lambda: Shop"),
        ({}, {"env": lambda: ONE}, "same env twice"),
        ({"env.manager.type": "vector"}, {"env": lambda: ONE}, "same env twice"),
        ({}, {"eval_env": partial(Counter3, space=spaces.Discrete(3))}, "same spaces"),
        ({}, {"env": broken}, r"raised KeyError\('stock'\) at .*shop.py:\d+"),
        ({}, {"env": lambda: 3}, "Expected a gymnasium.Env"),
        ({}, {"env": "tests.shop:Shoppe"}, "module:Class"),
        ({"env.kwargs.prize": 1}, {}, "prize.*env.kwargs"),
        ({}, {"eval_env": Counter}, "eval_env.*same spaces"),
        ({"env.info_keys": {"costs": "sum"}}, {}, "'costs'.*it has .*'cost'"),
        ({"env.info_keys": {"costs": "sum"}}, {"collectors": 1}, "'costs'"),
        ({"env.info_keys": {"note": "sum"}}, {}, "'note'.*one number"),
        ({"env.info_keys": ["cost"]}, {}, r"\{cost: sum}"),
        ({}, {"middleware": curriculum}, "takes a list"),
        ({}, {"middleware": [lambda ctx: current_task().envs.set_attr("prise", 1)]}, "attribute 'prise'"),
        ({}, {"middleware": [lambda ctx: current_task().log("rewards", ctx.trajectories.reward)]}, "one number"),
        ({}, {"env": Talking}, r"'mission'.*env.obs_keys to \[numbers, more]"),
        ({"env.obs_keys": ["number"]}, {"env": Talking}, "the observation has numbers, more, mission"),
        ({"env.obs_keys": ["numbers"]}, {}, "parts of a Dict"),
        ({}, {"init_from": "nowhere"}, "init_from takes a run"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(changes, arguments, message):
    with pytest.raises(UsageError, match=message):
        train(changes, out="run", **arguments)
    assert not list(Path().iterdir())


def test_what_cannot_be_found_again_is_asked_for(capsys):
    run = train(env=lambda: Shop(), middleware=[curriculum])
    with pytest.raises(UsageError, match=r"rlpipe.resume\(run, env=..., middleware=...\)"):
        rlpipe.resume(run)
    assert main(["eval", str(run.path)]) == 2 and "--env module:Class" in capsys.readouterr().err
    assert main(["eval", str(run.path), "--env", "tests.shop:Shop"]) == 0
    assert rlpipe.resume(run, steps=128, env=Shop, middleware=[]).summary["env_step"] == 128


def test_best_is_scored_again_when_an_unnamed_env_has_changed():
    run = train(eval_env=lambda: Counter3(9))
    assert rlpipe.resume(run, steps=128, eval_env=lambda: Counter3(2)).summary["best_eval_return"] == 2


@pytest.mark.slow
def test_a_class_in_a_module_works_from_the_command_line_and_from_another_folder():
    Path("code").mkdir()
    shutil.copy(Path(__file__).with_name("shop.py"), "code/my_shop.py")
    Path("code/short.yaml").write_text(as_yaml(config(PPO, QUICK, COST, {"env.manager.type": "subprocess"})))

    def command(*words, folder="."):
        done = subprocess.run([sys.executable, "-m", "rlpipe", *words], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    command("train", "short.yaml", "--env", "my_shop:Shop", "--out", "../run", folder="code")
    command("resume", "run", "--steps", "128")
    changes = "--set", "env.kwargs.price=-1", "--set", "env.kwargs.max_episode_steps=2"
    result = json.loads(command("eval", "run", "--json", *changes))
    assert (result["lengths"], result["info"]) == ([2] * 10, {"cost": 3, "is_success": 0})


def test_evaluate_takes_the_held_out_env_another_or_a_changed_one():
    run = train(COST, {"env.kwargs.max_episode_steps": 3}, eval_env=Shop)
    result = rlpipe.evaluate(run, episodes=3)
    assert (result.lengths, result.infos["cost"], result.info) == ([5] * 3, [15] * 3, {"cost": 15, "is_success": 1})
    assert rlpipe.evaluate(run, env=partial(Shop, -1.0)).info["is_success"] == 0
    assert rlpipe.evaluate(run, overrides={"env.info_keys.tip": "max"}).info["tip"] == 5
    for arguments, message in [
        ({"env": Counter}, "same spaces"),
        ({"episodes": 0}, "at least 1"),
        ({"overrides": {"policy.nstep": 2}}, "no effect"),
        ({"overrides": {"env.price": 2}}, "env.kwargs"),
    ]:
        with pytest.raises(UsageError, match=message):
            rlpipe.evaluate(run, **arguments)


@pytest.mark.parametrize("algo", [PPO, DQN])
def test_an_envs_action_masks_are_obeyed_unless_mask_method_is_false(algo):
    illegal = {"env.info_keys": {"illegal": "sum"}}
    run = train(illegal, algo=algo, env=Masked)
    assert {*values(run, "episode_info/illegal"), *values(run, "eval_info/illegal")} == {0}
    policy = rlpipe.load_policy(run)
    assert [policy.act([1, 0, 0], {"action_mask": mask}) for mask in ([1, 0], [0, 1])] == [0, 1]
    with pytest.raises(UsageError, match=r"trained with the env's action_masks\(\)"):
        policy.act([1, 0, 0])
    assert max(values(train(illegal, {"env.mask_method": False}, algo=algo, env=Masked), "episode_info/illegal")) > 0


@pytest.mark.parametrize("manager", ["base", "vector"])
def test_obs_keys_choose_what_the_policy_sees_and_it_takes_the_whole_observation(manager):
    run = train({"env.obs_keys": ["numbers"], "env.manager.type": manager}, env=Talking)
    policy = rlpipe.load_policy(run)
    assert policy.policy.settings.model.obs_shape == [[3]] and policy.act(Talking().reset(seed=0)[0]) in (0, 1)
    assert rlpipe.evaluate(run, episodes=1).lengths == [5]


@pytest.mark.slow
def test_collectors_get_the_learners_curriculum_and_send_their_info():
    def set_once(ctx):
        if ctx.total_step == 0:
            current_task().envs.set_attr("price", -2.0)
        ctx.trajectories.info.cost += 100
        current_task().log("largest", ctx.trajectories.info.cost.max())

    run = train(COST, steps=320, middleware=[set_once], collectors=2, address=LOOPBACK)
    rlpipe.resume(run, steps=640, middleware=[set_once])
    assert values(run, "episode_info/is_success")[-4:] == [0] * 4 and values(run, "eval_info/is_success")[-1] == 1
    assert set(values(run, "episode_info/cost")) == {15} and set(values(run, "largest")) == {105}


@pytest.mark.slow
def test_two_ranks_pool_their_info_and_start_from_the_same_weights(stack):
    first = train(out="first")
    Path("ranks.py").write_text(
        "from tests.test_own_env import *\nfrom rlpipe.utils.command import launched_rank\n"
        "changes = {'policy.learn.learning_rate': 1e-12, 'policy.learn.value_norm': False}\n"
        "run = train(COST, changes, env=lambda: Shop(launched_rank()), init_from='first', out='run', "
        "middleware=[lambda ctx: torch.save(current_task().setup.policies[0].weights(), f'{launched_rank()}.pt')])"
    )
    assert Torchrun(stack, "--nproc-per-node", 2, "ranks.py").status() == 0
    assert set(values(Run(Path("run")), "episode_info/is_success")) == {0.5}
    trained, began = torch.load("1.pt"), dict(rlpipe.load_policy(first).policy.model.named_parameters())
    torch.testing.assert_close({name: trained[name] for name in began}, began)


@pytest.mark.slow
def test_a_script_that_is_killed_resumes_with_the_printed_command():
    Path("script.py").write_text(
        "import os, signal, sys\nfrom tests.test_own_env import *\nclass Local(Shop): pass\n"
        "def kill(ctx):\n    if ctx.env_step == 160 and os.environ.get('KILL'): os.kill(os.getpid(), signal.SIGKILL)\n"
        "cfg = config(PPO, COST, {'max_env_step': 320, 'env.manager.type': 'subprocess'})\n"
        "rlpipe.train(cfg, env=Local, middleware=[curriculum, kill], out=sys.argv[1])"
    )
    subprocess.run([sys.executable, "script.py", "whole"], check=True)
    assert subprocess.run(["env", "KILL=1", sys.executable, "script.py", "parts"]).returncode == -signal.SIGKILL
    with pytest.raises(UsageError, match="RLPIPE_RESUME") as refusal:
        rlpipe.resume("parts")
    subprocess.run(str(refusal.value).splitlines()[-1], shell=True, check=True)
    assert outcome("parts") == outcome("whole")


@pytest.mark.slow
def test_in_a_notebook_progress_updates_in_place_and_a_run_shows_its_curve():
    cells = [
        "import rlpipe\nfrom tests.shop import Shop, curriculum\nclass Local(Shop): pass",
        "cfg = {'env': {'manager': {'type': 'subprocess'}}, 'policy': {'type': 'ppo', 'collect': {'n_sample': 64}}}\n"
        "run = rlpipe.train(cfg, steps=2048, env=Local, middleware=[curriculum], out='<b>run')\nrun",
        "rlpipe.evaluate(rlpipe.resume(run, steps=2112, middleware=[curriculum]))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=120, kernel_name="python3").execute()
    progress, card = (each.data["text/html"] for each in notebook.cells[1].outputs if "data" in each)
    assert 'value="2048" max="2048"' in progress and "price" in progress
    assert "&lt;b&gt;run" in card and "finished, env steps 2,048" in card and card.count("<polyline") == 2
    assert "is_success 1" in notebook.cells[2].outputs[-1].data["text/plain"]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_minigrid_is_solved_from_the_command_line():
    env = "--env", "minigrid:MiniGrid-Empty-5x5-v0", "--set", "env.obs_keys=[image,direction]"
    env += (
        "--set",
        "policy.collect.n_sample=256",
        "--set",
        "policy.learn.epoch_per_collect=2",
    )  # sooner than the defaults
    env += "--set", "policy.eval.evaluator.eval_every_steps=2048"
    assert (
        main(["train", "--algo", "ppo", *env, "--set", "env.stop_value=0.9", "--steps", "60000", "--out", "run"]) == 0
    )
    assert Run.open("run").summary["status"] == "solved" and rlpipe.evaluate("run").mean_return > 0.9
