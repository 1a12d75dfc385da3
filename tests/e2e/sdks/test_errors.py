"""Failures, the provider's and seawall's own, reach the app as typed and readable errors."""

import pytest

from harness import Reply, free_port

from .providers import ANTHROPIC, OPENAI, POSTMARK, TWILIO, UNAVAILABLE

llm_providers = pytest.mark.parametrize("provider", [OPENAI, ANTHROPIC], ids=lambda p: p.name)

QUICK_TO_OPEN = {"retry": {"attempts": 1}, "breaker": {"failures": 1, "open_for": "10m"}}

#: seawall's own errors: the status, and words from the message.
OWN_ERRORS = {
    "circuit_open": (503, "is failing"),
    "outcome_unknown": (502, "may or may not"),
    "rate_limited": (429, "rate limit"),
    "unknown_upstream": (404, "No upstream"),
    "upstream_unreachable": (502, "could not be reached"),
}


def assert_own_error(outcome, sdk, provider, code):
    status, words = OWN_ERRORS[code]
    assert outcome.error == provider.error_for(status, sdk), outcome
    assert words in outcome.message
    if provider in (TWILIO, POSTMARK):
        assert outcome.code > 100_000, "a number clear of the provider's own"
    else:
        assert outcome.code == code


def test_a_refusal_is_sent_once_and_raised_as_the_providers(sdk, provider, through, tls_mock):
    tls_mock.on(provider.endpoint, provider.refusal)

    outcome = sdk.call(provider.name, through(provider.name).url)

    assert outcome.error == provider.error_for(provider.refusal.status, sdk)
    assert provider.reason in outcome.message
    assert len(tls_mock.requests) == 1


def test_an_invalid_number_reaches_twilio_once_however_often_it_is_tried(sdk, through, tls_mock):
    tls_mock.on(TWILIO.endpoint, TWILIO.refusal)
    proxy = through("twilio")

    codes = [sdk.call("twilio", proxy.url, text=f"Try {n}").code for n in range(5)]

    assert codes == [21211] * 5
    assert len(tls_mock.requests) == 1


@llm_providers
def test_a_failing_chat_call_is_sent_three_times_in_all(sdk, provider, through, tls_mock):
    tls_mock.on(provider.endpoint, UNAVAILABLE)

    outcome = sdk.call(provider.name, through(provider.name).url)

    assert outcome.error == provider.error_for(503, sdk)
    assert "Back soon." in outcome.message
    assert len(tls_mock.requests) == 3


def test_the_stripe_sdk_adds_no_retries_to_seawalls(sdk, through, tls_mock):
    tls_mock.on("POST *", UNAVAILABLE)

    outcome = sdk.call("stripe", through("stripe", retry={"base_delay": "10ms"}).url)

    assert "Back soon." in outcome.message
    assert len(tls_mock.requests) == 5


def test_an_open_breaker(sdk, provider, through, tls_mock):
    tls_mock.on(provider.endpoint, UNAVAILABLE)
    proxy = through(provider.name, **QUICK_TO_OPEN)
    assert "Back soon." in sdk.call(provider.name, proxy.url).message

    assert_own_error(sdk.call(provider.name, proxy.url), sdk, provider, "circuit_open")
    assert len(tls_mock.requests) == 1
    assert proxy.metric("seawall_requests_total") == 2, "the SDK retried"


def test_a_rate_limit(sdk, provider, through, tls_mock):
    tls_mock.on(provider.endpoint, provider.success)
    proxy = through(provider.name, rate_limit={"requests": "1/h", "burst": 1})
    assert sdk.call(provider.name, proxy.url).value == ["ok"]

    assert_own_error(sdk.call(provider.name, proxy.url), sdk, provider, "rate_limited")
    assert len(tls_mock.requests) == 1


def test_an_unreachable_provider(sdk, provider, through):
    nowhere = f"https://127.0.0.1:{free_port()}"
    proxy = through(provider.name, url=nowhere, retry={"base_delay": "10ms"})

    outcome = sdk.call(provider.name, proxy.url)
    assert_own_error(outcome, sdk, provider, "upstream_unreachable")


def test_a_provider_that_the_policy_lacks(sdk, provider, through):
    outcome = sdk.call(provider.name, through("github").url)
    assert_own_error(outcome, sdk, provider, "unknown_upstream")


@pytest.mark.parametrize("provider", [TWILIO, POSTMARK], ids=lambda p: p.name)
def test_a_write_whose_reply_is_lost_is_not_repeated(sdk, provider, through, tls_mock):
    tls_mock.on(provider.endpoint, Reply(hang_up=True), provider.success)

    outcome = sdk.call(provider.name, through(provider.name).url)

    assert_own_error(outcome, sdk, provider, "outcome_unknown")
    assert [request.method for request in tls_mock.requests].count("POST") == 1


@llm_providers
@pytest.mark.parametrize("replay", ["32MiB", "1MiB"])
def test_node_reads_the_refusal_of_a_20_mb_request(node, provider, seawall, tls_mock, replay):
    """Past the replay limit, seawall refuses while most of the request is still to come."""
    tls_mock.on(provider.endpoint, provider.success)
    limit = {"requests": "1/h", "burst": 1}
    upstream = {"provider": provider.name, **tls_mock.upstream, "rate_limit": limit}
    proxy = seawall({"limits": {"replay": replay}, "upstreams": {provider.name: upstream}})
    assert node.call(provider.name, proxy.url).value == ["ok"]

    # A lost reply is a race, so give it several chances.
    for _ in range(4):
        outcome = node.call(provider.name, proxy.url, text="tide " * 4_000_000)
        assert_own_error(outcome, node, provider, "rate_limited")
    assert proxy.metric("seawall_requests_total") == 5, "the SDK retried"
