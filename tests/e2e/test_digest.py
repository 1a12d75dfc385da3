"""`seawall digest` against a real Prometheus."""

import json
import os
import subprocess
import time

import pytest
import requests

from harness import Prometheus, Reply, wait_until
from harness.seawall import seawall_binary

HOURS_IN_A_WEEK = 168
SECRET_PATH = "/services/T0/B0/hunter2"

#: Calls an hour by upstream, route, class and rule: in the week before, and in this one.
RATES = {
    ("sms", "messages", "success", "none"): (99, 90),
    ("sms", "messages", "transient", "status_503"): (1, 10),
    ("llm", "chat", "success", "none"): (100, 190),
    ("llm", "chat", "throttled", "rate_limit"): (20, 8),
    ("llm", "chat", "critical", "<!channel>\x1b"): (0, 2),
    ("pay", "charges", "success", "none"): (80, 149),
    ("pay", "charges", "business", "declined"): (50, 50),
    ("pay", "charges", "transient", "timeout"): (0, 1),
}


def digest(url, *arguments, **env):
    command = [seawall_binary(), "digest", "--prometheus", url, *arguments]
    environment = {**os.environ, **env}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def two_weeks_of_samples(now):
    """Hourly, from a process that had counted for long before Prometheus first saw it."""
    hours = range(-2 * HOURS_IN_A_WEEK + 1, 1)
    target = 'job="seawall",instance="a"'
    for hour in hours:
        yield f"process_start_time_seconds{{{target}}} 1000 {now + 3600 * hour}"
    for name in "requests", "attempts":
        for (upstream, route, class_, rule), (before, lately) in RATES.items():
            labels = f'{target},upstream="{upstream}",route="{route}",class="{class_}"'
            labels += f',rule="{rule}"' if name == "attempts" else ""
            total = 1_000_000
            for hour in hours:
                total += lately if hour > -HOURS_IN_A_WEEK else before
                yield f"seawall_{name}_total{{{labels}}} {total} {now + 3600 * hour}"
    yield "# EOF\n"


@pytest.fixture(scope="module")
def two_weeks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "samples").write_text("\n".join(two_weeks_of_samples(int(time.time()) - 60)))
    backfill = ["tsdb", "create-blocks-from", "--max-block-duration=1000h", "openmetrics"]
    subprocess.run(["promtool", *backfill, "samples", "data"], cwd=folder, check=True)
    with Prometheus([], folder, {}) as server:
        yield server.await_ready().url


def test_it_ranks_errors_and_routes_and_compares_the_weeks(two_weeks):
    figures = json.loads(digest(two_weeks, "--json").stdout)
    per_hour = {
        week: [figures[week][name] / HOURS_IN_A_WEEK for name in ("calls", "failed")]
        for week in ("this_week", "week_before")
    }
    assert per_hour["this_week"] == pytest.approx([500, 21], rel=0.01)
    assert per_hour["week_before"] == pytest.approx([350, 21], rel=0.01)
    rules = [error["rule"] for error in figures["top_errors"]]
    assert rules == ["declined", "status_503", "rate_limit", "<!channel>\x1b", "timeout"]
    assert [route["route"] for route in figures["top_routes"]] == ["messages", "chat", "charges"]

    text = digest(two_weeks).stdout
    assert "84,000 calls, up 43%" in text
    assert "2. sms status_503 (transient): 1,680, up 900%" in text
    assert "1. sms messages: 10% of 16,800 calls, against 1.0%" in text
    assert "\x1b" not in text


def test_a_selector_narrows_it_and_no_data_is_an_error(two_weeks):
    figures = json.loads(digest(two_weeks, "--json", "--selector", 'upstream="pay"').stdout)
    assert [error["rule"] for error in figures["top_errors"]] == ["declined", "timeout"]
    for selector, words in [('job="other"', "Does it scrape"), ("job=", "refused a query")]:
        result = digest(two_weeks, "--selector", selector)
        assert (result.returncode, result.stdout) == (1, "")
        assert words in result.stderr


def test_slack_gets_labels_as_plain_text(two_weeks, tls_mock):
    tls_mock.on(f"POST {SECRET_PATH}", Reply(body=b"ok"))
    trust = tls_mock.upstream["tls"]["ca_file"]
    result = digest(
        two_weeks, SEAWALL_SLACK_WEBHOOK=tls_mock.url + SECRET_PATH, SSL_CERT_FILE=trust
    )
    assert result.returncode == 0, result.stderr

    [post] = tls_mock.requests
    [errors] = [block["text"] for block in post.json["blocks"] if "declined" in str(block)]
    assert errors["type"] == "plain_text"
    assert "&lt;!channel&gt;" in errors["text"]
    assert b"<" not in post.body


@pytest.mark.parametrize("reply", [Reply(404, body=SECRET_PATH.encode()), Reply(hang_up=True)])
def test_a_failed_post_is_an_error_that_keeps_the_webhook_secret(two_weeks, mock, reply):
    mock.on("POST /*", reply)
    result = digest(two_weeks, "--slack-webhook", mock.url + SECRET_PATH)
    assert result.returncode == 1
    assert "Slack" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr


def test_an_error_that_happened_once_is_counted(mock, seawall, prometheus):
    mock.on("POST /*", Reply(500), Reply())
    proxy = seawall({"upstreams": {"crm": mock.upstream}})
    for _ in range(4):
        requests.post(f"{proxy.url}/crm/users")
    server = prometheus(proxy.admin)
    wait_until(lambda: server.query("seawall_attempts_total"), "a scrape")

    text = digest(server.url).stdout
    assert "1 failed, or 25%" in text
    assert "1. crm status_500 (transient): 1, none the week before" in text
    assert "1. crm default: 25% of 4 calls\n" in text
