"""Measures seawall's peak memory under heavy loads, on loopback. Linux only.

It fails if a call fails, a write is sent twice, or the peak is above `--cap` or `--memory`.
"""

import argparse
import asyncio
import json
import math
import os
import resource
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20
PIECE = bytes(50_000)
ANSWER = bytes(2 * MIB)
#: At any scale, no more connections than this are open, to stay within the usual limit on files.
MAX_OPEN = 15_000
PAUSE_SECONDS = 10
STREAM_SECONDS = 10
#: Of an SDK's pool, with `--via pool`.
POOL_SIZE = 2000
HOST = "api.example.invalid"

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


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
                if path == b"/stream":
                    await stream(writer)
                    continue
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


async def stream(writer: asyncio.StreamWriter) -> None:
    writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    for _ in range(STREAM_SECONDS):
        await send(writer, [b"1\r\n.\r\n"])
        await asyncio.sleep(1)
    await send(writer, [b"0\r\n\r\n"])


@dataclass
class Caller:
    port: int
    provider: Provider
    prefix: str
    open: asyncio.Semaphore
    #: What to trust inside a tunnel, if calls go through one.
    tls: ssl.SSLContext | None = None
    #: Open connections, if they are kept.
    idle: list[Connection] | None = None
    results: Counter[str] = field(default_factory=Counter)

    async def connect(self) -> Connection:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        if self.tls:
            writer.write(f"CONNECT {HOST}:443 HTTP/1.1\r\n\r\n".encode())
            if b" 200 " not in await reader.readuntil(b"\r\n\r\n"):
                raise ConnectionRefusedError
            await writer.start_tls(self.tls, server_hostname=HOST)
        return reader, writer

    async def call(self, path: str, headers: str, body: Iterable[bytes], size: int = 0) -> str:
        """Says "ok" for a 200 of that size, or else what came."""
        async with self.open:
            reader, writer = self.idle.pop() if self.idle else await self.connect()
            request = f"POST {self.prefix}{path} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n"
            writer.write(request.encode())
            await send(writer, body)
            head = await reader.readuntil(b"\r\n\r\n")
            answer = (int(head.split()[1]), await read_body(reader, head))
            if self.idle is None or b"connection: close" in head:
                writer.close()
            else:
                self.idle.append((reader, writer))
        stopped = head.partition(b"seawall-stopped: ")[2].split(b"\r")[0].decode()
        return "ok" if answer == (200, size) else f"{answer} {stopped}"

    async def expect(self, calls: Iterable[Awaitable[str]]) -> None:
        for result in await asyncio.gather(*calls, return_exceptions=True):
            self.results[result if isinstance(result, str) else type(result).__name__] += 1


async def keyed(caller: Caller, scale: int) -> None:
    """200 keyed writes at once, each answered with 2 MiB. Then all their repeats at once."""
    for _ in range(2):
        keys = (f"idempotency-key: write-{n}\r\ncontent-length: 2" for n in range(200 * scale))
        await caller.expect(caller.call("/keyed", key, [b"{}"], len(ANSWER)) for key in keys)
    if caller.provider.seen[b"/keyed"] > 200 * scale:
        caller.results["sent twice"] += 1


async def paused(caller: Caller, scale: int) -> None:
    """12,000 prompts of 100 KB wait out a pause."""
    caller.provider.throttles_until = time.monotonic() + PAUSE_SECONDS
    for _ in range(5):
        await caller.call("/prompt", "seawall-timeout: 1s", [])
    headers, body = "content-length: 100000", [PIECE, PIECE]
    await caller.expect(caller.call("/prompt", headers, body) for _ in range(12_000 * scale))


async def uploads(caller: Caller, scale: int) -> None:
    """30 chunked uploads of 17 MiB at once."""
    body = [b"10000\r\n" + bytes(1 << 16) + b"\r\n"] * (17 * 16) + [b"0\r\n\r\n"]
    headers = "transfer-encoding: chunked"
    await caller.expect(caller.call("/upload", headers, body) for _ in range(30 * scale))


async def streams(caller: Caller, scale: int) -> None:
    """100 answers at once that each last 10 s. None need wait, so long as they fit."""
    headers = "content-length: 2"
    calls = (caller.call("/stream", headers, [b"{}"], STREAM_SECONDS) for _ in range(100 * scale))
    await caller.expect(calls)


Load = Callable[[Caller, int], Awaitable[None]]
LOADS: dict[str, Load] = {"keyed": keyed, "paused": paused, "uploads": uploads, "streams": streams}


@dataclass
class Cgroup:
    folder: Path

    def charge(self) -> int:
        """What the kernel cannot reclaim, which is all but the page cache."""
        stat = dict(line.split() for line in (self.folder / "memory.stat").read_text().splitlines())
        if "anon" in stat:
            return sum(int(stat[key]) for key in ("anon", "kernel", "sock"))
        kernel = (self.folder / f"memory.{it}.usage_in_bytes" for it in ("kmem", "kmem.tcp"))
        return int(stat["rss"]) + sum(int(file.read_text()) for file in kernel)

    @contextmanager
    def sampled(self) -> Iterator[list[int]]:
        charges, done = [self.charge()], threading.Event()

        def sample() -> None:
            while not done.wait(0.02):
                charges.append(self.charge())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield charges
        finally:
            done.set()
            sampler.join()


