"""Calls to a proxy: one at a time, or a flood from wrk."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

from payloads import KEY, PATH, REQUEST_HEADERS, chat_request


@dataclass(frozen=True)
class Load:
    method: str = "POST"
    body: bytes = field(default_factory=chat_request)
    headers: Mapping[str, str] = field(default_factory=REQUEST_HEADERS.copy)
    #: Paths with their keys, called in rotation.
    targets: Sequence[tuple[str, str]] = ((PATH, KEY),)
    connections: int = 64
    #: Calls a second; 0 for as many as the connections manage.
    rate: int = 0


@dataclass(frozen=True)
class Tally:
    calls: int
    seconds: float
    bytes: int
    #: Answers with a status from 400 up.
    failures: int
    #: Calls with no whole answer.
    broken: int
    #: Latencies in microseconds.
    p50: int
    p99: int
    max: int


def send(port: int, load: Load) -> HTTPConnection:
    """Sends the first of a load's calls on a new connection."""
    path, key = load.targets[0]
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(load.method, path, load.body, {"authorization": key, **load.headers})
    return connection


def call(port: int, load: Load) -> tuple[HTTPResponse, bytes]:
    connection = send(port, load)
    answer = connection.getresponse()
    body = answer.read()
    connection.close()
    return answer, body


def flood(port: int, load: Load, seconds: int, folder: Path) -> Tally:
    headers = {"host": f"127.0.0.1:{port}", **load.headers, "content-length": len(load.body)}
    shared = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    heads, body = folder / "heads", folder / "body"
    heads.write_text(
        "".join(
            f"{load.method} {path} HTTP/1.1\r\nauthorization: {key}\r\n{shared}\r\n"
            for path, key in load.targets
        )
    )
    body.write_bytes(load.body)
    flags = ["-t1", f"-c{load.connections}", f"-d{seconds}s", "--timeout", "30s"]
    script = ["-s", str(Path(__file__).with_suffix(".lua"))]
    arguments = [f"http://127.0.0.1:{port}", "--", str(heads), str(body), str(load.rate)]
    output = subprocess.check_output(["wrk", *flags, *script, *arguments], text=True)
    return Tally(**json.loads(output.splitlines()[-1]))
