"""The traffic that scripts/build-with-profile.sh trains a build on.

It shares no preset, header set or body with the benchmark's scenes, so that their figures say what
unseen traffic gains. Needs only Python and openssl, and runs on macOS too.
"""

import argparse
import asyncio
import gzip
import json
import os
import random
import ssl
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from machine import BenchError, Server, free_port, require
from payloads import compact, varied_prose
from upstream import make_certificate
from wire import Connection, chunk, field, message, open_tunnel, read_message, serve, trusting

#: Callers at once, and the calls of each: a quiet worker sends at once, and a busy one in batches.
PHASES = ((3, 2000), (96, 150))
CALLS_A_CONNECTION = 100
INTERCEPTED = "shop.test"

JSON = "content-type: application/json; charset=utf-8\r\n"
FORM = "content-type: application/x-www-form-urlencoded\r\n"
CHUNKED = "transfer-encoding: chunked\r\n"
CLIENTS = [
    "Accept: */*\r\nUser-Agent: curl/8.5.0\r\n",
    "User-Agent: Go-http-client/1.1\r\nAccept-Encoding: gzip\r\nX-Correlation-Id: job-4411\r\n",
    "Accept-Encoding: gzip, br\r\nConnection: keep-alive\r\nUser-Agent: python-httpx/0.28\r\n"
    "X-Sdk-Language: python\r\nX-Sdk-Version: 3.12.4\r\nX-Sdk-Platform: linux-arm64\r\n"
    "X-Sdk-Async: false\r\nBaggage: team=search,region=north\r\n",
]
EDGE = "Date: Tue, 03 Mar 2026 09:00:00 GMT\r\nServer: edge\r\nConnection: keep-alive\r\n"
LIMITS = (
    "x-ratelimit-limit: 9000000\r\nx-ratelimit-remaining: 8999990\r\nx-ratelimit-reset: 1\r\n"
    "anthropic-ratelimit-tokens-limit: 90000000000\r\n"
    "anthropic-ratelimit-tokens-remaining: 89999990000\r\n"
    "anthropic-ratelimit-tokens-reset: 2026-03-03T09:00:01Z\r\n"
)


@dataclass(frozen=True)
class Exchange:
    weight: float
    line: str
    headers: str
    body: bytes
    #: As the provider writes it, piece by piece.
    answer: list[bytes]


def whole(value: object, status: int = 200, headers: str = "") -> list[bytes]:
    return [message(f"HTTP/1.1 {status} X", EDGE + LIMITS + JSON + headers, compact(value))]


def in_chunks(headers: str, pieces: list[bytes]) -> list[bytes]:
    head = f"HTTP/1.1 200 OK\r\n{EDGE}{LIMITS}{headers}{CHUNKED}\r\n".encode()
    return [head, *map(chunk, pieces), chunk(b"")]


def zipped(value: object) -> list[bytes]:
    return in_chunks(JSON + "content-encoding: gzip\r\n", [gzip.compress(compact(value))])


def events(*values: object) -> list[bytes]:
    pieces = [b"data: %b\n\n" % compact(value) for value in values]
    return in_chunks("content-type: text/event-stream\r\n", pieces)