def own_cgroup() -> Path:
    paths = dict(it.split(":", 2)[1:] for it in Path("/proc/self/cgroup").read_text().splitlines())
    return Path(
        "/sys/fs/cgroup" + ("/memory" + paths["memory"] if "memory" in paths else paths[""])
    )


@contextmanager
def capped(parent: Path, size: int, count_sockets: bool) -> Iterator[Cgroup]:
    """Makes a child of `parent`, and writes to no other cgroup."""
    folder = parent / f"seawall-bench-{os.getpid()}"
    limits = ["memory.max"]
    if not (parent / "cgroup.controllers").exists():
        limits = ["memory.limit_in_bytes", *["memory.kmem.tcp.limit_in_bytes"] * count_sockets]
    with ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(folder.rmdir)
            for name in limits:
                with (folder / name).open("r+") as limit:
                    limit.write(str(size))
        except OSError as error:
            sys.exit(
                f"cannot make the cap: {error}. It needs root, and under cgroup v2 a "
                "--cap-under whose cgroup.subtree_control lists memory."
            )
        yield Cgroup(folder)


@contextmanager
def seawall(
    args: argparse.Namespace, cgroup: Cgroup | None, upstream: int, folder: Path
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """The process and its port."""
    policy, log = folder / "policy.yaml", folder / "log"
    api = {"url": f"http://127.0.0.1:{upstream}", "idempotency": "on"}
    settings = {
        "listen": 0,
        "admin": {"listen": 0},
        "store": {"path": f"{folder}/store", "max_size": "16GiB"},
        "limits": {"memory": args.memory or "auto"},
        "upstreams": {"api": api | ({"intercept": [HOST]} if args.via == "tunnel" else {})},
    }
    policy.write_text(json.dumps(settings))
    command = [str(args.binary), "run", str(policy)]
    if cgroup:
        enter = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
        command = ["sh", "-c", enter, str(cgroup.folder), *command]
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
    try:
        while not (ready := [it for it in log.read_text().splitlines() if '"ready"' in it]):
            if process.poll() is not None:
                sys.exit(f"seawall did not start: {log.read_text()}")
            time.sleep(0.05)
        yield process, int(json.loads(ready[0])["listen"].split(":")[1])
    finally:
        process.kill()
        process.wait()


async def caller_of(via: str, port: int, provider: Provider, folder: Path) -> Caller:
    most = asyncio.Semaphore(MAX_OPEN)
    if via == "tunnel":
        trust = ssl.create_default_context(cafile=folder / "store/ca/ca.pem")
        return Caller(port, provider, "", most, tls=trust)
    if via != "pool":
        return Caller(port, provider, "" if via == "none" else "/api", most)
    caller = Caller(port, provider, "/api", asyncio.Semaphore(POOL_SIZE), idle=[])
    await asyncio.gather(*(caller.call("/", "content-length: 0", []) for _ in range(POOL_SIZE)))
    return caller


def size_of(text: str) -> int:
    return int(text.removesuffix("MiB")) * MIB


async def measure(name: str, args: argparse.Namespace, cgroup: Cgroup | None) -> bool:
    provider = Provider()
    server = await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=4096)
    upstream = server.sockets[0].getsockname()[1]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        process, port = stack.enter_context(seawall(args, cgroup, upstream, folder))
        charges = stack.enter_context(cgroup.sampled()) if cgroup else []
        port = upstream if args.via == "none" else port
        caller, began = await caller_of(args.via, port, provider, folder), time.monotonic()
        await LOADS[name](caller, args.scale)
        server.close()
        took = time.monotonic() - began
        if process.poll() is not None:
            print(f"{name} x{args.scale}: seawall ended with {process.returncode}")
            return False
        status = Path(f"/proc/{process.pid}/status").read_text()
    resident = int(status.split("VmHWM:")[1].split()[0]) << 10
    charged = f", {max(charges) // MIB} charged" if cgroup else ""
    figures = f"{resident // MIB} MiB resident{charged}, {took:.1f} s, {dict(caller.results)}"
    print(f"{name} x{args.scale}: {figures}", flush=True)
    peaks = [(args.memory, resident), (args.cap, max(charges, default=0))]
    fits = all(peak <= size_of(limit) for limit, peak in peaks if limit)
    return fits and set(caller.results) == {"ok"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--binary", type=Path, default=Path("target/release/seawall"))
    option("--cap", help="run seawall in a new cgroup with this limit, such as 128MiB; needs root")
    option("--cap-under", type=Path, help="that cgroup's parent; by default, this process's own")
    option("--count-sockets", action="store_true", help="have cgroup v1 count buffers, as v2 does")
    option("--memory", help="write this as limits.memory, in MiB")
    ways = "a connection for each call, open connections, HTTPS_PROXY, or no proxy"
    option("--via", choices=["new", "pool", "tunnel", "none"], default="new", help=ways)
    option("--scale", type=int, default=1)
    option("loads", nargs="*", metavar="LOAD", help=", ".join(LOADS))
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        cgroup = None
        if args.cap:
            parent = args.cap_under or own_cgroup()
            cgroup = stack.enter_context(capped(parent, size_of(args.cap), args.count_sockets))
        passed = [asyncio.run(measure(name, args, cgroup)) for name in args.loads or LOADS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
