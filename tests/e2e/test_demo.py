"""`seawall demo`, as a newcomer runs it."""

import re
import subprocess

from harness import seawall_binary


def test_the_demo_shows_every_incident_within_a_minute_and_leaves_nothing_behind(tmp_path):
    env = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    run = subprocess.run(
        [seawall_binary(), "demo"], env=env, capture_output=True, text=True, timeout=60, check=True
    )

    assert len(re.findall(r"^[A-Z][a-z, ]+\. ", run.stdout, re.MULTILINE)) == 15
    assert re.search(r"Bad number\..*\n +sends +200 +1\n", run.stdout)
    assert re.search(r"texts sent twice +10 +0\n", run.stdout)
    assert re.search(r"texts left unconfirmed +10 +0\n +duplicates +20 +0\n", run.stdout)
    assert run.stderr == ""
    assert list(tmp_path.iterdir()) == []
