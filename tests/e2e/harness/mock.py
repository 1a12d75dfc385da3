"""A scripted upstream on loopback, plain or TLS."""

import json
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from email.message import Message
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl

import trustme


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode()))


@dataclass(frozen=True)
class Reply:
    status: int = 200
    json: object = None
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    #: A chunked body in place of `json` or `body`. A generator may block between pieces.
    chunks: Iterable[bytes] | None = None
    #: Close the connection after `chunks` without ending the body or, with none, unanswered.
    hang_up: bool = False


def event_stream(events: Iterable[bytes], *, hang_up: bool = False) -> Reply:
    return Reply(headers={"content-type": "text/event-stream"}, chunks=events, hang_up=hang_up)


Step = Reply | Callable[[Request], Reply]


class Mock(ThreadingHTTPServer):
    """Answers as scripted with `on`, otherwise with 404, and records `requests`.

    Given `ca_file`, it speaks TLS under a new authority whose certificate it writes there, and
    answers to `names` too. Given `listener`, it serves that in place of a port of its own.
    """

    request_queue_size = 1024

    def __init__(
        self,
        ca_file: Path | None = None,
        port: int = 0,
        listener: socket.socket | None = None,
        names: Sequence[str] = (),
    ) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        if listener:
            self.socket.close()
            self.socket = listener
        self.requests: list[Request] = []
        self.port: int = self.socket.getsockname()[1]
        self.url = f"{'https' if ca_file else 'http'}://127.0.0.1:{self.port}"
        #: The keys that point an upstream here: `{"provider": "twilio", **mock.upstream}`.
        self.upstream: dict[str, object] = {"url": self.url}
        self._scripts: list[tuple[str, list[Step]]] = []
        self._lock = threading.Lock()
        if ca_file:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(ca_file)
            self.upstream["tls"] = {"ca_file": str(ca_file)}
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1", "localhost", *names).configure_cert(tls)
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def on(self, pattern: str, *steps: Step) -> None:
        """Answers calls whose "METHOD /path" fits the glob with `steps` in turn.

        The last step repeats. The newest script that fits a call wins.
        """
        with self._lock:
            self._scripts.insert(0, (pattern, list(steps)))

    def answer(self, request: Request) -> Reply:
        step: Step = Reply(404, {"message": "the mock has no script for this call"})
        with self._lock:
            self.requests.append(request)
            for pattern, steps in self._scripts:
                if fnmatchcase(f"{request.method} {request.path}", pattern):
                    step = steps.pop(0) if len(steps) > 1 else steps[0]
                    break
        return step(request) if callable(step) else step

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A peer that goes away is routine here; anything else is a fault in a script.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Mock

    def serve(self) -> None:
        path, _, query = self.path.partition("?")
        request = Request(self.command, path, dict(parse_qsl(query)), self.headers, self.read())
        reply = self.server.answer(request)
        if reply.hang_up:
            self.close_connection = True
        if reply.chunks is not None:
            self.send_head(reply, {"transfer-encoding": "chunked"})
            for chunk in reply.chunks:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            if not reply.hang_up:
                self.wfile.write(b"0\r\n\r\n")
        elif not reply.hang_up:
            body, headers = reply.body, {}
            if reply.json is not None:
                body = json.dumps(reply.json).encode()
                headers = {"content-type": "application/json"}
            self.send_head(reply, {**headers, "content-length": str(len(body))})
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve  # noqa: N815

    def read(self) -> bytes:
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return bytes(body)

    def send_head(self, reply: Reply, implied: Mapping[str, str]) -> None:
        self.send_response(reply.status)
        for name, value in {**implied, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Silent: `Mock.requests` is the record."""
