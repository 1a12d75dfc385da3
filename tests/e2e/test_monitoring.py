"""The shipped rules, Alertmanager example and dashboard, against a real seawall and Prometheus."""

import json
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import requests
import yaml

from harness import ROOT, Mock, Reply, event_stream, free_port, is_listening, wait_until

FILES = ROOT / "charts/seawall/files"
EXAMPLES = ROOT / "examples/monitoring"
MILLISECONDS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}


def hurried(file):
    """The file's text, with every minute made a second."""
    text = re.sub(
        r"\b(\d+)([smhd])\b",
        lambda match: f"{int(match[1]) * MILLISECONDS[match[2]] // 60}ms",
        file.read_text(),
    )
    return re.sub(r"(?<=_seconds < )\d+", lambda match: str(int(match[0]) / 60), text)


@contextmanager
def repeating(action):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.05):
            with suppress(requests.RequestException):
                action()

    with ThreadPoolExecutor(1) as pool:
        loop = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        loop.result()


class OnCall:
    """Alertmanager with the example's routes, and stand-ins for PagerDuty and Slack."""

    def __init__(self, folder, spawn, outside):
        outside.on("POST /pagerduty", Reply(202, {"status": "success"}))
        outside.on("POST /slack", Reply(200, body=b"ok"))
        (folder / "pagerduty-routing-key").write_text("routing-key")
        (folder / "slack-webhook").write_text(f"{outside.url}/slack")
        example = hurried(EXAMPLES / "alertmanager.yml")
        config = yaml.safe_load(example.replace("/etc/alertmanager/secrets", str(folder)))
        config["global"] = {"pagerduty_url": f"{outside.url}/pagerduty"}
        (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self._outside = outside
        spawn(
            "prometheus-alertmanager",
            f"--config.file={folder}/alertmanager.yml",
            f"--storage.path={folder}",
            f"--web.listen-address={self.address}",
            "--cluster.listen-address=",
        ).wait_for(lambda: is_listening(port), "Alertmanager")

    def _received(self, path):
        return [request.json for request in self._outside.requests if request.path == path]

    def pages(self, action="trigger"):
        """PagerDuty's events, by alert and upstream."""
        return {
            (event["payload"]["class"], event["payload"].get("component")): event
            for event in self._received("/pagerduty")
            if event["event_action"] == action
        }

    def chat(self):
        """Slack's messages, by alert."""
        messages = (message["attachments"][0] for message in self._received("/slack"))
        return {one["title"].split()[1]: one for one in messages if "firing" in one["title"]}


@pytest.fixture
def on_call(keep, spawn, tmp_path_factory):
    return OnCall(tmp_path_factory.mktemp("alertmanager"), spawn, keep(Mock()))


def test_an_outage_reaches_pagerduty_and_slack(mock, seawall, prometheus, on_call, keep, tmp_path):
    mock.on("GET /*", Reply(200))
    bad_key = {"name": "bad_key", "when": {"status": 401}, "class": "critical"}
    upstreams = {
        "crm": {**mock.upstream, "page": True, "breaker": {"open_for": "500ms"}},
        "sms": {**mock.upstream, "rules": [bad_key]},
    }
    proxy = seawall({"defaults": {"retry": "off"}, "upstreams": upstreams})
    (tmp_path / "rules.yaml").write_text(hurried(FILES / "rules.yaml"))
    server = prometheus(
        proxy.admin,
        rule_files=[str(tmp_path / "rules.yaml")],
        alerting={"alertmanagers": [{"static_configs": [{"targets": [on_call.address]}]}]},
    )
    keep(repeating(lambda: requests.get(f"{proxy.url}/crm/users", timeout=30)))
    keep(repeating(lambda: requests.get(f"{proxy.url}/sms/usage", timeout=30)))
    wait_until(lambda: server.query("job:seawall_replicas:count offset 15s"), "history", 90)
    # SeawallDown rightly fires while Prometheus takes its first seconds to find the target.
    assert {alert for alert, _ in on_call.pages()} <= {"SeawallDown"}
    assert not on_call.chat()

    mock.on("GET /users", Reply(503))
    mock.on("GET /balance", Reply(401))
    requests.get(f"{proxy.url}/sms/balance", timeout=30)
    outage = {("SeawallFailureRateHigh", "crm"), ("SeawallBreakerStuckOpen", "crm")}
    one_bad_answer = ("SeawallCriticalError", "sms")
    wait_until(lambda: on_call.pages().keys() >= {*outage, one_bad_answer}, "pages", 60)
    warnings = {"SeawallBreakerOpened", "SeawallNewErrorKind"}
    wait_until(lambda: on_call.chat().keys() >= warnings, "chat messages")

    page = on_call.pages()[one_bad_answer]
    assert page["routing_key"] == "routing-key"
    assert page["payload"]["summary"] == "sms needs a person: bad_key (seawall)"
    assert page["links"] == [{"href": "docs/alerts.md#seawallcriticalerror", "text": "Runbook"}]
    message = on_call.chat()["SeawallBreakerOpened"]
    assert "A breaker for crm opened" in message["text"]
    assert message["title_link"] == "docs/alerts.md#seawallbreakeropened"

    mock.on("GET /users", Reply(200))
    wait_until(lambda: on_call.pages("resolve").keys() >= outage, "the pages to resolve", 90)
    assert ("SeawallFailureRateHigh", "sms") not in on_call.pages()

    proxy.kill()
    down = f"{proxy.admin.removeprefix('http://')} does not answer scrapes"
    wait_until(lambda: down in json.dumps(list(on_call.pages().values())), "a page for seawall")


def dashboard_queries():
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    variables = {"$job": "seawall", "$upstream": ".+", "$__rate_interval": "1m", "$__range": "1h"}
    queries = [
        target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])
    ]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            queries.append(f'{series} and on ({label}) {{{label}!=""}}')
    return {re.sub(r"\$\w+", lambda match: variables[match[0]], query) for query in queries}


