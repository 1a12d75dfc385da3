"""Measures the store through the real binary: durable writes, and searches of dead letters.

wrk, seawall and an nginx upstream share the machine's cores. The store is on the disk that holds
--folder, whose sync time is reported too. Prints Markdown. Needs Linux, wrk and nginx.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from machine import Server, free_port, require, wait_until
from upstream import Answer, Upstream

HERE = Path(__file__).resolve().parent
NGINX = Path(shutil.which("nginx") or "/usr/sbin/nginx")
CONNECTIONS = 64
DEAD_LETTERS = 100_000


@dataclass(frozen=True)
class Load:
    calls: int
    per_second: float
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Rig:
    seawall: Server
    upstream: Upstream
    admin: str

    def load(self, seconds: int, status: int, *prefer: str) -> Load:
        url = f"http://127.0.0.1:{self.seawall.port}/twilio/2010-04-01/Accounts/AC1/Messages.json"
        options = ["-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "-s", str(HERE / "store.lua")]
        command = ["wrk", *options, url, "--", str(time.time_ns()), str(status), *prefer]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        calls, micros, p50, p99, wrong = map(float, printed.splitlines()[-1].split())
        require(wrong == 0, f"{wrong:.0f} of {calls:.0f} calls did not get a fresh {status}")
        return Load(int(calls), calls / micros * 1e6, p50 / 1000, p99 / 1000)

    def get(self, path: str) -> str:
        with urlopen(f"http://{self.admin}{path}", timeout=30) as answer:
            return str(answer.read().decode())

    def dead_letters(self) -> int:
        return int(json.loads(self.get("/api/dlq?limit=1"))["total"])


@contextmanager
def rig(arguments: argparse.Namespace, status: int) -> Iterator[Rig]:
    with TemporaryDirectory(dir=arguments.folder) as name:
        folder, port, admin = Path(name), free_port(), f"127.0.0.1:{free_port()}"
        with Upstream(NGINX, folder, Answer(status), tls=False) as upstream:
            twilio = {
                "provider": "twilio",
                "url": f"http://127.0.0.1:{upstream.port}",
                "queue": {},
                "dead_letter": True,
            }
            policy = {
                "listen": f"127.0.0.1:{port}",
                "admin": {"listen": admin},
                "store": {"path": "store", "max_size": "4GiB"},
                "upstreams": {"twilio": twilio},
            }
            (folder / "policy.yaml").write_text(json.dumps(policy))
            command = [arguments.binary.absolute(), "run", "policy.yaml"]
            with Server(command, port, folder / "seawall.log") as seawall:
                yield Rig(seawall, upstream, admin)


def sync_ms(folder: Path) -> float:
    times = []
    with TemporaryDirectory(dir=folder) as name, (Path(name) / "probe").open("wb", 0) as probe:
        for _ in range(200):
            probe.write(bytes(4096))
            started = time.perf_counter()
            os.fsync(probe.fileno())
            times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def writes(arguments: argparse.Namespace) -> None:
    print("| Calls | A second | p50 ms | p99 ms | CPU µs | Sent meanwhile | Peak MiB |")
    print("|---|---|---|---|---|---|---|")
    scenes = [("Keyed writes", 201, []), ("Keyed enqueues", 202, ["respond-async"])]
    for title, status, prefer in scenes:
        with rig(arguments, 201) as it:
            load = it.load(arguments.seconds, status, *prefer)
            cpu = it.seawall.cpu().total / load.calls * 1e6
            sent = min(it.upstream.received()[1] / load.calls, 1)
            print(
                f"| {title} | {load.per_second:,.0f} | {load.p50_ms:.1f} | {load.p99_ms:.1f} "
                f"| {cpu:.0f} | {sent:.0%} | {it.seawall.status('VmHWM') / 1024:.0f} |"
            )


def searches(arguments: argparse.Namespace) -> None:
    with rig(arguments, 400) as it:
        while it.dead_letters() < DEAD_LETTERS:
            it.load(1, 400)
        wait_until(lambda: 'seawall_in_flight{upstream="twilio"} 0' in it.get("/metrics"), "quiet")
        print(f"| First page of {it.dead_letters():,} dead letters | Median ms | Slowest ms |")
        print("|---|---|---|")
        queries = {
            "No filter": "",
            "Filters that match all": "upstream=twilio&class=permanent&since=2020-01-01T00:00:00Z",
            "Filters that match none": "upstream=twilio&class=permanent&rule=no_such_rule",
        }
        for title, query in queries.items():
            times = []
            for _ in range(20):
                started = time.perf_counter()
                page = it.get(f"/api/dlq?{query}")
                times.append((time.perf_counter() - started) * 1000)
            found = len(json.loads(page)["letters"])
            require(found == (0 if "rule" in query else 50), f"{title}: {found} letters")
            print(f"| {title} | {statistics.median(times):.1f} | {max(times):.1f} |")


def main() -> None:
    root = HERE.parents[1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=root / "target/release/seawall")
    parser.add_argument("--folder", type=Path, default=root / "target", help="default: target/")
    parser.add_argument("--seconds", type=int, default=10, help="of each load; default: 10")
    arguments = parser.parse_args()
    print(f"A 4 KiB append takes {sync_ms(arguments.folder):.2f} ms to sync.\n")
    writes(arguments)
    print()
    searches(arguments)


if __name__ == "__main__":
    main()
