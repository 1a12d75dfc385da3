"""Measures seawall's peak resident memory under three heavy loads, on loopback. Linux only.

python3 benches/memory.py [--binary PATH] [--memory 128MiB] [--scale N] [LOAD...]

It fails if a call fails, a write is sent twice, or the peak is above `--memory`.
"""

import argparse
import asyncio
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20
PIECE = bytes(50_000)
ANSWER = bytes(2 * MIB)
#: At any scale, no more connections than this are open, to stay within the usual limit on files.
MAX_OPEN = 15_000
PAUSE_SECONDS = 10


async def read_body(reader: asyncio.StreamReader, head: bytes) -> int:
    async def skip(length: int) -> int:
        left = length
        while left:
            left -= len(await reader.readexactly(min(left, 1 << 16)))
        return length

    if b"transfer-encoding: chunked" not in head:
        _, found, rest = head.partition(b"content-length: ")
        return await skip(int(rest.split(b"\r")[0])) if found else 0
    total = 0
    while size := int(await reader.readline(), 16):
        total += await skip(size + 2) - 2
    await reader.readline()
    return total


@dataclass
class Provider:
    seen: Counter[bytes] = field(default_factory=Counter)
    throttles_until: float = 0.0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, OSError, ValueError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await read_body(reader, head)
                path = head.split()[1]
                self.seen[path] += 1
                wait = math.ceil(self.throttles_until - time.monotonic())
                status = f"429 X\r\nretry-after: {wait}" if wait > 0 else "200 OK"
                body = ANSWER if path == b"/keyed" else b""
                writer.write(f"HTTP/1.1 {status}\r\ncontent-length: {len(body)}\r\n\r\n".encode())
                await send(writer, [body])
        writer.close()


async def send(writer: asyncio.StreamWriter, pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        writer.write(piece)
        await writer.drain()


@dataclass
class Caller:
    port: int
    provider: Provider
    results: Counter[str] = field(default_factory=Counter)
    open: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_OPEN))

    async def call(self, path: str, headers: str, body: Iterable[bytes]) -> tuple[int, int]:
        """The answer's status and size."""
        async with self.open:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            try:
                request = f"POST /api{path} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n"
                writer.write(request.encode())
                await send(writer, body)
                head = await reader.readuntil(b"\r\n\r\n")
                return int(head.split()[1]), await read_body(reader, head)
            finally:
                writer.close()

    async def expect(self, size: int, call: Awaitable[tuple[int, int]]) -> None:
        try:
            answer = await call
            self.results["ok" if answer == (200, size) else str(answer)] += 1
        except (OSError, asyncio.IncompleteReadError) as error:
            self.results[type(error).__name__] += 1


async def keyed(caller: Caller, scale: int) -> None:
    """200 keyed writes at once, each answered with 2 MiB. Then 200 repeats, one by one."""

    def write(number: int) -> Awaitable[None]:
        headers = f"idempotency-key: write-{number}\r\ncontent-length: 2"
        return caller.expect(len(ANSWER), caller.call("/keyed", headers, [b"{}"]))

    await asyncio.gather(*map(write, range(200 * scale)))
    for number in range(0, 200 * scale, scale):
        await write(number)
    if caller.provider.seen[b"/keyed"] > 200 * scale:
        caller.results["sent twice"] += 1


async def paused(caller: Caller, scale: int) -> None:
    """12,000 prompts of 100 KB wait out a pause."""
    caller.provider.throttles_until = time.monotonic() + PAUSE_SECONDS
    for _ in range(5):
        await caller.call("/prompt", "seawall-timeout: 1s", [])
    headers, body = "content-length: 100000", [PIECE, PIECE]
    calls = (caller.call("/prompt", headers, body) for _ in range(12_000 * scale))
    await asyncio.gather(*(caller.expect(0, call) for call in calls))


async def uploads(caller: Caller, scale: int) -> None:
    """30 chunked uploads of 17 MiB at once."""
    body = [b"10000\r\n" + bytes(1 << 16) + b"\r\n"] * (17 * 16) + [b"0\r\n\r\n"]
    calls = (caller.call("/upload", "transfer-encoding: chunked", body) for _ in range(30 * scale))
    await asyncio.gather(*(caller.expect(0, call) for call in calls))


Load = Callable[[Caller, int], Awaitable[None]]
LOADS: dict[str, Load] = {"keyed": keyed, "paused": paused, "uploads": uploads}


@contextmanager
def seawall(binary: Path, memory: str | None, upstream: int) -> Iterator[tuple[int, int]]:
    """Its process id and port."""
    with tempfile.TemporaryDirectory() as folder:
        policy, log = Path(folder, "policy.yaml"), Path(folder, "log")
        settings = {
            "listen": 0,
            "admin": {"listen": 0},
            "store": {"path": f"{folder}/store", "max_size": "16GiB"},
            "upstreams": {"api": {"url": f"http://127.0.0.1:{upstream}", "idempotency": "on"}},
        }
        limits = {"limits": {"memory": memory}} if memory else {}
        policy.write_text(json.dumps(settings | limits))
        with log.open("w") as errors:
            command = [str(binary), "run", str(policy)]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        try:
            while not (ready := [it for it in log.read_text().splitlines() if '"ready"' in it]):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield process.pid, int(json.loads(ready[0])["listen"].split(":")[1])
        finally:
            process.kill()
            process.wait()


async def measure(name: str, binary: Path, memory: str | None, scale: int) -> bool:
    provider = Provider()
    server = await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=4096)
    with seawall(binary, memory, server.sockets[0].getsockname()[1]) as (pid, port):
        caller, began = Caller(port, provider), time.monotonic()
        await LOADS[name](caller, scale)
        peak = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
    server.close()
    print(f"{name} x{scale}: {peak} MiB, {time.monotonic() - began:.0f} s, {dict(caller.results)}")
    fits = memory is None or peak <= int(memory.removesuffix("MiB"))
    return fits and set(caller.results) == {"ok"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("target/release/seawall"))
    parser.add_argument("--memory", help="limits.memory in MiB, such as 128MiB; else unset")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=", ".join(LOADS))
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    runs = (measure(name, args.binary, args.memory, args.scale) for name in args.loads or LOADS)
    passed = [asyncio.run(run) for run in runs]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
