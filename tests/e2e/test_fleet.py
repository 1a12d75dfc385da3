"""Replicas that share a Redis: limits, pauses, remembered refusals, breakers and the kill switch.

Bounds here are wide enough for a busy machine. `benches/fleet.py` measures the figures.
"""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness import Reply, free_port, wait_until

KEY = {"SEAWALL_STORE_KEY": "5e" * 32}
ONE_ATTEMPT = {"retry": {"attempts": 1}}
NO_WAITING = {"throttle": {"max_wait": "1ms"}}


@pytest.fixture
def server(redis):
    return redis()


@pytest.fixture
def fleet(seawall, server, mock):
    mock.on("* /*", Reply(200))

    def start(count, **upstream):
        policy = {"store": {"redis": server.url}, "workers": 1}
        policy["upstreams"] = {"api": {**mock.upstream, **upstream}}
        replicas = [seawall(policy, KEY) for _ in range(count)]
        await_subscribers(server, count)
        for replica in replicas:
            await_metric(replica, "seawall_fleet_replicas", count)
        return replicas

    return start


def await_subscribers(server, count):
    wait_until(lambda: int(server.cli("pubsub", "numsub", "seawall:news").split()[1]) >= count)


def await_metric(replica, name, least, **labels):
    wait_until(lambda: replica.metric(name, **labels) >= least, name)


def get(replica, path="/x", **headers):
    return requests.get(f"{replica.url}/api{path}", headers=headers, timeout=60)


def remembered(replica):
    status = requests.get(f"{replica.admin}/api/status", timeout=30).json()
    return status["upstreams"][0]["remembered"]


def is_off(replica):
    return get(replica).status_code == 503


def commands(server):
    stats = (line.split(",")[0] for line in server.cli("info", "commandstats").splitlines()[1:])
    calls = dict(stat.split(":calls=") for stat in stats)
    return sum(int(calls.get(f"cmdstat_{name}", 0)) for name in ("eval", "evalsha", "publish"))


def timed_calls(replicas, each):
    """Every call must pass. Gives the seconds that they took in all."""
    began = time.monotonic()
    with ThreadPoolExecutor(30) as pool:
        assert {answer.status_code for answer in pool.map(get, replicas * each)} == {200}
    return time.monotonic() - began


def test_three_replicas_keep_to_one_limit(fleet):
    replicas = fleet(3, rate_limit={"requests": "10/s"})
    # Ten go at once. On its own limit, each replica would be done in a second.
    assert timed_calls(replicas, 20) > 4


def test_one_busy_replica_may_use_the_whole_limit(fleet):
    replicas = fleet(5, rate_limit={"requests": "20/s", "burst": 5})
    for busy in replicas[:2]:
        # At a fifth of the limit, this would take 15 seconds.
        assert 2 < timed_calls([busy], 65) < 11


def test_a_scarce_limit_is_counted_across_replicas_and_by_scope(fleet):
    replicas = fleet(3, rate_limit={"requests": "2/h", "per": ["query.to"]}, **NO_WAITING)
    for number in ("15550101", "15550102"):
        statuses = [get(replica, f"/x?to={number}").status_code for replica in replicas * 2]
        assert statuses == [200, 200, 429, 429, 429, 429]


def test_an_observing_replica_takes_nothing_from_the_fleet(fleet, seawall, server, mock):
    busy = {"name": "busy", "when": {"status": 429}, "class": "throttled", "pause": ["credential"]}
    gone = {"name": "gone", "when": {"status": 410}, "class": "permanent"}
    rules = [busy, {**gone, "remember": {"for": "1h", "by": []}}]
    settings = {"rate_limit": {"requests": "4/h"}, "rules": rules, **NO_WAITING}
    [enforcing] = fleet(1, **settings)
    policy = {"mode": "observe", "store": {"redis": server.url}}
    observing = seawall({**policy, "upstreams": {"api": {**mock.upstream, **settings}}}, KEY)
    await_subscribers(server, 2)

    mock.on("* /*", Reply(410), Reply(429, headers={"retry-after": "600"}), Reply(200))
    statuses = [get(observing, path).status_code for path in ["/x", *["/y"] * 5]]
    assert statuses == [410, 429, 200, 200, 200, 200]
    assert [get(enforcing).status_code for _ in range(5)] == [200, 200, 200, 200, 429]
    assert (remembered(enforcing), enforcing.metric("seawall_paused")) == (0, 0)


