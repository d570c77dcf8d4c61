import os

import pytest

from rlpipe.utils.machine import usable_cores

V1 = {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "ranks", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 1, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 1, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 1),
        ("0::/", {"cpu.max": "max 100000"}, 1, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 1, 64),
        ("0::/", {"cpu.max": "800000 100000"}, 4, 2),
        ("0::/pod/a", {"pod/a/cpu.max": "max 1000", "pod/cpu.max": "3000 1000", "other/cpu.max": "1 1"}, 1, 3),
        ("4:cpu,cpuacct:/docker/abc\n3:cpuset:/\n0::/", V1, 1, 4),
        ("4:cpu,cpuacct:/", {**V1, "cpu/cpu.cfs_quota_us": "-1"}, 1, 64),
        ("", {}, 1, 64),
    ],
)
def test_the_tightest_cpu_quota_limits_the_cores(groups, files, ranks, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores
