"""Bedrock's binary event streams, under botocore."""

import json
import struct
from zlib import crc32

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import EventStreamError

from harness import Reply


def frame(name, payload, kind="event"):
    headers = b"".join(
        struct.pack("B", len(key)) + key.encode() + struct.pack(">BH", 7, len(text)) + text.encode()
        for key, text in {":message-type": kind, f":{kind}-type": name}.items()
    )
    body = headers + json.dumps(payload).encode()
    lengths = struct.pack(">II", len(body) + 16, len(headers))
    message = lengths + struct.pack(">I", crc32(lengths)) + body
    return message + struct.pack(">I", crc32(message))


def frames(*chunks, hang_up=False):
    headers = {"content-type": "application/vnd.amazon.eventstream"}
    return Reply(headers=headers, chunks=chunks, hang_up=hang_up)


START = frame("messageStart", {"role": "assistant"})
DELTA = frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "high"}})
STOP = frame("messageStop", {"stopReason": "end_turn"})


@pytest.fixture
def converse(python, through, monkeypatch):
    """Yields the names of a stream's events."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    proxy = through("bedrock", retry={"base_delay": "10ms"})
    client = botocore.session.get_session().create_client(
        "bedrock-runtime",
        region_name="us-east-1",
        endpoint_url=f"{proxy.url}/bedrock",
        config=Config(signature_version=botocore.UNSIGNED, retries={"total_max_attempts": 1}),
    )
    return lambda: (next(iter(event)) for event in client.converse_stream(modelId="m")["stream"])


def test_a_throttle_before_the_content_is_retried_unseen(converse, tls_mock):
    throttle = frame("throttlingException", {"message": "Too many tokens."}, "exception")
    tls_mock.on("POST *", frames(START, throttle), frames(START, DELTA[:20], DELTA[20:], STOP))

    assert list(converse()) == ["messageStart", "contentBlockDelta", "messageStop"]
    assert len(tls_mock.requests) == 2


def test_a_bad_request_is_sent_once(converse, tls_mock):
    refusal = frame("validationException", {"message": "Too long."}, "exception")
    tls_mock.on("POST *", frames(refusal))

    with pytest.raises(EventStreamError, match="Too long"):
        list(converse())
    assert len(tls_mock.requests) == 1


def test_a_cut_stream_raises(converse, tls_mock):
    for last_bytes, hang_up in [(DELTA, False), (DELTA + DELTA[:30], True)]:
        tls_mock.on("POST *", frames(START, last_bytes, hang_up=hang_up))
        events = converse()

        assert [next(events), next(events)] == ["messageStart", "contentBlockDelta"]
        with pytest.raises(EventStreamError, match="the answer is incomplete"):
            next(events)
    assert len(tls_mock.requests) == 2
