"""What only a real process shows: its imports, its streams and its terminal."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

TRAIN = [sys.executable, "-m", "rlpipe", "train", "cartpole_ppo", "--steps", "1024", "--out", "run"]


@pytest.mark.parametrize(
    "arguments", [["-c", "import rlpipe"], ["-c", "import rlpipe.envs"], ["-m", "rlpipe", "--help"]]
)
def test_torch_is_not_imported_by(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rlpipe" in imported
    assert "torch" not in imported


@pytest.mark.slow
def test_without_a_terminal_results_go_to_stdout_and_plain_logs_to_stderr():
    done = subprocess.run(TRAIN, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[1:] == [str(Path("run").resolve())]
    assert "Where the time went" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.slow
def test_a_terminal_shows_a_bar_with_steps_speed_and_returns():
    ours, theirs = pytest.importorskip("pty").openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen(TRAIN, stdout=subprocess.PIPE, stderr=theirs, env=env) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with EIO
            while chunk := terminal.read(4096):
                shown += chunk
        out = process.stdout.read()
    screen = shown.decode()
    assert process.returncode == 0, screen
    assert out.startswith(b"Finished after 1,024 env steps")
    for part in ("step 1,024/1,024", "steps/s", "return ", "eval "):
        assert part in screen
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l"), "the cursor stays hidden"
