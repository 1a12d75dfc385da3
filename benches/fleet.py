"""Measures a fleet: real seawalls, a real redis-server and a fake provider, all on loopback.

python3 benches/fleet.py [--binary PATH] [SCENE...]
"""

import argparse
import asyncio
import itertools
import json
import math
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
#: The status and extra header lines for a call that arrives now.
Answer = Callable[[], tuple[int, str]]
EVEN = [1.0] * 10


@dataclass
class Provider:
    answer: Answer = lambda: (200, "")
    latency: float = 0.0
    seen: list[tuple[float, int]] = field(default_factory=list)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                status, headers = self.answer()
                self.seen.append((time.monotonic(), status))
                if status == 200 and self.latency:
                    await asyncio.sleep(self.latency)
                writer.write(f"HTTP/1.1 {status} X\r\n{headers}content-length: 0\r\n\r\n".encode())
        writer.close()

    def rate(self, since: float, until: float) -> float:
        return sum(since <= at < until for at, _ in self.seen) / (until - since)


@dataclass
class Bucket:
    """A provider's own limit. `tells` is `headers`, `retry-after` or `nothing`."""

    rate: float
    depth: int
    tells: str
    level: float = math.inf
    at: float = 0.0

    def __call__(self) -> tuple[int, str]:
        now = time.monotonic()
        self.level, self.at = min(self.depth, self.level + (now - self.at) * self.rate), now
        accepted = self.level >= 1
        self.level -= accepted
        headers = "" if accepted or self.tells != "retry-after" else "retry-after: 1\r\n"
        if self.tells == "headers":
            headers = (
                f"x-ratelimit-limit: {self.depth}\r\nx-ratelimit-remaining: {int(self.level)}\r\n"
                f"x-ratelimit-reset: {(self.depth - self.level) / self.rate:.3f}\r\n"
            )
        return (200 if accepted else 429), headers


@dataclass
class Replica:
    port: int
    idle: list[Connection] = field(default_factory=list)

    async def call(self, headers: str = "") -> int:
        connection = self.idle.pop() if self.idle else None
        reader, writer = connection or await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"GET /api/x HTTP/1.1\r\nhost: 127.0.0.1\r\n{headers}\r\n".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        self.idle.append((reader, writer))
        return int(head.split()[1])


@dataclass
class Fleet:
    replicas: list[Replica]
    redis: subprocess.Popen[bytes]
    redis_port: int

    async def offer(self, rate: float, seconds: float, weights: Sequence[float]) -> Counter[int]:
        """Calls at a steady rate, whatever the answers, each on a replica chosen by weight."""
        began, calls = time.monotonic(), []
        chosen = random.Random(1).choices(self.replicas, weights, k=int(rate * seconds))
        for number, replica in enumerate(chosen):
            await asyncio.sleep(began + number / rate - time.monotonic())
            calls.append(asyncio.create_task(replica.call()))
        return Counter(await asyncio.gather(*calls))

    def commands(self) -> int:
        """Scripts and news. The store's upkeep is among them."""
        command = ["redis-cli", "-p", str(self.redis_port), "info", "commandstats"]
        lines = subprocess.check_output(command, text=True).splitlines()
        sent = (line for line in lines if line.startswith(("cmdstat_eval", "cmdstat_publish")))
        return sum(int(line.partition("=")[2].partition(",")[0]) for line in sent)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


async def listening(port: int) -> None:
    async with asyncio.timeout(30):
        while True:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                return
            await asyncio.sleep(0.01)


@asynccontextmanager
async def running(
    binary: Path, count: int, provider: Provider, **upstream: object
) -> AsyncIterator[Fleet]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = {**os.environ, "SEAWALL_STORE_KEY": os.urandom(32).hex()}

        async def start(port: int, *command: str | Path) -> subprocess.Popen[bytes]:
            child = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
            stack.enter_context(child)
            stack.callback(child.kill)
            await listening(port)
            return child

        log = stack.enter_context((folder / "log").open("wb"))
        server = await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=1024)
        stack.callback(server.close)
        port = free_port()
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        fleet = Fleet([], await start(port, "redis-server", *flags), port)
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for _ in range(count):
            replica = Replica(free_port())
            policy = {
                "listen": f"127.0.0.1:{replica.port}",
                "admin": {"listen": "127.0.0.1:0"},
                "store": {"redis": f"redis://127.0.0.1:{port}"},
                "workers": 1,
                "upstreams": {"api": {"url": url, **upstream}},
            }
            file = folder / f"{replica.port}.yaml"
            file.write_text(json.dumps(policy))
            await start(replica.port, binary, "run", file)
            fleet.replicas.append(replica)
        await asyncio.sleep(0.3)
        yield fleet
        for _, writer in itertools.chain(*(replica.idle for replica in fleet.replicas)):
            writer.close()


