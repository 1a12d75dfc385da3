"""examples/node/bullmq-worker.ts, on real BullMQ and Redis. Its jobs allow three attempts."""

import json
import subprocess
import time

import pytest

from harness import ROOT, Reply

from . import NODE
from .providers import TWILIO, UNAVAILABLE


@pytest.fixture
def proxy(through):
    # With one attempt, every retry that the mock sees is the queue's.
    return through("twilio", retry={"attempts": 1})


@pytest.fixture
def run_job(redis, spawn, proxy):
    """Starts the worker. The function given adds or reruns the job, and says how it ended."""
    queue = redis()
    settings = {
        "SEAWALL_URL": proxy.url,
        "REDIS_URL": queue.url,
        "TWILIO_ACCOUNT_SID": "AC123",
        "TWILIO_AUTH_TOKEN": "test-key",
    }
    spawn(*NODE, ROOT / "examples/node/bullmq-worker.ts", env=settings)

    def run(action="add"):
        command = [*NODE, ROOT / "tests/e2e/sdks/queue.ts", queue.url, action]
        return json.loads(subprocess.check_output(command, timeout=90))

    return run


def test_a_job_that_runs_twice_sends_one_text(run_job, tls_mock):
    tls_mock.on(TWILIO.endpoint, TWILIO.success, Reply(201, {"sid": "a duplicate"}))

    first, second = run_job(), run_job("rerun")

    assert (first["sid"], second["sid"], second["runs"]) == ("ok", "ok", 2)
    [text] = tls_mock.requests
    assert text.form["Body"] == "Shipped"


def test_an_invalid_number_is_tried_once(run_job, tls_mock):
    tls_mock.on(TWILIO.endpoint, TWILIO.refusal)

    job = run_job()

    assert (job["state"], job["runs"]) == ("failed", 1)
    assert "21211" in job["reason"]
    assert len(tls_mock.requests) == 1


def test_an_unknown_outcome_ends_the_job_and_a_rerun_sends_nothing(run_job, tls_mock):
    tls_mock.on(TWILIO.endpoint, Reply(hang_up=True), TWILIO.success)

    for runs, action in enumerate(["add", "rerun"], start=1):
        job = run_job(action)
        assert (job["state"], job["runs"]) == ("failed", runs)
        assert "may have been sent" in job["reason"]
    assert [request.method for request in tls_mock.requests] == ["POST", "GET"]


def test_the_jobs_id_finds_its_unknown_outcome_and_frees_its_key(run_job, proxy, tls_mock):
    tls_mock.on(TWILIO.endpoint, Reply(hang_up=True), TWILIO.success)
    assert "seawall unknown show texts/order-1042-shipped" in run_job()["reason"]

    assert "Shipped" in proxy.cli("unknown", "show", "texts/order-1042-shipped").stdout
    assert proxy.cli("forget", "twilio", "--key", "order-1042-shipped").returncode == 0
    assert run_job("rerun")["sid"] == "ok"


def test_a_text_that_was_not_sent_is_tried_again(run_job, tls_mock):
    tls_mock.on(TWILIO.endpoint, UNAVAILABLE, TWILIO.success)

    job = run_job()

    assert (job["sid"], job["runs"]) == ("ok", 2)


def test_retry_after_delays_the_job_and_uses_up_no_attempt(run_job, tls_mock):
    sent_at = []

    def busy_three_times(_):
        sent_at.append(time.monotonic())
        busy = Reply(503, UNAVAILABLE.json, {"retry-after": "1"})
        return busy if len(sent_at) <= 3 else TWILIO.success

    tls_mock.on(TWILIO.endpoint, busy_three_times)

    job = run_job()

    assert (job["sid"], job["runs"]) == ("ok", 4)
    assert sent_at[-1] - sent_at[0] >= 2.9
