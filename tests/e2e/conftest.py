"""Fixtures that start real processes, and end them with the test.

    def test_a_blip_is_retried(mock, seawall):
        mock.on("GET /users/*", Reply(503), Reply(200, {"id": 7}))
        proxy = seawall({"upstreams": {"crm": mock.upstream}})
        assert requests.get(f"{proxy.url}/crm/users/7").json() == {"id": 7}
        assert len(mock.requests) == 2

The binary is $SEAWALL_BIN, or else target/release/seawall.
"""

from contextlib import ExitStack

import pytest

from harness import Mock, Process, Prometheus, Redis, Seawall, free_port, wait_until


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("SENTRY_DSN", raising=False)


@pytest.fixture
def keep():
    """Enters a context manager for the rest of the test: `spare = keep(Mock())`."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def mock(keep):
    return keep(Mock())


@pytest.fixture
def tls_mock(keep, tmp_path):
    return keep(Mock(ca_file=tmp_path / "ca.pem"))


@pytest.fixture
def seawall(keep, tmp_path_factory):
    def start(policy, env=None):
        return keep(Seawall(policy, tmp_path_factory.mktemp("seawall"), env)).await_ready()

    return start


@pytest.fixture
def prometheus(keep, tmp_path_factory):
    """`prometheus(proxy.admin, rule_files=[...])`. Its first scrape takes about five seconds."""

    def start(*targets, **config):
        folder = tmp_path_factory.mktemp("prometheus")
        return keep(Prometheus(targets, folder, config)).await_ready()

    return start


@pytest.fixture
def redis(keep, tmp_path_factory):
    def start(*flags, port=None):
        return keep(Redis(tmp_path_factory.mktemp("redis"), flags, port)).await_ready()

    return start


@pytest.fixture
def cluster(redis):
    def start(*flags):
        own = ("--cluster-enabled", "yes", "--cluster-node-timeout", "2000")
        nodes = [redis(*own, "--cluster-port", str(free_port()), *flags) for _ in range(3)]
        addresses = [f"127.0.0.1:{node.port}" for node in nodes]
        nodes[0].cli("--cluster", "create", *addresses, "--cluster-yes")
        wait_until(lambda: all("state:ok" in node.cli("cluster", "info") for node in nodes))
        return nodes

    return start


@pytest.fixture
def spawn(keep, tmp_path_factory):
    """Starts any other program, in a folder of its own."""

    def start(*command, env=None):
        return keep(Process(command, tmp_path_factory.mktemp("process"), env))

    return start
