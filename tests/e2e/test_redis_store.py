"""Replicas that share keys, a queue and dead letters through a real Redis."""

import json
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
import requests
import trustme

from harness import Redis, Reply, free_port, wait_until

KEY = {"SEAWALL_STORE_KEY": "ab" * 32}
PASSWORD = "hunter2hunter2"
META = "seawall:{store}:meta"
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


@pytest.fixture
def replica(seawall, mock):
    mock.on("GET /*", Reply(200, {}))
    mock.on("POST /*", lambda request: Reply(201, {"n": request.json["n"]}))

    def start(url, env=KEY, route=None, **store):
        queue = {"base_delay": "100ms", "max_delay": "1s"}
        send = {"name": "send", "match": "POST /send", "queue": queue, **(route or {})}
        api = {**mock.upstream, "idempotency": {"handled_by": "seawall"}, "routes": [send]}
        policy = {"store": {"redis": url, **store}, "workers": 1, "upstreams": {"api": api}}
        return seawall(policy, env)

    return start


def send(proxy, n, *, keyed=True, later=False):
    headers = {"Idempotency-Key": f"key-{n}"} if keyed else {}
    headers |= {"Prefer": "respond-async"} if later else {}
    return requests.post(f"{proxy.url}/api/send", json={"n": n}, headers=headers, timeout=100)


def sends(mock):
    return Counter(request.json["n"] for request in mock.requests if request.method == "POST")


def dead_letters(proxy):
    return requests.get(f"{proxy.admin}/api/dlq", {"limit": 1000}, timeout=30).json()["letters"]


def await_store(proxy, up=True):
    wait_until(lambda: proxy.metric("seawall_store_up") == up, f"the store to be up: {up}")


def assert_refused(answer):
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "store_unavailable")


@contextmanager
def stalled(process):
    process.child.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.child.send_signal(signal.SIGCONT)