def model_calls(size: int, weight: float) -> list[Exchange]:
    """Prompts of about `size` bytes, in three providers' shapes."""
    turns = [{"role": "user", "content": varied_prose(size // 3)} for _ in range(3)]
    tool = {"name": "find", "input_schema": {"type": "object", "required": ["city", "day"]}}
    ask = {"model": "large-2", "max_tokens": 4096, "messages": turns}
    with_tools = {**ask, "tools": [tool] * (size // 300)}
    text = varied_prose(min(size, 6000))
    used = {"input_tokens": size // 4, "cache_read_input_tokens": 0, "output_tokens": 77}
    reply = {"type": "message", "content": [{"type": "text", "text": text}], "usage": used}
    words = text.split()[:12]
    stream = events(
        {"type": "message_start", "message": {"usage": used}},
        *({"type": "content_block_delta", "delta": {"text": word}} for word in words),
        {"type": "message_delta", "usage": {"output_tokens": 12}},
        {"type": "message_stop"},
    )
    routed = {
        "choices": [{"finish_reason": "length", "message": {"content": text}}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {}},
    }
    deltas = events(
        *({"choices": [{"delta": {"content": word}}]} for word in words),
        {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": routed["usage"]},
    )
    generated = {
        "candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 9, "totalTokenCount": 31},
    }
    messages, router = "/v1/messages", "/openrouter/api/v1/chat/completions"
    calls: list[tuple[float, str, object, list[bytes]]] = [
        (4, "/anthropic" + messages, ask, whole(reply)),
        (1, "/anthropic" + messages, with_tools, zipped(reply)),
        (1, "/anthropic" + messages, {**ask, "stream": True}, stream),
        (4, router, {"temperature": 0.2, **ask}, whole(routed)),
        (1, router, ask, zipped(routed)),
        (1, router, {**ask, "stream": True}, deltas),
        (2, "/gemini/v1beta/models/small-1:generateContent", {"contents": turns}, whole(generated)),
        *((0.5, f"/{name}{messages}", ask, whole(reply)) for name in ("pool", "hedged", "watched")),
    ]
    return [
        Exchange(weight * share, f"POST {path}", JSON, compact(body), answer)
        for share, path, body, answer in calls
    ]


def other_calls() -> list[Exchange]:
    form = b"To=%2B15550100&From=%2B15550199&Body=Your+code+is+4411"
    text, texts = {"sid": "SM1", "status": "queued"}, "/2010-04-01/Accounts/AC7/Messages.json"
    page = [{"id": number, "title": varied_prose(60), "open": True} for number in range(40)]
    file = in_chunks("content-type: image/png\r\n", [bytes(100_000)] * 5)
    declined = {"error": {"type": "card_error", "code": "card_declined", "message": "No."}}
    return [
        Exchange(2, f"POST /twilio{texts}", FORM, form, whole(text, 201)),
        Exchange(0.3, f"POST /twilio{texts}", FORM + "idempotency-key: {}\r\n", form, whole(text)),
        Exchange(0.3, f"POST /twilio{texts}", FORM, form + b"&To=1", whole({"code": 21212}, 400)),
        Exchange(2, "POST /stripe/v1/payment_intents", FORM, b"amount=900", whole(page[0])),
        Exchange(0.3, "POST /stripe/v1/charges", FORM, b"amount=2", whole(declined, 402)),
        Exchange(2, "GET /github/repos/north/wall/issues?page=2", "", b"", whole(page)),
        Exchange(2, "GET /service/users/4411", "", b"", whole(page[0])),
        Exchange(0.05, "GET /service/files/logo.png", "", b"", file),
        Exchange(3, "PUT /over-http2/users/7", JSON, compact(page[1]), whole(page[1])),
        Exchange(0.2, "GET /failing/stock", "", b"", whole({"message": "Down"}, 503)),
        Exchange(0.2, "GET /limited/stock", "", b"", whole({}, 429, "retry-after: 0\r\n")),
    ]


def upstreams(plain: int, secure: int, ca_file: Path, http2: int) -> dict[str, object]:
    near = {"url": f"http://127.0.0.1:{plain}"}
    far = {"url": f"https://127.0.0.1:{secure}", "tls": {"ca_file": str(ca_file)}}
    hasty = {**near, "retry": {"base_delay": "1ms"}, "throttle": {"max_wait": "5ms"}}
    return {
        **{name: {**far, "provider": name} for name in ("anthropic", "stripe", "github")},
        **{name: {**near, "provider": name} for name in ("openrouter", "gemini", "twilio")},
        "pool": {"pool": ["anthropic", "hedged"]},
        "hedged": {**near, "provider": "anthropic", "hedge": "on"},
        "watched": {**near, "provider": "anthropic", "mode": "observe"},
        "service": {**near, "intercept": [INTERCEPTED]},
        "over-http2": {"url": f"http://127.0.0.1:{http2}/service", "http2": True},
        "failing": hasty,
        "limited": hasty,
    }


def start(binary: Path, folder: Path, upstreams: dict[str, object]) -> Server:
    folder.mkdir()
    port, admin = free_port(), {"listen": f"127.0.0.1:{free_port()}"}
    policy = {"listen": f"127.0.0.1:{port}", "admin": admin, "upstreams": upstreams}
    (folder / "policy.yaml").write_text(json.dumps(policy))
    # At a low priority it falls behind its callers, and so has batches to send.
    return Server(["nice", "-n", "19", binary, "run", "policy.yaml"], port, folder / "log")


class Training:
    def __init__(self) -> None:
        sizes = {300: 0.4, 2500: 0.5, 20_000: 0.06, 250_000: 0.004}
        self.exchanges = other_calls()
        for size, weight in sizes.items():
            self.exchanges += model_calls(size, weight)

    async def answer(self, head: bytes, _body: bytes, writer: asyncio.StreamWriter) -> bool:
        for piece in self.exchanges[int(field(head, b"x-exchange"))].answer:
            writer.write(piece)
            await asyncio.sleep(0)
        return True

    async def call(self, connection: Connection, host: str, number: int, prefix: str = "") -> None:
        """`prefix` is left out of the path."""
        (reader, writer), exchange = connection, self.exchanges[number]
        line = exchange.line.replace(prefix, "", 1) + " HTTP/1.1"
        headers = (
            f"Host: {host}\r\nAuthorization: Bearer training-key-{random.randrange(4)}\r\n"
            f"{random.choice(CLIENTS)}{exchange.headers.format(random.getrandbits(64))}"
            f"x-exchange: {number}\r\n"
        )
        writer.write(message(line, headers, exchange.body))
        head, body = await read_message(reader)
        has_succeeded, should = (it.startswith(b"HTTP/1.1 2") for it in (head, exchange.answer[0]))
        require(has_succeeded == should, f"{line}: {head!r} {body[:300]!r}")

    async def call_directly(self, port: int, calls: int) -> None:
        weights = [exchange.weight for exchange in self.exchanges]
        numbers = random.choices(range(len(weights)), weights, k=calls)
        for first in range(0, calls, CALLS_A_CONNECTION):
            connection = await asyncio.open_connection("127.0.0.1", port)
            for number in numbers[first : first + CALLS_A_CONNECTION]:
                await self.call(connection, f"localhost:{port}", number)
            connection[1].close()

    async def call_through_tunnels(self, port: int, ca_file: Path) -> None:
        number = next(n for n, it in enumerate(self.exchanges) if "/service/" in it.line)
        for _ in range(50):
            connection = await open_tunnel(port, INTERCEPTED, trusting(ca_file))
            for _ in range(10):
                await self.call(connection, INTERCEPTED, number, "/service")
            connection[1].close()


async def train(binary: Path, folder: Path) -> None:
    training, ca_file = Training(), make_certificate(folder)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(ca_file, folder / "key.pem")
    plain, secure = await serve(training.answer), await serve(training.answer, tls)
    with ExitStack() as stack:
        # Python has no HTTP/2, so one seawall speaks it to another.
        service: dict[str, object] = {"service": {"url": f"http://127.0.0.1:{plain}"}}
        second = stack.enter_context(start(binary, folder / "second", service))
        all_upstreams = upstreams(plain, secure, ca_file, second.port)
        port = stack.enter_context(start(binary, folder / "first", all_upstreams)).port
        for callers, calls in PHASES:
            await asyncio.gather(*(training.call_directly(port, calls) for _ in range(callers)))
        await training.call_through_tunnels(port, folder / "first/seawall/ca/ca.pem")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.absolute()
    random.seed(1)
    if sys.platform == "linux":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with TemporaryDirectory(prefix="seawall-training-") as folder:
        asyncio.run(asyncio.wait_for(train(binary, Path(folder)), 600))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
