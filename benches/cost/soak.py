"""Runs seawall under mixed faults and reloads, and fails unless memory and descriptors level off.

Callers with ever new credentials make reads, writes, streams, keyed and queued calls, and some
leave early. The provider answers each with a fault or not, by chance, and has an outage now and
then. The run also fails if a write arrives twice, or if anything is still counted at the end.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import sys
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from machine import BenchError, Server, free_port, require
from payloads import CHAT_EVENT, CHAT_REPLY, chat_request, error_reply

RELEASE_BUILD = Path(__file__).resolve().parents[2] / "target/release/seawall"
CALLERS = 48
RELOAD_EVERY = 3
SAMPLES = 20
#: How far the last quarter's peak may be above that of the quarter before it.
TOLERANCE = 1.1

BROKEN = (OSError, EOFError, TimeoutError, asyncio.LimitOverrunError)
TEXTS = "/twilio/2010-04-01/Accounts/AC1/Messages.json"
EVENTS = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"


def reply(status: int, body: bytes, header: str = "x-request-id: 1") -> bytes:
    head = f"HTTP/1.1 {status} X\r\n{header}\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


def field(head: bytes, name: bytes) -> bytes:
    found = re.search(rb"\r\n" + name + rb": ([^\r]*)", head)
    return found[1] if found else b""


class Provider:
    def __init__(self) -> None:
        self.writes: Counter[bytes] = Counter()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(*BROKEN, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(field(head, b"content-length") or 0))
                if not await self._answer(head, writer):
                    break
        writer.close()

    async def _answer(self, head: bytes, writer: asyncio.StreamWriter) -> bool:
        """Says whether the connection stays open."""
        luck = 3 if time.monotonic() % 60 < 3 else random.randrange(60)
        refusals = [
            reply(429, error_reply("requests", "rate_limit_exceeded"), "retry-after-ms: 200"),
            reply(429, error_reply("insufficient_quota", "insufficient_quota")),
            reply(400, b'{"code":21211}'),
        ]
        if luck < len(refusals):
            writer.write(refusals[luck])
            return True
        self.writes[field(head, b"x-write")] += 1
        if luck == 3:
            writer.write(reply(500, b"{}"))
        elif luck == 4:
            await asyncio.sleep(random.choice([0, 2]))
            return False
        elif field(head, b"x-stream"):
            writer.write(EVENTS + CHAT_EVENT * 20)
            await asyncio.sleep(0.1)
            writer.write(b"data: [DONE]\n\n" if luck > 10 else b"data: {")
            return False
        else:
            writer.write(
                reply(200, CHAT_REPLY * random.choice([1, 1, 200]))[: None if luck > 5 else -9]
            )
        return luck != 5


def random_request(number: int) -> bytes:
    write = f"x-write: {number}\r\n"
    text = f"To=%2B1{number}&From=%2B1&Body=Hello".encode()
    chat = "POST /openai/v1/chat/completions"
    line, headers, body = random.choice(
        [
            (chat, "", chat_request(random.choice([1000, 1000, 300_000]))),
            (chat, "x-stream: 1\r\n", chat_request(stream=True)),
            (f"GET /service/items/{number % 50}", "", b""),
            (f"POST {TEXTS}", write, text),
            (f"POST {TEXTS}", f"{write}idempotency-key: {number}\r\n", text),
            (f"POST {TEXTS}", f"{write}prefer: respond-async\r\n", text),
        ]
    )
    credential = number if random.random() < 0.5 else number % 3
    head = f"{line} HTTP/1.1\r\nauthorization: key-{credential}\r\n{headers}connection: close\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


async def call_for_ever(port: int, numbers: "itertools.count[int]", seen: Counter[str]) -> None:
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(random_request(next(numbers)))
        answer = b""
        with suppress(*BROKEN):
            answer = await asyncio.wait_for(reader.read(), random.choice([0.02, *[10] * 9]))
        seen[field(answer, b"seawall-class").decode() or "left early"] += 1
        writer.close()
        await asyncio.sleep(0.05)


def policy(edition: int, port: int, admin: int, provider: int) -> str:
    """Every seventh edition is a bad one."""
    shared = {
        "url": f"http://127.0.0.1:{provider}",
        "timeout": {"attempt": "1s", "total": "4s"},
        "retry": {"base_delay": f"{20 + edition % 50}ms"},
        "rate_limit": {"requests": f"{1000 + edition}/s", "per": "credential"},
    }
    stored = {"idempotency": {"ttl": "1m"}, "queue": {"base_delay": "1s"}}
    upstreams = {
        "openai": {**shared, "provider": "openai"},
        "twilio": {**shared, "provider": "twilio", **stored},
        "service": {**shared, "fallback": {"stale": "1m"}},
        f"passing{edition}": {**shared, **({"colour": "red"} if edition % 7 == 6 else {})},
    }
    ports = {"listen": f"127.0.0.1:{port}", "admin": {"listen": f"127.0.0.1:{admin}"}}
    return json.dumps({**ports, "store": {"path": "state"}, "upstreams": upstreams})


async def soak(binary: Path, seconds: float, folder: Path) -> None:
    provider, seen = Provider(), Counter[str]()
    listener = await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=1024)
    ports = (free_port(), free_port(), listener.sockets[0].getsockname()[1])
    file = folder / "policy.yaml"
    file.write_text(policy(0, *ports))

    async def edit_for_ever() -> None:
        for edition in itertools.count(1):
            await asyncio.sleep(RELOAD_EVERY)
            file.write_text(policy(edition, *ports))

    with Server([binary, "run", file], ports[0], folder / "log") as seawall:
        numbers = itertools.count()
        callers = (call_for_ever(ports[0], numbers, seen) for _ in range(CALLERS))
        load = asyncio.gather(edit_for_ever(), *callers)
        samples = []
        print("| Minute | Calls | RSS MiB | Descriptors |\n| --: | --: | --: | --: |")
        for sample in range(1, SAMPLES + 1):
            if (await asyncio.wait([load], timeout=seconds / SAMPLES))[0]:
                await load
            samples.append((seawall.status("VmRSS") / 1024, seawall.descriptors()))
            minute, (memory, descriptors) = sample * seconds / SAMPLES / 60, samples[-1]
            print(f"| {minute:.1f} | {seen.total():,} | {memory:.0f} | {descriptors} |", flush=True)
        load.cancel()
        with suppress(asyncio.CancelledError):
            await load
        await asyncio.sleep(30)
        with urllib.request.urlopen(f"http://127.0.0.1:{ports[1]}/metrics") as metrics:
            gauges = rb"^seawall_(?:in_flight|waiting|buffered_bytes|connections)\b.* [1-9].*"
            left = re.findall(gauges, metrics.read(), re.MULTILINE)

    provider.writes.pop(b"", 0)
    print(f"\n{dict(seen)}; {len(provider.writes):,} writes reached the provider")
    require(max(provider.writes.values()) == 1, "a write arrived twice")
    require(not left, f"still counted at the end: {left}")
    memories, descriptor_counts = zip(*samples, strict=True)
    quarter = SAMPLES // 4
    grown = max(memories[-quarter:]) / max(memories[-2 * quarter : -quarter])
    require(grown <= TOLERANCE, "memory is still growing")
    # These swing with the faults, so the lowest late count is held to the highest early one.
    require(
        min(descriptor_counts[-quarter:]) <= max(descriptor_counts[:quarter]), "descriptors leak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="default: 20")
    parser.add_argument("--binary", type=Path, default=RELEASE_BUILD)
    arguments = parser.parse_args()
    with TemporaryDirectory(prefix="seawall-soak-") as folder:
        asyncio.run(soak(arguments.binary.absolute(), 60 * arguments.minutes, Path(folder)))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
