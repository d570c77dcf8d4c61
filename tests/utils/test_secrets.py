import pytest

from rlpipe.utils.secrets import redacted, redacted_message, secrets_in


@pytest.mark.parametrize(
    "tree",
    [
        {"env": {"kwargs": {"api_key": "MARKER"}}},
        {"env.kwargs.credentials.user": "MARKER"},
        {"wrappers": [{"Remote": {"accessToken": "MARKER"}}]},
        {"headers": {"X-Api-Key": "MARKER", "other": "Bearer MARKER"}},
        {"AWS_SECRET_ACCESS_KEY": ["MARKER"]},
        {"uri": "postgresql://me:MARKER@host/db"},
        {"uri": "https://MARKER@host/repo"},
        {"uri": "https://host/x?size=1&token=MARKER"},
        {"dsn_text": "host=a password=MARKER port=1"},
        ["train.py", "--hf-token", "MARKER"],
        ["--set", "env.kwargs.api_key=MARKER"],
        ["--set", "env.kwargs={size: 1, password: MARKER}"],
    ],
)
def test_a_secret_is_found_and_taken_out(tree):
    assert "MARKER" not in repr(redacted(tree)) and "<redacted>" in repr(redacted(tree))
    assert "MARKER" in " ".join(secrets_in(tree))


def test_what_is_no_secret_stays():
    tree = {
        "obs_keys": ["key", "door"],
        "max_tokens": 5,
        "pad_token": 0,
        "tokenizer": "bpe",
        "password": None,
        "api_key": "${env:KEY}",
        "uri": "https://me:${env:KEY}@host:80/usr/a?token=${env:KEY}",
        "topic": "/robot/joints",
        "ids": ("ALE/Pong-v5", "shop:Shop", "maps/usr/a.txt"),
    }
    assert redacted(tree) == tree and secrets_in(tree) == []


def test_a_path_keeps_only_its_last_part(tmp_path):
    tree = [str(tmp_path / "my maps" / "a.txt"), f"sqlite:///{tmp_path}/a.db", f"raised at {tmp_path}/a.py:3"]
    assert redacted(tree) == ["<path>/a.txt", "sqlite://<path>/a.db", "raised at <path>/a.py:3"]
    assert secrets_in(tree) == []


def test_a_message_loses_the_secrets_that_it_quotes_without_a_name(monkeypatch):
    monkeypatch.setenv("KEY", "second")
    config = {"token": "first", "login": "${env:KEY}"}
    assert redacted_message("refused first and second", config) == "refused <redacted> and <redacted>"
