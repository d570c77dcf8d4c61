import pytest


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch, request):
    """Runs write to the current folder, and child processes must find `tests.toys`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