def skewed(busy: int) -> list[float]:
    """Four calls in five go to one replica of ten."""
    return [36.0 if number == busy else 1.0 for number in range(10)]


async def limit(binary: Path) -> None:
    """Three times the limit is offered. The first second, which has the burst, is left out."""
    phases = {"even": EVEN, "skewed": skewed(0), "skew moved": skewed(5)}
    for count, rate, loads in [(10, 100, phases), (3, 10, {"even": EVEN[:3]})]:
        provider, limits = Provider(), {"requests": f"{rate}/s"}
        policy = {"rate_limit": limits, "throttle": {"max_wait": "300ms"}}
        async with running(binary, count, provider, **policy) as fleet:
            await fleet.offer(3 * rate, 1.5, EVEN[:count])
            for name, weights in loads.items():
                began, before = time.monotonic(), fleet.commands()
                passed = (await fleet.offer(3 * rate, 4, weights))[200]
                seconds = [round(provider.rate(began + at, began + at + 1)) for at in range(4)]
                each = (fleet.commands() - before) / passed
                print(f"{count} at {rate}/s, {name}: {seconds}, {each:.2f} commands a send")


async def healthy(binary: Path) -> None:
    for name, policy in [
        ("no limit", {}),
        ("a roomy limit", {"rate_limit": {"requests": "5000/s"}}),
    ]:
        async with running(binary, 10, Provider(), **policy) as fleet:
            before = fleet.commands()
            await asyncio.sleep(3)
            idle = fleet.commands() - before
            passed = (await fleet.offer(1000, 3, EVEN))[200]
            each = (fleet.commands() - before - 2 * idle) / passed
            print(f"1000/s, {name}: {each:.3f} commands a call above {idle / 3:.0f}/s idle")


async def outage(binary: Path) -> None:
    for name, offered, weights in [
        ("even", 80, EVEN),
        ("skewed", 80, skewed(0)),
        ("over", 300, EVEN),
    ]:
        provider = Provider()
        policy = {"rate_limit": {"requests": "100/s"}, "throttle": {"max_wait": "1s"}}
        async with running(binary, 10, provider, **policy) as fleet:
            killed_at = time.monotonic() + 3
            asyncio.get_running_loop().call_later(3, fleet.redis.kill)
            answers = await fleet.offer(offered, 7, weights)
            rate = provider.rate(killed_at + 1, killed_at + 4)
            print(f"Redis killed, {offered}/s {name}: {dict(answers)}, then {rate:.0f} a second")


async def pause(binary: Path) -> None:
    """The time from a rule's pause to the last call of a steady flow that is still sent."""
    provider, delays = Provider(), []
    provider.answer = lambda: (
        (429, "retry-after: 9\r\n") if len(provider.seen) == 100 else (200, "")
    )
    rule = {"name": "busy", "when": {"status": 429}, "class": "throttled", "pause": ["credential"]}
    async with running(binary, 10, provider, retry={"attempts": 1}, rules=[rule]) as fleet:
        for number in range(10):
            provider.seen.clear()
            headers = f"authorization: {number}\r\nseawall-timeout: 2s\r\n"
            calls = []
            for replica in fleet.replicas * 40:
                calls.append(asyncio.create_task(replica.call(headers)))
                await asyncio.sleep(0.0005)
            await asyncio.gather(*calls)
            delays.append(1000 * (provider.seen[-1][0] - provider.seen[100][0]))
    print(
        f"pause, 10 replicas: median {statistics.median(delays):.1f} ms, most {max(delays):.1f} ms"
    )


async def storm(binary: Path) -> None:
    """400 calls in 2 s meet a provider that takes 50 a second, with nothing configured."""
    for tells, count in itertools.product(["headers", "retry-after", "nothing"], [1, 5]):
        provider = Provider(Bucket(50, 50, tells), latency=0.05)
        async with running(binary, count, provider) as fleet:
            began, before = time.monotonic(), fleet.commands()
            answers = await fleet.offer(200, 2, EVEN[:count])
            took, refused = time.monotonic() - began, len(provider.seen) - answers[200]
            print(
                f"storm, provider tells {tells}, {count} replicas: {400 - answers[200]} failed, "
                f"{refused} refusals, {took:.1f} s, {fleet.commands() - before} commands"
            )


SCENES: dict[str, Callable[[Path], Awaitable[None]]] = {
    scene.__name__: scene for scene in (limit, healthy, outage, pause, storm)
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("target/release/seawall"))
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=", ".join(SCENES))
    args = parser.parse_args()
    if unknown := set(args.scenes) - set(SCENES):
        parser.error(f"no such scene: {', '.join(unknown)}")
    for name in args.scenes or SCENES:
        await SCENES[name](args.binary.resolve(strict=True))


if __name__ == "__main__":
    asyncio.run(main())
