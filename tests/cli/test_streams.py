"""A stderr that is closed or has lost its reader, and escape codes in a user's text."""

import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import rlpipe
from rlpipe.cli import main
from rlpipe.config.dump import as_yaml
from rlpipe.framework.session import display
from rlpipe.run import Run
from tests.framework.router.helpers import LOOPBACK
from tests.kit import settings

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these use a shell and terminals")

RLPIPE = [sys.executable, "-m", "rlpipe"]
CODES, ESCAPED = "a\x1b[2J\x9b\r\x07é", r"a\x1b[2J\x9b\x0d\x07é"


def without_stderr(how, *arguments):
    if how == "closed":
        return subprocess.run(["sh", "-c", '"$@" 2>&-', "sh", *RLPIPE, *arguments], stdout=subprocess.PIPE, timeout=200)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as stderr:
        return subprocess.run([*RLPIPE, *arguments], stdout=subprocess.PIPE, stderr=stderr, timeout=200)


@pytest.fixture(autouse=True)
def with_pythons_usual_buffers(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


@pytest.mark.exhaustive_after_first
@pytest.mark.slow
@pytest.mark.parametrize("how", ["closed", "unread"])
@pytest.mark.parametrize("job", [[], ["--collectors", "1", "--address", LOOPBACK]], ids=["alone", "job"])
def test_a_run_needs_no_stderr(how, job):
    overrides = {"policy.eval.evaluator.eval_freq": 0, "env.manager": {"type": "subprocess", "workers": 1}}
    Path("dqn.yaml").write_text(as_yaml(settings("dqn", overrides)))
    done = without_stderr(how, "train", "dqn.yaml", "--steps", "16", "--out", "run", *job)
    assert done.returncode == 0
    assert done.stdout.startswith(b"Finished after 16 env steps")


@pytest.mark.parametrize("how", ["closed", "unread"])
def test_without_stderr_an_error_keeps_its_status_and_stays_out_of_stdout(how):
    done = without_stderr(how, "launch", "--main", "os.getpid", "--package", "absent")
    assert (done.returncode, done.stdout) == (2, b"")


@pytest.mark.parametrize("kind", ["none", "closed"])
def test_a_program_may_have_closed_its_stderr(kind, monkeypatch):
    with Path("stderr").open("w") as file:
        pass
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        patch.setattr(sys, "stderr", file if kind == "closed" else None)
        run = rlpipe.train(settings(), steps=16)
    assert run.summary["status"] == "finished"


def test_the_progress_bar_outlives_its_terminal(monkeypatch):
    ours, theirs = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(display, "_SECONDS_PER_FRAME", 0)
    with os.fdopen(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setattr(logging.root, "handlers", [])
        with display.log_to_stderr(), display.Progress(0, 10) as progress:
            os.close(ours)
            progress.update(5, {})
            logging.getLogger("rlpipe.test").info("a log line")
        assert sys.stderr is terminal


def test_a_log_line_shows_escape_codes_as_text(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        with display.log_to_stderr():
            logging.getLogger("rlpipe.test").info("%s\n\tmore", CODES)
    assert capsys.readouterr().err == f"{ESCAPED}\n\tmore\n"


def test_an_error_shows_escape_codes_as_text(capsys):
    assert main(["report", CODES]) == 2
    assert capsys.readouterr().err.startswith(f"error: {ESCAPED} is not a run folder")


def test_a_workers_traceback_shows_escape_codes_as_text(capfd):
    Path("script.py").write_text(f"def main():\n    raise ValueError({CODES!a})")
    assert main(["launch", "--main", "script.main"]) == 1
    assert capfd.readouterr().err.count(f"ValueError: {ESCAPED}") == 2


@pytest.mark.slow
def test_a_path_is_escaped_for_a_terminal_and_exact_for_a_program(capsys):
    Run.create(CODES, "seed: 0").metrics_path.write_text("{\n")
    assert main(["report", CODES]) == 0
    assert capsys.readouterr().out == f"{CODES}/report.html\n"

    ours, theirs = os.openpty()
    subprocess.run([*RLPIPE, "report", CODES], stdout=theirs, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with EIO
        while chunk := terminal.read(4096):
            shown += chunk
    assert f"{ESCAPED}/metrics.jsonl" in shown.decode()
    assert f"{ESCAPED}/report.html" in shown.decode()
