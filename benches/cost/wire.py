"""Just enough HTTP/1.1 over asyncio for a mock provider and its callers."""

import asyncio
import re
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

BROKEN = (OSError, EOFError, TimeoutError, asyncio.LimitOverrunError)

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
#: Answers a request's head and body, and says whether the connection stays open.
Handler = Callable[[bytes, bytes, asyncio.StreamWriter], Awaitable[bool]]


def message(line: str, headers: str, body: bytes) -> bytes:
    """Each of `headers` ends with CRLF."""
    return f"{line}\r\n{headers}content-length: {len(body)}\r\n\r\n".encode() + body


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def field(head: bytes, name: bytes) -> bytes:
    found = re.search(rb"\r\n" + name + rb": ([^\r]*)", head)
    return found[1] if found else b""


async def read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    if not field(head, b"transfer-encoding"):
        return head, await reader.readexactly(int(field(head, b"content-length") or 0))
    pieces = []
    while size := int(await reader.readuntil(b"\r\n"), 16):
        pieces.append((await reader.readexactly(size + 2))[:-2])
    await reader.readuntil(b"\r\n")
    return head, b"".join(pieces)


async def serve(answer: Handler, tls: ssl.SSLContext | None = None) -> int:
    """Gives the port, which is served until the event loop ends."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(*BROKEN, asyncio.CancelledError):
            while await answer(*await read_message(reader), writer):
                pass
        writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=1024, ssl=tls)
    return int(server.sockets[0].getsockname()[1])


def trusting(ca_file: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(ca_file)
    return context


async def open_tunnel(port: int, host: str, tls: ssl.SSLContext) -> Connection:
    """As an app does whose `HTTPS_PROXY` is seawall."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"CONNECT {host}:443 HTTP/1.1\r\nhost: {host}:443\r\n\r\n".encode())
    await reader.readuntil(b"\r\n\r\n")
    await writer.start_tls(tls, server_hostname=host)
    return reader, writer