def test_a_replica_scope_is_not_shared(fleet):
    replicas = fleet(2, rate_limit={"requests": "1/h", "scope": "replica"})
    assert [get(replica).status_code for replica in replicas * 2] == [200, 200, 429, 429]


def test_healthy_calls_need_few_commands_and_no_answer(fleet, server):
    replicas = fleet(2, rate_limit={"requests": "10000/s"})
    before = commands(server)
    took = timed_calls(replicas, 200)
    assert commands(server) - before < 40 + 20 * took

    server.child.send_signal(signal.SIGSTOP)
    timed_calls(replicas, 50)


def test_calls_outlive_redis_at_their_share_and_sharing_resumes(fleet, server, redis):
    replicas = fleet(3, rate_limit={"requests": "30/s", "burst": 6})
    with ThreadPoolExecutor() as pool:
        load = pool.submit(timed_calls, replicas, 50)
        await_metric(replicas[0], "seawall_attempts_total", 10)
        server.kill()
        assert load.result() > 3
    assert [replica.metric("seawall_fleet_up") for replica in replicas] == [0, 0, 0]

    redis(port=server.port)
    for replica in replicas:
        await_metric(replica, "seawall_fleet_up", 1)
    assert timed_calls(replicas, 30) > 2


def test_a_run_of_throttles_pauses_its_credential_on_every_replica(fleet, mock):
    first, second = fleet(2, **ONE_ATTEMPT)
    mock.on("GET /x", Reply(429))

    def is_paused_on_the_other():
        assert get(first, authorization="a").status_code == 429
        return second.metric("seawall_paused") == 1

    wait_until(is_paused_on_the_other)


def test_a_narrow_pause_stays_narrow(fleet, mock):
    rule = {"name": "busy", "when": {"status": 429}, "class": "throttled", "pause": ["query.from"]}
    first, second = fleet(2, rules=[rule], **ONE_ATTEMPT)
    mock.on("GET /x", Reply(429, headers={"retry-after": "25"}), Reply(200))
    get(first, "/x?from=a")
    await_metric(second, "seawall_paused", 1)

    impatient = {"seawall-timeout": "5s"}
    assert get(second, "/x?from=a", **impatient).status_code == 429
    assert get(second, "/x?from=b", **impatient).status_code == 200


def remembering(**remember):
    rule = {"name": "gone", "when": {"status": 410}, "class": "permanent"}
    return {"rules": [{**rule, "remember": {"for": "1h", **remember}}]}


def test_a_refusal_is_remembered_and_forgotten_everywhere_and_redis_sees_none_of_it(
    fleet, mock, server, spawn
):
    first, second = fleet(2, **remembering())
    monitor = spawn("redis-cli", "-p", str(server.port), "monitor")
    monitor.wait_for(lambda: "OK" in monitor.output, "the monitor")
    mock.on("GET /x", Reply(410, {"why": "marker"}, {"x-note": "marker"}), Reply(200))
    get(first)
    wait_until(lambda: remembered(second))

    again = get(second)
    assert (again.headers["seawall-source"], again.json()) == ("memory", {"why": "marker"})
    monitor.wait_for(lambda: "PUBLISH" in monitor.output, "the news")
    assert "marker" not in monitor.output

    assert second.cli("forget").returncode == 0
    wait_until(lambda: not remembered(first))
    assert get(first).status_code == 200


def test_a_success_on_one_replica_clears_a_refusal_on_all(fleet, mock):
    first, second = fleet(2, **remembering())

    def succeed_after_the_refusal_is_known(_request):
        get(first)
        wait_until(lambda: remembered(second))
        return Reply(200)

    mock.on("GET /x", succeed_after_the_refusal_is_known, Reply(410))
    assert get(second).status_code == 200
    wait_until(lambda: not remembered(first))


