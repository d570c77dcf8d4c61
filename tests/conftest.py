from contextlib import ExitStack

import pytest


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, request):
    """Runs write to the current folder, and child processes must find `tests.toys`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))


@pytest.fixture(autouse=True)
def with_own_job_secret(tmp_path_factory, monkeypatch):
    """The user's token is never read or made."""
    monkeypatch.setenv("RLPIPE_TOKEN", "the tests' secret")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))


@pytest.fixture
def stack():
    """Closes the sockets and processes that a test enters into it."""
    with ExitStack() as stack:
        yield stack
