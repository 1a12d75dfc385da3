"""Healthy calls: an SDK cannot tell seawall from its provider, and no call goes around it."""

import gzip
import json
from base64 import b64encode

from harness import Reply

from .providers import OPENAI, STRIPE, TEXTS, UNAVAILABLE


def test_a_call_succeeds(sdk, provider, through, tls_mock):
    tls_mock.on(provider.endpoint, provider.success)

    assert sdk.call(provider.name, through(provider.name).url, text="Ahoy").value == ["ok"]

    [request] = tls_mock.requests
    assert b"Ahoy" in request.body
    assert request.headers["host"] == f"127.0.0.1:{tls_mock.port}"
    credentials = {"test-key", "Bearer test-key", f"Basic {b64encode(b'AC123:test-key').decode()}"}
    assert credentials & set(request.headers.values())


def test_a_blip_goes_unnoticed(sdk, provider, through, tls_mock):
    tls_mock.on(provider.endpoint, UNAVAILABLE, provider.success)
    proxy = through(provider.name, retry={"base_delay": "10ms"})

    assert sdk.call(provider.name, proxy.url).value == ["ok"]

    first, second = tls_mock.requests
    assert first.body == second.body
    assert proxy.metric("seawall_requests_total") == 1, "the retry was the SDK's"


def test_a_payment_whose_reply_is_lost_is_resent_under_its_key(sdk, through, tls_mock):
    tls_mock.on(STRIPE.endpoint, Reply(hang_up=True), STRIPE.success)

    assert sdk.call("stripe", through("stripe").url).value == ["ok"]

    first, second = (request.headers["idempotency-key"] for request in tls_mock.requests)
    assert first
    assert second == first


def test_a_long_prompt_and_a_compressed_answer_pass(sdk, through, tls_mock):
    body = gzip.compress(json.dumps(OPENAI.success.json).encode())
    headers = {"content-type": "application/json", "content-encoding": "gzip"}
    tls_mock.on(OPENAI.endpoint, Reply(headers=headers, body=body))
    prompt = "tide " * 1_000_000

    assert sdk.call("openai", through("openai").url, text=prompt).value == ["ok"]
    assert tls_mock.requests[0].json["messages"][0]["content"] == prompt


def test_twilio_pages_by_relative_url(sdk, through, tls_mock):
    tls_mock.on(
        f"GET {TEXTS}",
        Reply(200, {"messages": [{"sid": "SM1"}], "next_page_uri": f"{TEXTS}?PageToken=two"}),
        Reply(200, {"messages": [{"sid": "SM2"}], "next_page_uri": None}),
    )

    assert sdk.call("twilio messages", through("twilio").url).value == ["SM1", "SM2"]
    assert tls_mock.requests[1].query == {"PageToken": "two"}


def test_twilio_pages_by_absolute_url_on_another_host(sdk, through, tls_mock):
    def page(sid, next_url):
        meta = {"key": "services", "next_page_url": next_url}
        return Reply(200, {"services": [{"sid": sid}], "meta": meta})

    second = "https://verify.twilio.com/v2/Services?PageToken=two"
    tls_mock.on("GET /v2/Services", page("VA1", second), page("VA2", None))

    assert sdk.call("twilio verify services", through("twilio").url).value == ["VA1", "VA2"]
    assert tls_mock.requests[1].query == {"PageToken": "two"}


def test_anthropic_batch_results_are_fetched_through_seawall(sdk, through, tls_mock):
    batch = "/v1/messages/batches/b1"
    results_url = f"https://api.anthropic.com{batch}/results"
    tls_mock.on(f"GET {batch}", Reply(200, {"id": "b1", "results_url": results_url}))
    tls_mock.on(f"GET {batch}/results", Reply(body=b'{"custom_id":"a"}\n{"custom_id":"b"}\n'))

    assert sdk.call("anthropic batch results", through("anthropic").url).value == ["a", "b"]


def test_stripe_uploads_go_through_seawall(sdk, through, tls_mock):
    tls_mock.on("POST /v1/files", Reply(200, {"id": "file_1", "object": "file"}))

    assert sdk.call("stripe upload", through("stripe").url, text="Receipt").value == ["file_1"]
    assert b"Receipt" in tls_mock.requests[0].body
