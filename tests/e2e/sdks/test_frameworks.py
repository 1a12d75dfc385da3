"""The AI SDK, LangChain, the OpenAI Agents SDK and Google's SDKs, each on its own terms."""

import time
from dataclasses import dataclass
from functools import partial

import pytest

from harness import Reply, event_stream, free_port

from .llm_apis import CHAT, GEMINI, MESSAGES, RESPONSES, Api

QUICK = {"retry": {"base_delay": "10ms"}}


@dataclass(frozen=True)
class Client:
    language: str
    call: str
    api: Api
    #: How often it tries again by itself, whatever it is told.
    retries: int = 0

    def __str__(self):
        return f"{self.language}-{self.call.replace(' ', '_')}"


AI_SDK = [
    Client("node", "ai-sdk chat", CHAT, retries=2),
    Client("node", "ai-sdk responses", RESPONSES, retries=2),
    Client("node", "ai-sdk anthropic", MESSAGES, retries=2),
    Client("node", "ai-sdk gemini", GEMINI, retries=2),
]
CLIENTS = [
    *AI_SDK,
    Client("node", "genai", GEMINI),
    Client("python", "genai", GEMINI),
    Client("python", "langchain", CHAT),
    Client("python", "agents", RESPONSES),
]


@pytest.fixture(params=CLIENTS, ids=str)
def client(request):
    return request.param


@pytest.fixture
def api(client):
    return client.api


@pytest.fixture
def sdk(request, client):
    return request.getfixturevalue(client.language)


@pytest.fixture
def call(sdk, client):
    return partial(sdk.call, client.call)


@pytest.fixture
def call_stream(sdk, client):
    return partial(sdk.call, f"{client.call} stream")


def failure(status, message):
    error = {"type": "api_error", "code": status, "status": "UNAVAILABLE", "message": message}
    return Reply(status, {"type": "error", "error": error}, headers={"retry-after-ms": "20"})


def test_success_after_a_failure_that_is_never_seen(api, call, call_stream, through, tls_mock):
    proxy = through(api.provider, **QUICK)
    tls_mock.on(api.endpoint, failure(503, "Back soon."), Reply(200, api.whole))
    assert call(proxy.url).value == ["high tide"]

    tls_mock.on(
        api.endpoint,
        event_stream([api.preamble, api.overload]),
        event_stream([api.preamble, api.start, api.rest]),
    )
    assert call_stream(proxy.url).value == ["high", " tide"]
    assert len(tls_mock.requests) == 4
    assert proxy.metric("seawall_requests_total") == 2


def test_a_cut_stream_raises(api, call_stream, through, tls_mock):
    proxy = through(api.provider)
    for hang_up in (False, True):
        tls_mock.on(api.endpoint, event_stream([api.preamble, api.start], hang_up=hang_up))

        outcome = call_stream(proxy.url)

        assert outcome.pieces == ["high"], outcome
        assert "the answer is incomplete" in outcome.message
        assert len(outcome.message) < 500, "it is no complaint about the event's form"
    assert len(tls_mock.requests) == 2


@pytest.mark.parametrize("client", AI_SDK, ids=str)
def test_a_broken_connection_raises_with_no_error_handler(sdk, client, api, through, tls_mock):
    tls_mock.on(api.endpoint, event_stream([api.preamble, api.start], hang_up=True))

    outcome = sdk.call(f"{client.call} stream with no handler", through(api.provider).url)

    assert outcome.pieces == ["high"]
    assert outcome.error


@pytest.mark.parametrize("status", [500, 429])
def test_a_lasting_failure_costs_one_send_for_each_of_the_clients_retries(
    client, api, call, through, tls_mock, status
):
    tls_mock.on(api.endpoint, failure(status, "Back soon."))

    outcome = call(through(api.provider, **QUICK).url)

    assert "Back soon." in outcome.message
    assert len(tls_mock.requests) == 3 + client.retries


def test_a_call_that_fails_after_its_head_has_gone(api, call_stream, through, tls_mock):
    def stall():
        yield api.preamble
        time.sleep(1.3)

    tls_mock.on(api.endpoint, event_stream(stall(), hang_up=True), failure(400, "Too long."))
    # The head goes within the time of an attempt.
    proxy = through(api.provider, timeout={"attempt": "1s"}, **QUICK)

    outcome = call_stream(proxy.url)

    assert outcome.pieces == []
    assert "Too long." in outcome.message
    assert len(outcome.message) < 500


def test_one_of_seawalls_own_errors(client, api, call_stream, seawall):
    nowhere = {"provider": api.provider, "url": f"http://127.0.0.1:{free_port()}", **QUICK}

    outcome = call_stream(seawall({"upstreams": {api.provider: nowhere}}).url)

    if client.call == "ai-sdk gemini":  # It reads no message beside a code that is a word.
        assert (outcome.message, outcome.code) == ("Bad Gateway", "upstream_unreachable")
    else:
        assert "could not be reached" in outcome.message, outcome
