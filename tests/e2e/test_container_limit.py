"""`limits.memory: auto` under cgroup v2, played by files in a private mount namespace."""

import subprocess

import pytest
import yaml

from harness import seawall_binary

MIB = 1 << 20
PRETEND = """
    mount --bind cgroup /proc/$$/cgroup && mount --bind mountinfo /proc/$$/mountinfo &&
    exec "$0" check --print policy.yaml
"""


@pytest.mark.parametrize(
    ("pod", "container", "connections"),
    [("max", 128 * MIB, 16_384), (64 * MIB, "max", 8192), ("max", "max", 20_000)],
)
def test_the_limits_follow_the_tightest_cgroup(tmp_path, pod, container, connections):
    for name, limit in {"": "max", "pod": pod, "pod/container": container}.items():
        folder = tmp_path / "fs" / name
        folder.mkdir()
        (folder / "memory.max").write_text(f"{limit}\n")
        (folder / "memory.current").write_text("4096\n")
        (folder / "memory.stat").write_text("anon 4096\nsock 0\n")
    (tmp_path / "cgroup").write_text("0::/pod/container\n")
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 / {tmp_path}/fs rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "policy.yaml").write_text("upstreams: { api: { url: 'http://127.0.0.1:1' } }")

    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", PRETEND, seawall_binary()]
    printed = subprocess.check_output(command, cwd=tmp_path)

    assert yaml.safe_load(printed)["limits"]["connections"] == connections
