"""Streams pass event by event, and a broken one never looks whole."""

import pytest

from harness import event_stream, wait_until

from .providers import event


def test_events_reach_the_sdk_as_they_are_sent(sdk, stream, through, tls_mock, tmp_path):
    seen = tmp_path / "seen"

    def events():
        yield stream.start
        wait_until(seen.exists, "the SDK to yield the first piece")
        yield stream.rest

    tls_mock.on(stream.endpoint, event_stream(events()))

    outcome = sdk.call(stream.call, through(stream.provider).url, on_piece=seen)
    assert outcome.value == ["high", " tide"]


@pytest.mark.parametrize(
    ("last_bytes", "hang_up"),
    [(b"", False), (b"", True), (b'data: {"type":"hal', True)],
    ids=["clean_end", "hang_up", "mid_event"],
)
def test_a_cut_stream_raises(sdk, stream, through, tls_mock, last_bytes, hang_up):
    tls_mock.on(stream.endpoint, event_stream([stream.start + last_bytes], hang_up=hang_up))

    outcome = sdk.call(stream.call, through(stream.provider).url)

    assert outcome.pieces == ["high"]
    assert outcome.error in ("APIError", "APIStatusError"), outcome
    assert outcome.code == "stream_cut"
    assert len(tls_mock.requests) == 1


def test_a_stream_that_opens_with_an_overload_is_retried_unseen(sdk, stream, through, tls_mock):
    overload = {"type": "overloaded_error", "code": "server_is_overloaded", "message": "Busy."}
    tls_mock.on(
        stream.endpoint,
        event_stream([event("error", error=overload)]),
        event_stream([stream.start, stream.rest]),
    )
    proxy = through(stream.provider, retry={"base_delay": "10ms"})

    assert sdk.call(stream.call, proxy.url).value == ["high", " tide"]
    assert len(tls_mock.requests) == 2