def rule_selectors():
    groups = yaml.safe_load((FILES / "rules.yaml").read_text())["groups"]
    expressions = " ".join(rule["expr"] for group in groups for rule in group["rules"])
    return set(re.findall(r"(?<![\w:])(?:seawall|process)_\w+(?:\{.*?\})?", expressions))


def test_every_dashboard_query_and_rule_selector_finds_data(mock, seawall, prometheus, keep):
    mock.on("* /ok", Reply(200))
    mock.on("* /down", Reply(503))
    mock.on("* /denied", Reply(401))
    mock.on("* /busy", Reply(429))
    mock.on("* /slow", lambda _: time.sleep(0.3) or Reply(200))
    mock.on("* /chat", Reply(200, {"usage": {"input": 5}}))
    token = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
    mock.on("* /v1/chat/completions", lambda _: event_stream([token, b"data: [DONE]\n\n"]))
    upstreams = {
        "crm": {
            "page": True,
            "queue": {},
            "retry": "off",
            "throttle": "off",
            "breaker": "off",
            "rules": [{"name": "bad_key", "when": {"status": 401}, "class": "critical"}],
        },
        "flaky": {"retry": {"base_delay": "1ms"}, "fallback": {"respond": {"status": 200}}},
        "limited": {"rate_limit": {"requests": "1/h"}},
        "model": {"usage": {"from": "json.usage", "input": "json.input"}},
        "narrow": {"concurrency": {"max": 1, "max_waiting": 0}},
        "openai": {"provider": "openai"},
        "either": {"pool": ["model", "narrow"]},
        "watched": {"mode": "observe"},
    }
    upstreams = {name: mock.upstream | keys for name, keys in upstreams.items()}
    proxy = seawall({"limits": {"memory": "1GiB"}, "upstreams": upstreams})
    server = prometheus(proxy.admin)

    def get(path, timeout=30):
        requests.get(f"{proxy.url}/{path}", timeout=timeout)

    def a_little_of_everything():
        for path in ["crm/ok", "crm/down", "crm/denied", "crm/busy", "flaky/down", "limited/ok"]:
            get(path)
        requests.post(f"{proxy.url}/crm/denied", headers={"prefer": "respond-async"}, timeout=30)
        get("model/chat")
        chat = {"model": "m", "stream": True}
        requests.post(f"{proxy.url}/openai/v1/chat/completions", json=chat, timeout=30)
        get("narrow/ok")
        get("crm/slow", timeout=0.05)

    keep(repeating(a_little_of_everything))
    keep(repeating(lambda: get("narrow/slow")))

    missing = dashboard_queries() | rule_selectors()
    assert len(missing) > 35
    # Absent until Redis loses data. test_redis_store.py makes it do so, and reads this name.
    missing.remove("seawall_store_data_loss_timestamp_seconds")

    def all_found():
        missing.difference_update([query for query in missing if has_a_number(server.query(query))])
        return not missing

    with suppress(TimeoutError):
        wait_until(all_found, timeout=60)
    assert missing == set()


def test_the_dashboards_panels_have_their_own_ids_and_fill_the_grid():
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        (y, x)
        for box in (panel["gridPos"] for panel in panels)
        for y in range(box["y"], box["y"] + box["h"])
        for x in range(box["x"], box["x"] + box["w"])
    ]
    assert sorted(cells) == [divmod(cell, 24) for cell in range(len(cells))]


def has_a_number(series):
    return any(one["value"][1] != "NaN" for one in series)


def test_the_example_configuration_is_valid():
    subprocess.run(["promtool", "check", "config", EXAMPLES / "prometheus.yml"], check=True)
    subprocess.run(["amtool", "check-config", EXAMPLES / "alertmanager.yml"], check=True)
