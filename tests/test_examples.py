import ast
import runpy
from pathlib import Path

import pytest

from rlpipe.run import Run
from tests.kit import mean_return

EXAMPLES = Path(__file__).parents[1] / "examples"
TRAIN_TO_A_SCORE = {"dqn", "ppo", "ppg"}
SLOW = {*TRAIN_TO_A_SCORE, "bit_flipping"}


def single_process_examples():
    for path in sorted(EXAMPLES.glob("*.py")):
        if not path.stem.endswith(("_distributed", "_ddp", "a2c", "within_a_limit", "connect_four")):
            yield pytest.param(path, id=path.stem, marks=pytest.mark.slow if path.stem in SLOW else ())


@pytest.mark.slow
@pytest.mark.parametrize("path", list(single_process_examples()))
def test_an_example_trains_one_run_to_its_end(path, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")

    (run,) = [Run(summary.parent) for summary in Path().rglob("summary.json")]
    assert run.summary["status"] in ("solved", "finished")
    assert run.summary["env_step"] > 0
    assert run.summary["train_iter"] > 0
    if path.stem in TRAIN_TO_A_SCORE:
        assert run.summary["status"] == "solved"
        assert mean_return(run) > 150
    if path.stem == "bit_flipping":
        assert [row for row in run.metrics if "eval_return" in row][-1]["eval_info/is_success"] > 0.9
    if path.stem == "own_env":
        assert [row for row in run.metrics if "eval_return" in row][-1]["eval_info/is_success"] == 1
    if path.stem == "self_play":
        assert "rating" in run.summary["best_eval_info"] and run.summary["best_eval_return"] > 0
    if path.stem == "custom_middleware":
        assert "drift" in run.metrics[0]
        assert run.summary["env_step"] < 100_000


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_heuristic_becomes_an_exported_policy_that_keeps_a_limit(capsys):
    runpy.run_path(str(EXAMPLES / "within_a_limit.py"), run_name="__main__")
    info, _, exported = capsys.readouterr().out.strip().rpartition(" ")
    assert 100 < ast.literal_eval(info)["kwh"] < 126 and "heater_act" in Path(exported).read_text()
