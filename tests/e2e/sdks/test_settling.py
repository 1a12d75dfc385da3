"""Lost replies are settled through the official SDKs, which read the record as their answer."""

import time
from collections import Counter
from email.utils import formatdate

from harness import Reply

from .providers import POSTMARK, TEXTS, TWILIO


def test_of_a_hundred_texts_with_ten_lost_replies_none_is_unconfirmed_or_sent_twice(
    sdk, through, tls_mock
):
    made = []

    def create(request):
        fields = {name.lower(): request.form[name] for name in ("To", "From", "Body")}
        text = {"sid": f"SM{len(made)}", "date_created": formatdate(usegmt=True), **fields}
        made.append((time.monotonic(), text))
        return Reply(hang_up=True) if text["body"].endswith("3") else Reply(201, text)

    def listed(_):
        texts = [text for at, text in reversed(made) if time.monotonic() - at > 0.3]
        return Reply(200, {"messages": texts})

    tls_mock.on(TWILIO.endpoint, create)
    tls_mock.on(f"GET {TEXTS}", listed)
    proxy = through("twilio")

    sids = [sdk.call("twilio", proxy.url, text=f"Text {n}").value for n in range(100)]

    assert sids == [[f"SM{n}"] for n in range(100)]
    assert Counter(request.method for request in tls_mock.requests)["POST"] == 100
    assert proxy.metric("seawall_rescued_total", by="settling") == 10
    assert proxy.metric("seawall_unknown_outcomes") == 0


def test_a_marked_mail_is_settled(sdk, through, tls_mock):
    def listed(_):
        found = {"MessageID": "found", "Metadata": tls_mock.requests[0].json["Metadata"]}
        return Reply(200, {"Messages": [found]})

    tls_mock.on(POSTMARK.endpoint, Reply(hang_up=True))
    tls_mock.on("GET /messages/outbound", listed)

    assert sdk.call("postmark", through("postmark", settle={"marker": True}).url).value == ["found"]


def test_a_marked_post_is_settled(sdk, through, tls_mock):
    def listed(_):
        metadata = {"event_payload": {"id": tls_mock.requests[0].body.decode()}}
        return Reply(200, {"ok": True, "messages": [{"ts": "found", "metadata": metadata}]})

    tls_mock.on("POST /api/chat.postMessage", Reply(hang_up=True))
    tls_mock.on("GET /api/conversations.history", listed)

    assert sdk.call("slack", through("slack", settle={"marker": True}).url).value == ["found"]
