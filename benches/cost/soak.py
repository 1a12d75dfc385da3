"""Runs seawall under faults and reloads, and fails unless memory, descriptors and store level off.

Callers with ever new credentials make reads, writes, streams, keyed and queued calls, some pooled,
hedged, observed or intercepted, and some leave early. The provider answers each with a fault or
not, by chance, and has an outage now and then. An operator clears the dead letters and unknown
outcomes. The run also fails if a write arrives twice, if memory passes its limit, if a feature was
never at work, or if anything is still counted at the end.
"""

import argparse
import asyncio
import gzip
import itertools
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import parse_qs

from machine import BenchError, Server, free_port, require, wait_until
from payloads import CHAT_EVENT, CHAT_REPLY, chat_request, compact, error_reply
from wire import BROKEN, field, message, open_tunnel, serve, trusting

RELEASE_BUILD = Path(__file__).resolve().parents[2] / "target/release/seawall"
MEMORY_MIB = 128
RELOAD_EVERY = 3
CLEAR_EVERY = 30
SAMPLES = 20
#: The store is measured once a minute. A sample at that moment could get either measurement.
SAMPLE_OFFSET = 30
#: How far the last quarter's peak may be above that of the quarter before it.
TOLERANCE = 1.1
#: One stored text in so many is queued, and the others are keyed.
QUEUE_EVERY = 5
#: A queued call's status is kept for an hour at least, so the store may grow by this for each.
STATUS_MIB = 1 / 1024

INTERCEPTED = "texts.test"
TEXTS = "/2010-04-01/Accounts/AC1/Messages.json"
EVENTS = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
PROMPTS = [chat_request(), chat_request(), chat_request(300_000)]
#: For each feature, the series that show it at work.
AT_WORK = {
    "pools": r'requests_total\{(?=.*"success")(?=.*"pool")',
    "hedging": "hedges_won_total",
    "usage": "tokens_total",
    "settling": r'rescued_total\{.*"settling"',
    "observing": "observed_total",
    "interception": r'requests_total\{(?=.*"success")(?=.*"tunnelled")',
}


def reply(status: int, body: bytes, header: str = "content-type: application/json") -> bytes:
    return message(f"HTTP/1.1 {status} X", f"{header}\r\n", body)


REFUSALS = [
    reply(429, error_reply("requests", "rate_limit_exceeded"), "retry-after-ms: 200"),
    reply(429, error_reply("insufficient_quota", "insufficient_quota")),
    reply(400, b'{"code":21211}'),
]
ANSWERS = [
    reply(200, CHAT_REPLY),
    reply(200, gzip.compress(CHAT_REPLY), "content-encoding: gzip"),
    reply(200, CHAT_REPLY * 200),
]


class Provider:
    def __init__(self) -> None:
        self.writes: Counter[bytes] = Counter()
        self._texts: deque[dict[str, str]] = deque(maxlen=2000)

    async def answer(self, head: bytes, body: bytes, writer: asyncio.StreamWriter) -> bool:
        luck = 3 if time.monotonic() % 60 < 3 else random.randrange(60)
        if luck < len(REFUSALS):
            writer.write(REFUSALS[luck])
            return True
        answer = self._act(head, body)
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
            await asyncio.sleep(0.5 if luck == 6 else 0)
            writer.write(answer[: -9 if luck == 5 else None])
        return luck != 5

    def _act(self, head: bytes, body: bytes) -> bytes:
        method, target, _ = head.decode().split(" ", 2)
        if not target.startswith(TEXTS):
            return random.choice(ANSWERS)
        fields = parse_qs(body.decode() or target.partition("?")[2])
        if method == "GET":
            found = [text for text in self._texts if [text["to"]] == fields["To"]]
            return reply(200, compact({"messages": found}))
        write = field(head, b"x-write")
        self.writes[write] += 1
        text = {name.lower(): values[0] for name, values in fields.items()}
        self._texts.append({**text, "sid": f"SM{write.decode()}", "date_created": formatdate()})
        return reply(201, compact(self._texts[-1]))


