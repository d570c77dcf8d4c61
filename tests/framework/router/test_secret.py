from concurrent.futures import ThreadPoolExecutor

import pytest

from rlpipe.framework.router.secret import advice, job_secret
from rlpipe.utils.errors import UsageError


@pytest.fixture
def token(tmp_path, monkeypatch):
    monkeypatch.delenv("RLPIPE_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "rlpipe" / "token"


def test_racing_launchers_make_one_private_file(token):
    with ThreadPoolExecutor(8) as pool:
        secrets = set(pool.map(lambda _: job_secret(), range(8)))
    assert secrets == {token.read_bytes().strip()}
    assert len(secrets.pop()) == 64
    assert token.stat().st_mode & 0o777 == 0o600
    assert list(token.parent.iterdir()) == [token]
    assert f"Copy {token}" in advice()


def test_the_variable_comes_first(token, monkeypatch):
    monkeypatch.setenv("RLPIPE_TOKEN", "given\n")
    assert job_secret() == b"given"
    assert not token.exists()


def test_an_empty_or_public_file_is_refused(token):
    job_secret()
    token.write_text("\n")
    with pytest.raises(UsageError, match="is empty"):
        job_secret()
    token.chmod(0o644)
    with pytest.raises(UsageError, match="chmod 600"):
        job_secret()
