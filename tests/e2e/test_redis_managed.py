"""What managed services ask of scripts: no key that is not declared, and no TIME or INFO."""

import re

from harness import Reply, wait_until
from test_redis_store import KEY, await_store, dead_letters, send, sends

RESTRICTED = ("--user", "default", "on", "nopass", "~*", "&*", "+@all", "-time", "-info", "-config")


def keys_touched_by_scripts(monitored):
    """Each key in the output of MONITOR, and whether its script had declared it."""
    declared = []
    for client, words in re.findall(r"^[\d.]+ \[\d+ (\S+)\] (.+)\n", monitored, re.MULTILINE):
        command, *arguments = re.findall(r'"((?:[^"\\]|\\.)*)"', words)
        if client == "lua":
            keys = arguments if command in {"DEL", "UNLINK", "EXISTS"} else arguments[:1]
            yield from ((key, key in declared) for key in keys)
        elif command.startswith("EVAL"):
            declared = arguments[2 : 2 + int(arguments[1])]


def test_the_store_its_repair_and_the_fleet_keep_to_that(redis, seawall, spawn, mock):
    mock.on("POST /*", lambda request: Reply(400 if request.json["n"] == 2 else 201))
    server = redis(*RESTRICTED)
    monitor = spawn("redis-cli", "-p", str(server.port), "monitor")
    monitor.wait_for(lambda: "OK" in monitor.output, "MONITOR")
    api = {"idempotency": {"handled_by": "seawall"}, "queue": {}, "rate_limit": {"requests": "9/s"}}
    policy = {"store": {"redis": server.url}, "upstreams": {"api": mock.upstream | api}}
    first, second = seawall(policy, KEY), seawall(policy, KEY)
    for proxy in (first, second):
        await_store(proxy)
        wait_until(lambda proxy=proxy: proxy.metric("seawall_fleet_replicas") == 2)

    def each_call(proxy):
        return [wait_until(lambda n=n: send(proxy, n, later=n > 0)) for n in (0, 1)]

    each_call(first)
    assert send(first, 2, later=True).status_code == 202
    wait_until(lambda: dead_letters(second) and len(sends(mock)) == 3)
    server.cli("flushall")
    wait_until(lambda: server.cli("exists", "seawall:{store}:dead-counts") == "1", "the repair")
    assert {answer.headers["seawall-source"] for answer in each_call(second)} == {"replay"}
    assert sends(mock) == {0: 1, 1: 1, 2: 1}

    touched = set(keys_touched_by_scripts(monitor.output))
    assert {key for key, was_declared in touched if not was_declared} == set()
    kinds = {key.split(":")[2] for key, _ in touched}
    assert kinds >= {"key", "job", "letters", "held", "limit", "replicas", "switches"}