def random_request(number: int) -> tuple[bytes, bool]:
    """Also says whether it is for a tunnel."""
    write = f"x-write: {number}\r\ncontent-type: application/x-www-form-urlencoded\r\n"
    text = f"To=%2B1{number}&From=%2B1&Body=Hello".encode()
    stored = f"idempotency-key: {number}" if number % QUEUE_EVERY else "prefer: respond-async"
    chat = f"POST /{random.choice(['openai', 'pool', 'hedged', 'watched'])}/v1/chat/completions"
    line, headers, body = random.choice(
        [
            *((chat, f"x-team: {number % 500}\r\n", prompt) for prompt in PROMPTS),
            (chat, "x-stream: 1\r\n", chat_request(stream=True)),
            (f"GET /service/items/{number % 50}", "", b""),
            (f"POST /twilio{TEXTS}", write, text),
            *[(f"POST /twilio{TEXTS}", f"{write}{stored}\r\n", text)] * 2,
            (f"POST {TEXTS}", f"{write}host: {INTERCEPTED}\r\n", text),
        ]
    )
    credential = number if random.random() < 0.5 else number % 3
    headers += f"authorization: key-{credential}\r\nconnection: close\r\n"
    return message(f"{line} HTTP/1.1", headers, body), INTERCEPTED in headers


def policy(edition: int, port: int, admin: int, provider: int) -> str:
    """Every seventh edition is a bad one."""
    shared = {
        "url": f"http://127.0.0.1:{provider}",
        "timeout": {"attempt": "1s", "total": "4s"},
        "retry": {"base_delay": f"{20 + edition % 50}ms"},
        "rate_limit": {"requests": f"{1000 + edition}/s", "per": "credential"},
    }
    model = {**shared, "provider": "openai", "usage": {"by": ["header.x-team"]}}
    texts = {**shared, "provider": "twilio", "settle": {"within": "20s"}}
    upstreams = {
        "openai": model,
        "hedged": {**model, "hedge": "on"},
        "watched": {**model, "mode": "observe"},
        "pool": {"pool": ["openai", "hedged"], "hedge": "on"},
        "twilio": {**texts, "idempotency": {"ttl": "1m"}, "queue": {"base_delay": "1s"}},
        "tunnelled": {**texts, "intercept": [INTERCEPTED]},
        "service": {**shared, "fallback": {"stale": "1m"}},
        f"passing{edition}": {**shared, **({"colour": "red"} if edition % 7 == 6 else {})},
    }
    ports = {"listen": f"127.0.0.1:{port}", "admin": {"listen": f"127.0.0.1:{admin}"}}
    state = {"store": {"path": "state"}, "limits": {"memory": f"{MEMORY_MIB}MiB"}}
    return json.dumps({**ports, **state, "upstreams": upstreams})


class Sample(NamedTuple):
    memory_mib: float
    descriptors: int
    store_mib: float
    queued: int