def test_an_open_breaker_elsewhere_only_makes_a_replica_quicker_to_open(fleet, mock):
    apart = {"name": "slow", "match": "GET /slow", "breaker": "off"}
    busy = {"name": "busy", "when": {"status": 429}, "class": "throttled", "pause": ["path"]}
    broken, healthy, failing = fleet(3, routes=[apart], rules=[busy], **ONE_ATTEMPT)
    get(healthy), get(failing)
    mock.on("GET /down", Reply(503))
    for _ in range(5):
        get(broken, "/down")
    assert broken.metric("seawall_breaker_opened_total") == 1
    # News keeps its order, so once this pause has arrived, the opening has.
    mock.on("GET /slow", Reply(429, headers={"retry-after": "25"}))
    get(broken, "/slow", authorization="other")
    for replica in (healthy, failing):
        await_metric(replica, "seawall_paused", 1)

    assert get(healthy).status_code == 200
    for replica in (healthy, failing) * 2:
        get(replica, "/down")
    assert [it.metric("seawall_breaker_opened_total") for it in (healthy, failing)] == [0, 1]


def test_the_kill_switch_reaches_every_replica_even_a_later_one(fleet):
    first, second = fleet(2)
    assert "The fleet sends nothing" in first.cli("breaker", "open", "api").stdout
    wait_until(lambda: is_off(second))
    (later,) = fleet(1)
    assert is_off(later)

    later.cli("breaker", "auto", "api")
    wait_until(lambda: not is_off(first) and not is_off(second))


def test_the_kill_switch_survives_an_outage_that_loses_all_data(fleet, server, redis):
    first, second = fleet(2)
    server.kill()
    assert "Redis is away" in first.cli("breaker", "open", "api").stdout
    assert (is_off(first), is_off(second)) == (True, False)

    restarted = redis(port=server.port)
    wait_until(lambda: is_off(second))
    restarted.cli("del", "seawall:{fleet}:switches")
    wait_until(lambda: "open" in restarted.cli("get", "seawall:{fleet}:switches"))


def test_limits_and_news_work_on_a_cluster(seawall, redis, mock):
    addresses = ("--cluster-announce-ip", "127.0.0.1", "--cluster-port", str(free_port()))
    node = redis("--cluster-enabled", "yes", *addresses)
    node.cli("cluster", "addslotsrange", "0", "16383")
    wait_until(lambda: "cluster_state:ok" in node.cli("cluster", "info"))
    mock.on("GET /x", Reply(200))
    upstream = {**mock.upstream, "rate_limit": {"requests": "1/h"}}
    policy = {"store": {"redis": node.url}, "upstreams": {"api": upstream}}
    first, second = seawall(policy, KEY), seawall(policy, KEY)
    await_metric(first, "seawall_fleet_replicas", 2)
    assert [get(replica).status_code for replica in (second, first)] == [200, 429]

    first.cli("breaker", "open", "api")
    wait_until(lambda: is_off(second))


def test_a_verdict_on_one_replica_lifts_the_hold_and_clears_the_list_on_all(fleet, mock):
    first, second = fleet(2, hold_repeats="10m")
    mock.on("POST /*", Reply(hang_up=True), Reply(201))

    def send(replica):
        headers = {"x-correlation-id": "lost"}
        return requests.post(f"{replica.url}/api/send", "Hi", headers=headers).status_code

    assert send(first) == 502
    await_metric(second, "seawall_unknown_outcomes", 1)
    assert send(first) == 502
    assert second.cli("unknown", "resolve", "lost", "--did-not-happen").returncode == 0
    wait_until(lambda: send(first) == 201, "the hold to be lifted")
    wait_until(lambda: first.metric("seawall_unknown_outcomes") == 0, "a recount")
    assert len(mock.requests) == 2


def test_a_lost_text_is_not_given_the_record_of_another_replicas_twin(fleet, mock):
    texts = []

    def create(request):
        fate = request.headers["x-fate"]
        text = {"sid": f"SM{len(texts)}", "to": "+1", "body": request.form["Body"]}
        if fate != "dropped":
            texts.append({**text, "date_created": time.time() + 1})
        return Reply(201, text) if fate == "answered" else Reply(hang_up=True)

    def send(replica, body, fate):
        url = f"{replica.url}/api/2010-04-01/Accounts/AC1/Messages.json"
        return requests.post(url, {"To": "+1", "Body": body}, headers={"x-fate": fate}, timeout=60)

    first, second = fleet(2, provider="twilio", settle={"wait": "4s"})
    mock.on("POST /*", create)
    mock.on("GET /*", lambda _: Reply(200, {"messages": texts}))

    send(first, "Twice", "answered")
    assert send(second, "Twice", "lost").json()["sid"] == "SM1"
    send(first, "Once", "answered")
    assert send(second, "Once", "dropped").headers["seawall-outcome"] == "unknown"
