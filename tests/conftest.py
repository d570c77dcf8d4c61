import gc
import os
from contextlib import ExitStack

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and torch's waiting threads spin


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `slow_after_first` or `exhaustive_after_first`, mark each case but the first."""
    seen = set()
    for item in items:
        name = item.nodeid.partition("[")[0]
        for marker in ("slow", "exhaustive"):
            if name in seen and item.get_closest_marker(f"{marker}_after_first"):
                item.add_marker(marker)
        seen.add(name)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through torch and every collected test


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, request):
    """Runs write to the current folder, and child processes must find `tests.toys`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))


@pytest.fixture(autouse=True, scope="session")
def with_own_secrets_and_cache(tmp_path_factory):
    """The user's token, seal key and cache are never read or made, not even by a fixture that tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLPIPE_TOKEN", "the tests' secret")
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        yield


@pytest.fixture(autouse=True)
def with_own_datasets(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))


@pytest.fixture
def stack():
    """Closes the sockets and processes that a test enters into it."""
    with ExitStack() as stack:
        yield stack
