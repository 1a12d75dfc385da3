"""Many open event streams. wrk cannot hold them, so this plays both callers and upstream."""

import socket
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPResponse

from load import Load, send
from machine import require
from payloads import CHAT_EVENT, REPLY_HEADERS, chat_request
from proxies import Plan
from rig import Bench, Figures
from wire import chunk

STREAMS = 5000
#: Events in flight at once, to match the connections of the other scenes.
BATCH = 64

_HEADERS = {**REPLY_HEADERS, "content-type": "text/event-stream", "transfer-encoding": "chunked"}
_HEAD = "HTTP/1.1 200 OK\r\n" + "".join(f"{k}: {v}\r\n" for k, v in _HEADERS.items()) + "\r\n"
_CHUNK = chunk(CHAT_EVENT)


@dataclass(frozen=True)
class Stream:
    source: socket.socket
    answer: HTTPResponse

    def expect_event(self) -> None:
        event = self.answer.read(len(CHAT_EVENT))
        require(event == CHAT_EVENT, f"unexpected event: {self.answer.status} {event!r}")


def _open(port: int, load: Load, listener: socket.socket, stack: ExitStack) -> Stream:
    caller = stack.enter_context(closing(send(port, load)))
    source = stack.enter_context(listener.accept()[0])
    source.settimeout(30)
    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    request = b""
    while not request.endswith(load.body):
        piece = source.recv(65536)
        require(bool(piece), "the proxy hung up on the upstream")
        request += piece
    source.sendall(_HEAD.encode() + _CHUNK)
    stream = Stream(source, caller.getresponse())
    stream.expect_event()
    return stream


def _pass_one_event_each(streams: list[Stream]) -> None:
    for start in range(0, len(streams), BATCH):
        batch = streams[start : start + BATCH]
        for stream in batch:
            stream.source.sendall(_CHUNK)
        for stream in batch:
            stream.expect_event()


def streams(bench: Bench) -> Figures:
    load = Load(body=chat_request(stream=True))
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(30)
        plan = Plan(bench.folder, listener.getsockname()[1], connections=STREAMS, unbuffered=True)
        proxy = stack.enter_context(bench.start_proxy(plan))

        # The first stream pays for what is set up only once.
        held = [_open(proxy.port, load, listener, stack)]
        memory = proxy.status("VmRSS")
        held += (_open(proxy.port, load, listener, stack) for _ in range(STREAMS - 1))

        events, cpu, end = 0, proxy.cpu(), time.monotonic() + bench.seconds
        while time.monotonic() < end:
            _pass_one_event_each(held)
            events += STREAMS
        return {
            "CPU µs an event": (proxy.cpu() - cpu).total / events * 1e6,
            "KiB a stream": (proxy.status("VmRSS") - memory) / (STREAMS - 1),
            "Peak MiB": proxy.status("VmHWM") / 1024,
        }
