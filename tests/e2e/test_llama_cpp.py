"""OpenAI's SDK and preset, in front of a real llama.cpp server."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness import LlamaCpp
from openai_client import openai_client


@pytest.fixture
def start_server(keep, tmp_path_factory):
    return lambda port=None: keep(LlamaCpp(tmp_path_factory.mktemp("llama"), port))


@pytest.fixture
def server(start_server):
    return start_server().await_ready()


@pytest.fixture
def through(seawall, server):
    def start(**keys):
        return seawall({"upstreams": {"openai": {"provider": "openai", "url": server.url, **keys}}})

    return start


def chat(proxy, content="What is the capital of France?", max_tokens=12, **options):
    """The response, from which `parse` gives the completion or the stream."""
    return openai_client("unused", proxy.url).chat.completions.with_raw_response.create(
        model="chat",
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        temperature=0,
        **options,
    )


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_a_stream_arrives_whole(through):
    proxy = through()

    chunks = list(chat(proxy, stream=True, stream_options={"include_usage": True}).parse())

    assert "Paris" in text_of(chunks)
    assert chunks[-2].choices[0].finish_reason in ("stop", "length")
    assert chunks[-1].usage.completion_tokens > 0
    assert proxy.logs(level="warn") == []


def test_a_call_made_during_a_restart_is_served(through, server, start_server):
    # Enough attempts for a slow machine to load the model.
    proxy = through(
        retry={"attempts": 100, "base_delay": "300ms", "multiplier": 1, "budget": "off"}
    )
    chat(proxy, max_tokens=1)
    server.kill()

    with ThreadPoolExecutor() as pool:
        call = pool.submit(chat, proxy, stream=True)
        proxy.wait_for(lambda: proxy.logs(message="attempt failed"), "a failed attempt")
        start_server(server.port)
        response = call.result()

    assert "Paris" in text_of(response.parse())
    assert int(response.headers["seawall-attempts"]) > 1
    assert response.retries_taken == 0


def test_a_kill_in_mid_stream_raises(through, server):
    endless = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
    chunks = iter(chat(through(), stream=True, **endless).parse())
    while not text_of([next(chunks)]):
        pass

    server.kill()

    with pytest.raises(openai.APIError) as raised:
        list(chunks)
    assert raised.value.code == "stream_cut"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_a_prompt_that_is_too_long_is_sent_once_and_harms_no_other_call(through, stream):
    proxy = through()

    for _ in range(6):
        with pytest.raises(openai.BadRequestError, match="context size") as raised:
            chat(proxy, "tide " * LlamaCpp.CONTEXT, stream=stream)
        headers = raised.value.response.headers
        assert (headers["seawall-class"], headers["seawall-attempts"]) == ("permanent", "1")

    assert chat(proxy, max_tokens=1).parse().choices


def test_a_bad_request_that_gets_a_500_is_sent_once(through):
    proxy = through()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

    with pytest.raises(openai.APIStatusError, match="not supported") as raised:
        chat(proxy, [image])

    assert raised.value.response.headers["seawall-class"] == "permanent"
    assert len(proxy.logs(message="attempt failed")) == 1
