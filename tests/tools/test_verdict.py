"""The verdict at the end of a run, and plain functions as policies."""

import base64
import logging
import re
from functools import partial
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure

import rlpipe
from rlpipe.cli import main
from rlpipe.config.loading import read_file
from rlpipe.framework.session.display import Progress
from rlpipe.run import Run
from rlpipe.tools.diagnosis import CHECKS
from rlpipe.tools.report.charts import _choose_scale
from rlpipe.tools.report.groups import Curve
from rlpipe.utils.numbers import readable
from tests.kit import settings
from tests.shop import Shop

SHOP, SELL = "tests.shop:Shop", "tests.tools.test_verdict:sell"


def sell(obs):
    """In `Shop` this earns five times the price."""
    return 1


class Echo(gymnasium.Env):
    """Pays its action, whose range is so wide that float32 numbers from -1 to 1 could not express it."""

    observation_space = spaces.Dict(day=spaces.Discrete(7, start=1), stock=spaces.Box(0, 1e9, (1,)))
    action_space = spaces.Box(0, 1e9, (1,))

    def reset(self, *, seed=None, options=None):
        return {"day": 3, "stock": np.float32([40])}, {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


def test_a_function_gets_the_raw_observation_and_its_action_is_exact():
    def order(obs):
        return obs["stock"] + obs["day"]

    assert rlpipe.evaluate(order, env=Echo, episodes=2).returns == [43, 43]
    rlpipe.collect(order, env=Echo, episodes=1, dataset="me/order-v0")
    assert minari.load_dataset("me/order-v0")[0].actions.tolist() == [[43]]
    assert rlpipe.evaluate(lambda obs: -5, env=Echo, episodes=1).returns == [0]


def test_a_function_for_several_agents_takes_and_returns_dicts():
    def idle(observations):
        return dict.fromkeys(observations, 0)

    kwargs = {"env.kwargs": {"spans": [[0, 5], [2, 4]], "wages": [1, 10]}}
    assert rlpipe.evaluate(idle, env="tests.teams:Roster", episodes=1, overrides=kwargs).returns == [(5 + 20) / 2]


@pytest.mark.parametrize("action", [2, 0.5, None, [0, 1], np.nan])
def test_an_illegal_action_is_refused(action):
    with pytest.raises(rlpipe.UsageError, match=r"have it return an action in Discrete\(2\)"):
        rlpipe.evaluate(lambda obs: action, env=Shop)


def test_the_command_takes_module_and_function(capsys):
    assert main(["eval", SELL, "--env", SHOP, "--set", "env.kwargs.price=1e-6"]) == 0
    assert capsys.readouterr().out.startswith("Mean return 5e-06 over 10 episodes")
    assert main(["eval", SELL]) == 2 and "name one with --env" in capsys.readouterr().err


def test_the_command_ends_with_the_verdict_and_then_the_path(capsys):
    words = f"train --algo ppo --env {SHOP} --steps 64 --set policy.collect.n_sample=64 --baseline {SELL} --out run"
    assert main(words.split()) == 0
    out, err = capsys.readouterr()
    assert re.search(r"final weights.*\n(.*best.*\n)?  baseline +5\.0 \+/- 0\.0\n  random play", out)
    assert out.splitlines()[-1] == str(Path("run").resolve()) and "random play" not in err
    assert main(["resume", "run", "--steps", "128"]) == 0
    assert "baseline" in capsys.readouterr().out


def test_python_logs_the_verdict_and_the_report_leads_with_it(caplog):
    caplog.set_level(logging.INFO)
    run = rlpipe.train(settings("ppo"), env=Shop, steps=16, baseline=partial(sell))
    assert str(run.verdict) in caplog.text
    page = rlpipe.report(run)[0].read_text()
    assert re.findall("<h2>(.*?)<", page)[0] == "Verdict" and "5.0 ± 0.0" in " ".join(page.split())
    chart = base64.b64decode(re.search(r"base64,([^\"]+)", page)[1]).decode()
    assert ">baseline<" in chart and ">random play<" in chart


def test_a_wrong_baseline_is_refused_at_the_start_but_a_lost_one_does_not_stop_a_resume(caplog, monkeypatch):
    with pytest.raises(rlpipe.UsageError, match="defines no nothing"):
        rlpipe.train(settings(), steps=8, baseline="tests.shop:nothing", out="run")
    assert not Path("run").exists()
    run = rlpipe.train(settings(), steps=8, baseline=lambda obs: 0)
    monkeypatch.delitem(rlpipe.utils.imports.named, read_file(run.config_path)["baseline"])
    assert rlpipe.resume(run, steps=16).summary["env_step"] == 16
    assert "goes on without its baseline" in caplog.text


def test_a_failure_in_the_verdict_leaves_the_run_finished(caplog):
    CHECKS.append(lambda evidence: 1 / 0)
    try:
        run = rlpipe.train(settings(), env=Shop, steps=8, baseline=sell)
    finally:
        CHECKS.pop()
    assert run.summary["status"] == "finished" and run.verdict is None and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("steps", "eval_freq", "is_scored"), [(512, 1000, 0), (10_240, 0, 0), (10_240, 1000, 1)])
def test_the_verdict_plays_only_for_an_evaluated_run_of_some_length(steps, eval_freq, is_scored, monkeypatch):
    step, played = Shop.step, []
    monkeypatch.setattr(Shop, "step", lambda *args: played.append(Path("run/summary.json").exists()) or step(*args))
    changes = {"policy.collect.n_sample": 512, "policy.learn.batch_size": 512, "env.collector_env_num": 16}
    rlpipe.train(
        settings("ppo", changes | {"policy.eval.evaluator.eval_freq": eval_freq}), env=Shop, steps=steps, out="run"
    )
    verdict = Run(Path("run")).verdict
    assert bool(verdict and verdict.scores) == any(played) == is_scored
    assert sum(played) < steps / 3


@pytest.mark.parametrize(
    ("curves", "scale"),
    [
        ([[1, 2], [5, 9]], "linear"),
        ([[1, 2], [5, 1e6]], "log"),
        ([[-1, 2], [-5, -1e6]], "symlog"),
        ([[0, 0]], "linear"),
    ],
)
def test_an_axis_is_logarithmic_where_one_run_would_flatten_the_rest(curves, scale):
    axes = Figure().subplots()
    _choose_scale(axes, [Curve(np.arange(2.0), np.array(values, float)) for values in curves], [])
    assert axes.get_yscale() == scale
    assert "$" not in axes.yaxis.get_major_formatter()(100)


def test_numbers_are_readable_at_any_scale():
    values = 0, 4, 0.01234, -1234.56, 74707.3, 1.234e-5, 1.2345678e8
    assert list(map(readable, values)) == ["0.0", "4.0", "0.0123", "-1,234.6", "74,707", "1.23e-05", "1.235e+08"]


def test_the_live_line_has_the_time_left(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    now = [0.0]
    monkeypatch.setattr("rlpipe.framework.session.display.time.monotonic", lambda: now[0])
    progress = Progress(0, 1000)
    now[0] = 10.0
    progress.update(100, {"episode_return": 2e-5})
    assert caplog.messages == ["step 100/1,000  10 steps/s  1:30 left  return 2e-05"]
