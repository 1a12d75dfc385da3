"""A real Redis that goes back to older data: from a snapshot, or to a replica that was behind."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness import Redis, Reply, free_port, wait_until
from test_redis_store import (
    DURABLE,
    KEY,
    Load,
    assert_each_was_sent_once,
    await_store,
    dead_letters,
    send,
    sends,
)

TEXTS = 600
NO_INFO = ("--user", "default", "on", "nopass", "~*", "&*", "+@all", "-info")


@pytest.fixture
def is_open(mock):
    """Until it is set, the provider is slow, and then turns each call away."""
    event = threading.Event()

    def answer(request):
        n = request.json["n"]
        if not event.wait(0.5):
            return Reply(503, {"code": "closed"})
        event.delivered.append(n)
        return Reply(201, {"n": n})

    event.delivered = []
    mock.on("POST /*", answer)
    return event


@pytest.fixture
def replica(seawall, mock, is_open):
    def start(url):
        rule = {"name": "closed", "when": {"code": "closed"}, "class": "transient"}
        api = {
            **mock.upstream,
            "idempotency": {"handled_by": "seawall"},
            "queue": {"base_delay": "1s", "max_delay": "1s", "rounds": 200},
            "rules": [{**rule, "processed": False}],
            "retry": {"attempts": 1},
            "breaker": "off",
            "concurrency": {"max": 4, "max_waiting": 100},
        }
        proxy = seawall({"store": {"redis": url}, "workers": 1, "upstreams": {"api": api}}, KEY)
        await_store(proxy)
        return proxy

    return start


@pytest.fixture
def restart(keep):
    """Kills a server, and starts it again on what its folder holds."""

    def again(server, *flags):
        server.kill()
        return keep(Redis(server.folder, flags, server.port)).await_ready()

    return again


def enqueue(proxies, numbers):
    """Gives each call's status URL, without its host."""

    def one(n):
        answer = send(proxies[n % len(proxies)], n, keyed=n % 2, later=True)
        assert answer.status_code == 202
        return answer.headers["location"]

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(one, numbers))


def await_drained(server):
    def is_drained():
        is_closed = server.cli("hexists", "seawall:{store}:meta", "repair") == "1"
        return not is_closed and server.cli("zcard", "seawall:{store}:undelivered:api") == "0"

    wait_until(is_drained, "the queue to drain", 90)


def switch(proxy, position):
    url = f"{proxy.admin}/api/upstreams/api/breaker"
    requests.post(url, json={"switch": position}, timeout=30).raise_for_status()


def repeat(proxy, n):
    def answered():
        answer = send(proxy, n)
        return answer.status_code != 503 and [answer]

    return wait_until(answered, "the store", 60)[0]


def assert_all_is_restored(proxies, is_open, locations, keyed):
    for n in keyed:
        answer = repeat(proxies[(n + 1) % len(proxies)], n)
        assert (answer.json(), answer.headers.get("seawall-source")) == ({"n": n}, "replay")
    with requests.Session() as session:
        for location in locations:
            assert session.get(proxies[0].url + location, timeout=30).json()["state"] == "done"
    assert set(Counter(is_open.delivered).values()) == {1}
    assert len(is_open.delivered) == len(locations) + len(keyed)


@pytest.mark.parametrize(("count", "flags"), [(1, ()), (3, ()), (3, NO_INFO)])
def test_a_restart_from_an_old_snapshot_is_repaired(redis, replica, restart, is_open, count, flags):
    server = redis(*flags)
    proxies = [replica(server.url) for _ in range(count)]
    locations = enqueue(proxies, range(TEXTS))
    server.cli("save")
    is_open.set()
    keyed = range(1000, 1030)
    for n in keyed:
        assert send(proxies[n % count], n).status_code == 201
    await_drained(server)
    is_open.clear()
    locations += enqueue(proxies, range(2000, 2020))

    # The second time, the repair itself is lost.
    for _ in range(2):
        server = restart(server, *flags)
        is_open.set()
        repeat(proxies[0], keyed[0])
        await_drained(server)
        assert_all_is_restored(proxies, is_open, locations, keyed)
    assert proxies[0].logs(level="error", lost="recent writes")


