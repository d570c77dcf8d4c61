import errno
import os

import pytest

from rlpipe.utils.files import write_atomically


def test_a_failed_write_names_the_file_and_leaves_the_old_content(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left")

    path = tmp_path / "weights"
    write_atomically(path, b"ol", memoryview(b"d"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*weights"):
        write_atomically(path, b"new")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"weights": b"old"}
