"""Slack's SDKs and Octokit, whose own retries no header switches off, post once."""

import time
from dataclasses import dataclass

import pytest

from harness import Reply, free_port


@dataclass(frozen=True)
class Poster:
    language: str
    preset: str
    endpoint: str
    success: Reply
    refusal: Reply
    #: What the SDK raises for the refusal, and for one of seawall's own errors.
    errors: tuple[str, str]
    #: The preset's `timeout.attempt`, in seconds.
    attempt: int


SLACK = (
    "slack",
    "POST /api/chat.postMessage",
    Reply(200, {"ok": True, "ts": "ok"}),
    Reply(200, {"ok": False, "error": "too_long"}),
)
POSTERS = [
    Poster("node", *SLACK, ("WebAPIPlatformError", "WebAPIHTTPError"), 25),
    Poster("python", *SLACK, ("SlackApiError", "SlackApiError"), 25),
    Poster(
        "node",
        "github",
        "POST /repos/acme/app/issues",
        Reply(201, {"node_id": "ok"}),
        Reply(422, {"message": "too_long"}),
        ("RequestError", "RequestError"),
        30,
    ),
]


@pytest.fixture(params=POSTERS, ids=lambda poster: f"{poster.preset}-{poster.language}")
def poster(request):
    return request.param


@pytest.fixture
def post(request, poster):
    sdk = request.getfixturevalue(poster.language)
    return lambda proxy: sdk.call(poster.preset, proxy.url, text="Ahoy")


def test_a_post_succeeds(poster, post, through, tls_mock):
    tls_mock.on(poster.endpoint, poster.success)

    assert post(through(poster.preset)).value == ["ok"]

    [request] = tls_mock.requests
    assert b"Ahoy" in request.body
    assert request.headers["authorization"].endswith(" test-key")


def test_a_refusal_is_sent_once_and_raised_as_the_providers(poster, post, through, tls_mock):
    tls_mock.on(poster.endpoint, poster.refusal)

    outcome = post(through(poster.preset))

    assert outcome.error == poster.errors[0]
    assert "too_long" in outcome.message
    assert len(tls_mock.requests) == 1


def test_seawalls_own_error_has_its_code(poster, post, through):
    nowhere = f"https://127.0.0.1:{free_port()}"

    outcome = post(through(poster.preset, url=nowhere, retry="off", breaker="off"))

    assert (outcome.error, outcome.code) == (poster.errors[1], "upstream_unreachable")


def test_a_slow_answer_gives_one_post(poster, post, through, tls_mock):
    def slowly(_):
        time.sleep(poster.attempt + 1)
        return poster.success

    tls_mock.on(poster.endpoint, slowly, poster.success)

    assert post(through(poster.preset)).value == ["ok"]
    assert len(tls_mock.requests) == 1


def test_a_lost_reply_gives_one_post_however_it_is_retried(poster, post, through, tls_mock):
    tls_mock.on(poster.endpoint, Reply(hang_up=True), poster.success)
    proxy = through(poster.preset)

    # The Node SDKs retry by themselves. Python's leaves a 502 to the app.
    outcomes = [post(proxy) for _ in range(2 if poster.language == "python" else 1)]

    assert [request.method for request in tls_mock.requests].count("POST") == 1
    assert {(it.error, it.code) for it in outcomes} == {(poster.errors[1], "outcome_unknown")}
    assert proxy.metric("seawall_requests_total") > 1, "nothing was retried"