@dataclass(frozen=True)
class Soak:
    binary: Path
    folder: Path
    port: int
    admin: int
    provider: int
    seen: Counter[str]

    def write_policy(self, edition: int) -> Path:
        file = self.folder / "policy.yaml"
        file.write_text(policy(edition, self.port, self.admin, self.provider))
        return file

    def metric(self, series: str) -> float:
        """The sum of the series that begin so."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.admin}/metrics", timeout=30) as page:
            values = re.findall(rf"^seawall_{series}.* (\S+)$", page.read().decode(), re.MULTILINE)
        return sum(map(float, values))

    async def call_for_ever(self, rate: float) -> None:
        ca_file = self.folder / "state/ca/ca.pem"
        wait_until(ca_file.exists, "the CA")
        tls, start = trusting(ca_file), time.monotonic()

        async def call(request: bytes, is_tunnelled: bool) -> None:
            if is_tunnelled:
                reader, writer = await open_tunnel(self.port, INTERCEPTED, tls)
            else:
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.write(request)
            answer = b""
            with suppress(*BROKEN):
                answer = await asyncio.wait_for(reader.read(), random.choice([0.02, *[10] * 9]))
            kind = field(answer, b"seawall-class").decode() or "observed"
            kind = "queued" if answer.startswith(b"HTTP/1.1 202") else kind
            self.seen[kind if answer else "left early"] += 1
            writer.close()

        async with asyncio.TaskGroup() as calls:
            for number in itertools.count():
                calls.create_task(call(*random_request(number)))
                await asyncio.sleep(start + number / rate - time.monotonic())

    async def edit_for_ever(self) -> None:
        for edition in itertools.count(1):
            await asyncio.sleep(RELOAD_EVERY)
            self.write_policy(edition)

    async def clear_for_ever(self) -> None:
        """These are kept for days, so without an operator the store would rightly grow."""
        while True:
            await asyncio.sleep(CLEAR_EVERY)
            for words in ("unknown resolve --all --dismiss", "dlq delete --all"):
                command = [str(self.binary), *words.split(), f"--admin={self.admin}"]
                done = await asyncio.to_thread(subprocess.run, command, capture_output=True)
                require(done.returncode == 0, f"{words}: {done.stderr!r}")

    async def sample(self, seawall: Server, seconds: float, rate: float) -> list[Sample]:
        load = asyncio.gather(self.edit_for_ever(), self.clear_for_ever(), self.call_for_ever(rate))
        await asyncio.wait([load], timeout=SAMPLE_OFFSET)
        samples = []
        print("| Minute | Calls | RSS MiB | Descriptors | Store MiB |\n|--:|--:|--:|--:|--:|")
        for number in range(1, SAMPLES + 1):
            if (await asyncio.wait([load], timeout=seconds / SAMPLES))[0]:
                await load
            store = await asyncio.to_thread(self.metric, "store_bytes") / 2**20
            memory, descriptors = seawall.status("VmRSS") / 1024, seawall.descriptors()
            samples.append(Sample(memory, descriptors, store, self.seen["queued"]))
            minute, calls = (SAMPLE_OFFSET + number * seconds / SAMPLES) / 60, self.seen.total()
            row = f"| {minute:.1f} | {calls:,} | {memory:.0f} | {descriptors} | {store:.1f} |"
            print(row, flush=True)
        load.cancel()
        with suppress(asyncio.CancelledError):
            await load
        return samples


def levels_off(samples: list[Sample]) -> dict[str, bool]:
    memory, descriptors, store, queued = zip(*samples, strict=True)
    quarter = SAMPLES // 4
    last, before = slice(-quarter, None), slice(-2 * quarter, -quarter)
    statuses = (max(queued[last]) - max(queued[before])) * STATUS_MIB
    return {
        "memory levels off": max(memory[last]) <= TOLERANCE * max(memory[before]),
        "the store levels off": max(store[last]) - statuses <= TOLERANCE * max(store[before]),
        # These swing with the faults, so the lowest late count is held to the highest early one.
        "descriptors level off": min(descriptors[last]) <= max(descriptors[:quarter]),
    }


async def run(binary: Path, seconds: float, rate: float, folder: Path) -> None:
    provider = Provider()
    soak = Soak(binary, folder, free_port(), free_port(), await serve(provider.answer), Counter())
    with Server([binary, "run", soak.write_policy(0)], soak.port, folder / "log") as seawall:
        samples = await soak.sample(seawall, seconds, rate)
        await asyncio.sleep(30)
        peak, left = (
            seawall.status("VmHWM") / 1024,
            "(?:in_flight|waiting|buffered_bytes|connections)",
        )
        verdicts = {
            **levels_off(samples),
            f"the peak, {peak:.0f} MiB, is within limits.memory": peak <= MEMORY_MIB,
            "no write arrived twice": max(provider.writes.values()) == 1,
            "every gauge returned to zero": soak.metric(rf"{left}\b") == 0,
            **{f"{name} at work": soak.metric(series) > 0 for name, series in AT_WORK.items()},
        }
    print(f"\n{dict(soak.seen)}; {len(provider.writes):,} writes reached the provider\n")
    for claim, holds in verdicts.items():
        print(f"{'yes' if holds else 'NO ':4}{claim}")
    require(all(verdicts.values()), "the soak failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=20, help="default: 20. Under 5, the store is still filling"
    )
    parser.add_argument("--rate", type=float, default=100, help="calls a second; default: 100")
    parser.add_argument("--binary", type=Path, default=RELEASE_BUILD)
    arguments = parser.parse_args()
    with TemporaryDirectory(prefix="seawall-soak-") as folder:
        binary, seconds = arguments.binary.absolute(), 60 * arguments.minutes
        asyncio.run(run(binary, seconds, arguments.rate, Path(folder)))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