class Load:
    """Callers that make keyed writes and enqueues, and repeat each until its answer is final."""

    def __init__(self, proxies):
        self.answers = {}
        self._proxies = proxies
        self._numbers = count()
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(8)
        self._callers = [self._pool.submit(self._call) for _ in range(8)]

    def _call(self):
        while not self._stop.is_set():
            n = next(self._numbers)
            self.answers[n] = wait_until(self._tries(n).__next__, f"call {n} to end", timeout=90)

    def _tries(self, n):
        for turn in count(n // 2):
            try:
                answer = send(self._proxies[turn % len(self._proxies)], n, later=n % 2)
            except requests.RequestException:
                yield None
            else:
                yield None if answer.status_code == 503 else answer.status_code

    def await_more(self, calls=100):
        target = len(self.answers) + calls
        wait_until(lambda: len(self.answers) >= target, "calls to end", timeout=90)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for caller in self._callers:
            caller.result()


def assert_each_was_sent_once(load, mock):
    assert set(load.answers.values()) == {201, 202}
    wait_until(lambda: sends(mock).keys() == load.answers.keys(), "the queue to drain", 60)
    assert set(sends(mock).values()) == {1}


def test_one_key_raced_across_ten_replicas_is_sent_once(redis, replica, mock):
    server = redis()
    proxies = [replica(server.url) for _ in range(10)]
    for proxy in proxies:
        await_store(proxy)
    with ThreadPoolExecutor(30) as pool:
        for n, later in enumerate([False, True] * 5):
            race = [pool.submit(send, proxy, n, later=later) for proxy in proxies * 3]
            answers = [call.result() for call in race]
            assert {answer.status_code for answer in answers} == {202 if later else 201}
            assert len({it.headers["location"] if later else it.text for it in answers}) == 1
            assert sum(it.headers.get("seawall-source") == "replay" for it in answers) == 29
    wait_until(lambda: len(sends(mock)) == 10)
    assert set(sends(mock).values()) == {1}


def test_killing_redis_under_load_loses_and_duplicates_nothing(redis, replica, mock, tmp_path):
    flags = (*DURABLE, "--dir", str(tmp_path))
    server = redis(*flags)
    proxies = [replica(server.url) for _ in range(3)]
    with Load(proxies) as load:
        for _ in range(3):
            load.await_more()
            server.kill()
            await_store(proxies[0], up=False)
            server = redis(*flags, port=server.port)
        load.await_more()
    assert_each_was_sent_once(load, mock)
    assert not any("lost data" in proxy.output for proxy in proxies)


def test_killing_a_replica_under_load_loses_and_duplicates_nothing(redis, replica, mock):
    def slowly(request):
        time.sleep(0.03)
        return Reply(201, request.json)

    server = redis(*DURABLE)
    survivor, victim = replica(server.url), replica(server.url)
    mock.on("POST /*", slowly)
    with Load([survivor, victim]) as load:
        load.await_more()
        victim.kill()
        load.await_more()
    assert set(load.answers.values()) <= {201, 202, 502}

    def backlog():
        return server.cli("zcard", "seawall:{store}:undelivered:api")

    wait_until(lambda: backlog() == "0", "the queue to drain", 60)
    sent, letters = sends(mock), dead_letters(survivor)
    assert set(sent.values()) == {1}
    assert all(n in sent for n, status in load.answers.items() if status == 201)
    # A call that was marked as sent an instant before the kill may not have left. It is kept.
    unsent = [n for n, status in load.answers.items() if status == 202 and n not in sent]
    assert all(letter["reason"] == "outcome_unknown" for letter in letters)
    assert all(send(survivor, n, later=True).status_code == 502 for n in unsent)
    assert len(unsent) <= len(letters)


def test_a_stalled_replica_is_taken_over_and_sends_nothing_twice(redis, replica, mock):
    server, release = redis(), threading.Event()
    sleeper = replica(server.url, route={"concurrency": {"max": 1}})
    await_store(sleeper)
    mock.on("POST /*", lambda _: Reply(201 if release.wait(120) else 500), Reply(201))
    assert send(sleeper, 0, later=True).status_code == 202
    wait_until(lambda: sends(mock))
    for n in range(1, 5):
        assert send(sleeper, n, later=True).status_code == 202
    (owner,) = server.cli("zrange", "seawall:{store}:owners", "0", "-1").split()
    wait_until(lambda: server.cli("scard", "seawall:{store}:held:" + owner) == "5")

    with stalled(sleeper):
        heir = replica(server.url)
        wait_until(lambda: len(sends(mock)) == 5, "the takeover", timeout=60)
        (letter,) = wait_until(lambda: dead_letters(heir))
        assert letter["reason"] == "outcome_unknown"
        release.set()
    await_store(sleeper)
    assert wait_until(lambda: send(sleeper, 5)).status_code == 201
    assert sleeper.stop() == 0
    assert sends(mock) == Counter(range(6))


def test_it_starts_and_serves_without_redis_and_recovers(redis, replica, mock):
    port = free_port()
    proxy = replica(f"redis://127.0.0.1:{port}")
    assert send(proxy, 0, keyed=False).status_code == 201
    assert_refused(send(proxy, 1))
    assert_refused(send(proxy, 2, keyed=False, later=True))
    redis(port=port)
    assert wait_until(lambda: send(proxy, 1)).status_code == 201
    assert sends(mock) == {0: 1, 1: 1}


def test_a_mute_redis_holds_up_one_call_and_leaves_its_key_free(redis, replica, mock):
    server = redis()
    proxy = replica(server.url)
    assert wait_until(lambda: send(proxy, 0)).status_code == 201
    with stalled(server):
        assert_refused(send(proxy, 1))
        started = time.monotonic()
        for n in range(2, 22):
            assert_refused(send(proxy, n))
        assert time.monotonic() - started < 20, "each call waited for a timeout of its own"
        newcomer = replica(server.url)
        for each in (proxy, newcomer):
            assert requests.get(f"{each.url}/api/anything", timeout=30).status_code == 200
    assert wait_until(lambda: send(newcomer, 1)).status_code == 201
    assert sends(mock) == {0: 1, 1: 1}


def test_a_redis_that_comes_back_empty_is_reported(redis, replica):
    server = redis()
    proxy = replica(server.url)
    assert wait_until(lambda: send(proxy, 0)).status_code == 201
    server.kill()
    redis(port=server.port)
    wait_until(lambda: proxy.logs(level="error", lost="everything"))
    assert wait_until(lambda: send(proxy, 1)).status_code == 201
    wait_until(lambda: proxy.metric("seawall_store_data_loss_timestamp_seconds"))


def test_the_store_key_is_required_and_checked(redis, replica, monkeypatch):
    monkeypatch.delenv("SEAWALL_STORE_KEY", raising=False)
    server = redis()
    with pytest.raises(RuntimeError, match="needs SEAWALL_STORE_KEY"):
        replica(server.url, env={})
    await_store(replica(server.url))
    other_key = {"SEAWALL_STORE_KEY": "cd" * 32}
    with pytest.raises(RuntimeError, match="encrypted under another key"):
        replica(server.url, env=other_key)
    neighbour = replica(server.url, env=other_key, prefix="other")
    assert wait_until(lambda: send(neighbour, 0)).status_code == 201


def test_a_newer_format_is_refused_and_left_alone(redis, replica):
    server = redis()
    with stalled(server):
        early = replica(server.url, prefix="early")
    server.cli("hset", META, "stamp", json.dumps({"format": 99}))
    with pytest.raises(RuntimeError, match="has format 99"):
        replica(server.url)
    assert server.cli("keys", "seawall:{store}:*") == META
    assert server.cli("hkeys", META) == "stamp"

    server.cli("hset", "early:{store}:meta", "stamp", json.dumps({"format": 99}))
    wait_until(lambda: "has format 99" in early.output)
    assert_refused(send(early, 0))


@pytest.mark.parametrize("flags", [(), ("--rename-command", "CONFIG", "")])
def test_a_policy_that_evicts_is_refused(redis, replica, flags):
    with pytest.raises(RuntimeError, match="maxmemory-policy is allkeys-lru"):
        replica(redis("--maxmemory-policy", "allkeys-lru", *flags).url)


@pytest.mark.parametrize(
    ("flags", "level", "appendonly", "appendfsync"),
    [
        (DURABLE, "info", "yes", "always"),
        (("--appendonly", "yes", "--maxmemory-policy", "volatile-lru"), "warn", "yes", "everysec"),
        ((), "warn", "no", "everysec"),
        ((*DURABLE, "--rename-command", "CONFIG", ""), "warn", "yes", "unknown"),
    ],
)
def test_persistence_is_reported(redis, replica, flags, level, appendonly, appendfsync):
    proxy = replica(redis(*flags).url)
    wait_until(lambda: proxy.logs(level=level, appendonly=appendonly, appendfsync=appendfsync))
    assert wait_until(lambda: send(proxy, 0)).status_code == 201


def test_a_restricted_user_works_and_its_password_is_never_shown(redis, replica, mock):
    server = redis()
    rules = ["on", f">{PASSWORD}", "~seawall:*", "&seawall:*", "+@all", "-@dangerous"]
    server.cli("acl", "setuser", "seawall", *rules)
    server.cli("config", "set", "requirepass", "another")
    address = f"127.0.0.1:{server.port}"
    proxy = replica(f"redis://seawall:{PASSWORD}@{address}/3")
    assert wait_until(lambda: send(proxy, 0, later=True)).status_code == 202
    wait_until(lambda: sends(mock))
    for credentials in ("", f":{PASSWORD}@", f"nobody:{PASSWORD}@"):
        with pytest.raises(RuntimeError, match="does not let seawall in") as refusal:
            replica(f"redis://{credentials}{address}")
        assert PASSWORD not in str(refusal.value)
    server.kill()
    await_store(proxy, up=False)
    assert PASSWORD not in proxy.output


def test_tls_with_a_private_authority_and_a_client_certificate(redis, replica, tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    port = free_port()
    files = ("--tls-ca-cert-file", ca, "--tls-cert-file", pem, "--tls-key-file", pem)
    redis("--tls-port", str(port), *files, "--requirepass", PASSWORD)
    url = f"rediss://:{PASSWORD}@127.0.0.1:{port}"
    client = {"cert_file": str(pem), "key_file": str(pem)}

    proxy = replica(url, tls={"ca_file": str(ca), **client})
    assert wait_until(lambda: send(proxy, 0)).status_code == 201
    distrustful = replica(url, tls=client)
    wait_until(lambda: "UnknownIssuer" in distrustful.output)
    assert_refused(send(distrustful, 1))


def test_redis_holds_nothing_readable(redis, replica, mock, tmp_path):
    proxy = replica(redis(*DURABLE, "--dir", str(tmp_path)).url)
    await_store(proxy)
    send(proxy, "private-1")
    send(proxy, "private-2", later=True)
    wait_until(lambda: len(sends(mock)) == 2)
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*.aof"))
    assert b"seawall:{store}:job:" in written
    assert b"private" not in written


def test_a_cluster_is_found_and_outlives_a_crash(cluster, replica, mock, keep):
    nodes = cluster(*DURABLE)
    proxies = [replica(node.url) for node in nodes]
    with Load(proxies) as load:
        load.await_more()
        for node in nodes[:2]:
            node.kill()
            await_store(proxies[0], up=False)
            flags = node.child.args[node.child.args.index("--cluster-enabled") :]
            keep(Redis(node.folder, flags, node.port)).await_ready()
            load.await_more()
    assert_each_was_sent_once(load, mock)
    assert all(node.cli("keys", "seawall:{k*}:key:*") for node in nodes)


def test_slots_move_under_load(cluster, replica, mock):
    nodes = cluster()
    proxies = [replica(node.url) for node in nodes[:2]]
    with Load(proxies) as load:
        for tag in ("{store}", "{k0}"):
            load.await_more()
            move_slot(nodes, nodes[0].cli("cluster", "keyslot", tag))
        load.await_more()
    assert_each_was_sent_once(load, mock)


def move_slot(nodes, slot):
    """As `redis-cli --cluster reshard` does, a few keys at a time."""
    source = next(node for node in nodes if node.cli("cluster", "countkeysinslot", slot) != "0")
    target = next(node for node in nodes if node is not source)
    source_id, target_id = (node.cli("cluster", "myid") for node in (source, target))
    target.cli("cluster", "setslot", slot, "importing", source_id)
    source.cli("cluster", "setslot", slot, "migrating", target_id)
    while keys := source.cli("cluster", "getkeysinslot", slot, "5").splitlines():
        source.cli("migrate", "127.0.0.1", str(target.port), "", "0", "30000", "keys", *keys)
    for node in (target, source):
        node.cli("cluster", "setslot", slot, "node", target_id)


@pytest.mark.parametrize(
    ("keyed", "later", "most"), [(True, False, 2), (False, True, 7), (True, True, 9)]
)
def test_commands_per_call(redis, replica, mock, keyed, later, most):
    """`pytest -s` prints the figures of docs/redis.md."""
    server, calls = redis(), 300
    proxy = replica(server.url)
    await_store(proxy)
    server.cli("config", "resetstat")
    started = time.monotonic()
    for n in range(calls):
        assert send(proxy, n, keyed=keyed, later=later).ok
    wait_until(lambda: len(sends(mock)) == calls)
    lines = server.cli("info", "commandstats").splitlines()[1:]
    stats = dict(line.split(":calls=") for line in lines)
    scripts = int(stats["cmdstat_evalsha"].split(",")[0])
    everything = sum(int(figures.split(",")[0]) for figures in stats.values())
    print(f"{scripts / calls:.2f} scripts and {everything / calls:.1f} commands in all per call")
    print(stats["cmdstat_evalsha"])
    upkeep = 25 * (time.monotonic() - started + 2)
    assert scripts <= most * calls + upkeep
