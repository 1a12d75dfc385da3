import socket
from contextlib import closing

import pytest

from . import Node, Python
from .providers import PROVIDERS, STREAMS


@pytest.fixture(scope="session")
def node():
    with closing(Node()) as node:
        yield node


@pytest.fixture
def python(monkeypatch):
    resolve = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a call tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return Python()


@pytest.fixture(params=["node", "python"])
def sdk(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=PROVIDERS, ids=lambda provider: provider.name)
def provider(request):
    return request.param


@pytest.fixture(params=STREAMS, ids=lambda stream: stream.call.replace(" ", "_"))
def stream(request):
    return request.param


@pytest.fixture
def through(seawall, tls_mock):
    """Starts seawall with one preset, and any further keys, in front of `tls_mock`."""

    def start(preset, **keys):
        return seawall({"upstreams": {preset: {"provider": preset, **tls_mock.upstream, **keys}}})

    return start