@pytest.mark.parametrize("flags", [(), NO_INFO])
def test_what_nobody_can_vouch_for_is_unknown(redis, replica, restart, is_open, flags):
    server = redis(*flags)
    proxy = replica(server.url)
    enqueue([proxy], range(TEXTS))
    server.cli("save")
    is_open.set()
    await_drained(server)
    proxy.kill()
    server = restart(server, *flags)

    proxy = replica(server.url)
    await_drained(server)
    assert Counter(is_open.delivered) == Counter(range(TEXTS))
    assert Counter(it["reason"] for it in dead_letters(proxy)) == {"outcome_unknown": TEXTS}
    assert repeat(proxy, 1).json()["error"]["code"] == "outcome_unknown"
    wait_until(lambda: proxy.metric("seawall_store_data_loss_timestamp_seconds"))
    enqueue([proxy], [TEXTS])
    wait_until(lambda: TEXTS in is_open.delivered)


def test_calls_accepted_after_a_replica_left_are_not_in_doubt(redis, replica, restart, is_open):
    server = redis()
    old = replica(server.url)
    enqueue([old], range(10))
    server.cli("save")
    is_open.set()
    await_drained(server)
    assert old.stop() == 0
    is_open.clear()
    new = replica(server.url)
    enqueue([new], range(10, 20))

    server = restart(server)
    is_open.set()
    assert repeat(new, 100).status_code == 201
    await_drained(server)
    assert Counter(is_open.delivered) == Counter([*range(20), 100])
    assert len(dead_letters(new)) == 10


@pytest.mark.parametrize(
    ("flags", "ending"), [((), None), (DURABLE, "kill"), (("--appendonly", "yes"), "stop")]
)
def test_a_restart_that_loses_nothing_kills_no_call(
    redis, replica, restart, is_open, flags, ending
):
    server = redis(*flags)
    proxy = replica(server.url)
    locations = enqueue([proxy], range(4))
    if ending:
        # So that the kill finds no call on the wire.
        switch(proxy, "open")
        wait_until(lambda: proxy.metric("seawall_in_flight") == 0)
        time.sleep(0.5)
        getattr(proxy, ending)()
    server.cli("shutdown", "save")
    server = restart(server, *flags)
    is_open.set()
    if ending:
        proxy = replica(server.url)
        switch(proxy, "auto")
    await_drained(server)
    assert_all_is_restored([proxy], is_open, locations, [])
    assert "lost data" not in proxy.output


@pytest.mark.parametrize(("count", "is_behind"), [(1, True), (3, True), (3, False)])
def test_a_failover_is_repaired(redis, replica, is_open, count, is_behind):
    primary = redis("--repl-diskless-sync-delay", "0")
    standby = redis("--replicaof", "127.0.0.1", str(primary.port))
    proxies = [replica(primary.url) for _ in range(count)]
    locations = enqueue(proxies, range(TEXTS))
    wait_until(lambda: standby.cli("zcard", "seawall:{store}:undelivered:api") == str(TEXTS))
    keyed = range(1000, 1030) if is_behind else []
    if is_behind:
        standby.cli("replicaof", "127.0.0.1", str(free_port()))
        is_open.set()
        for n in keyed:
            assert send(proxies[n % count], n).status_code == 201
        wait_until(lambda: len(is_open.delivered) > TEXTS / 2)

    primary.kill()
    standby.cli("replicaof", "no", "one")
    standby.cli("config", "set", "port", str(primary.port))
    standby.port = primary.port
    is_open.set()
    await_drained(standby)
    assert_all_is_restored(proxies, is_open, locations, keyed)


def test_rollbacks_under_load_lose_and_duplicate_nothing(redis, replica, restart, is_open, mock):
    is_open.set()
    server = redis()
    proxies = [replica(server.url) for _ in range(3)]
    with Load(proxies) as load:
        for _ in range(3):
            load.await_more()
            server.cli("save")
            load.await_more()
            server = restart(server)
        load.await_more()
    assert_each_was_sent_once(load, mock)


def test_one_node_of_a_cluster_rolls_back_alone(cluster, replica, restart, is_open, mock):
    is_open.set()
    nodes = cluster()
    proxies = [replica(node.url) for node in nodes[:2]]
    for turn, node in enumerate(nodes):
        node.cli("save")
        keyed = range(100 * turn, 100 * turn + 40)
        for n in keyed:
            assert repeat(proxies[n % 2], n).status_code == 201
        restart(node, *node.child.args[node.child.args.index("--cluster-enabled") :])
        for n in keyed:
            assert repeat(proxies[(n + 1) % 2], n).headers.get("seawall-source") == "replay"
    assert set(sends(mock).values()) == {1}
