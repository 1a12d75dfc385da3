"""What is sent and answered, in the shape of OpenAI's chat API."""

import json

PATH = "/openai/v1/chat/completions"
KEY = "Bearer sk-proj-" + "0123456789abcdef" * 3

#: What the official Node SDK sends, apart from the key.
REQUEST_HEADERS = {
    "accept": "application/json",
    "accept-encoding": "gzip, deflate",
    "content-type": "application/json",
    "user-agent": "OpenAI/JS 6.49.0",
    "x-stainless-arch": "x64",
    "x-stainless-lang": "js",
    "x-stainless-os": "Linux",
    "x-stainless-package-version": "6.49.0",
    "x-stainless-retry-count": "0",
    "x-stainless-runtime": "node",
    "x-stainless-runtime-version": "v20.20.2",
}

#: Limits that seawall must read and learn on every call, but too high to make a call wait.
REPLY_HEADERS = {
    "x-request-id": "req_5f1c0e9a7b3d4c2e8f6a1b0d9c8e7f6a",
    "x-ratelimit-limit-requests": "60000000",
    "x-ratelimit-remaining-requests": "59999999",
    "x-ratelimit-reset-requests": "0s",
    "x-ratelimit-limit-tokens": "600000000000",
    "x-ratelimit-remaining-tokens": "599999999700",
    "x-ratelimit-reset-tokens": "0s",
}


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _prose(size: int, sentence: str) -> str:
    return (sentence * (size // len(sentence) + 1))[:size]


def chat_request(size: int = 1000, *, stream: bool = False) -> bytes:
    """About `size` bytes. `model` follows the prompt, as the Python SDK orders them."""
    paragraph = 'The "north" gauge read 4.2 m at dawn, and the wall held. ' * 3 + "\n"
    prompt = _prose((size - 170) * len(paragraph) // len(_json(paragraph)), paragraph)
    messages = [
        {"role": "system", "content": "Summarise the report."},
        {"role": "user", "content": prompt},
    ]
    return _json({"messages": messages, "model": "gpt-4o", "max_tokens": 200, "stream": stream})


def request_with_tools(count: int) -> bytes:
    """An agent's call, which is nearly all short strings and brackets; 380 bytes a tool."""
    properties = {f"p{n}": {"type": "string", "enum": ["a", "b"]} for n in range(6)}
    parameters = {"type": "object", "properties": properties, "required": ["p0"]}
    function = {"description": "Looks up a thing", "parameters": parameters}
    tools = [{"type": "function", "function": {"name": f"f{n}", **function}} for n in range(count)]
    return _json(
        {"messages": [{"role": "user", "content": "Hi"}], "model": "gpt-4o", "tools": tools}
    )


_COMPLETION = {"id": "chatcmpl-1", "created": 1767225600, "model": "gpt-4o"}
_MESSAGE = {"role": "assistant", "content": _prose(740, "The tide was high and the wall held. ")}

CHAT_REPLY = _json(
    {
        **_COMPLETION,
        "object": "chat.completion",
        "choices": [{"index": 0, "message": _MESSAGE, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 230, "completion_tokens": 180, "total_tokens": 410},
    }
)

CHAT_EVENT = b"data: %b\n\n" % _json(
    {
        **_COMPLETION,
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": {"content": " tide"}, "finish_reason": None}],
    }
)


def error_reply(kind: str, code: str) -> bytes:
    return _json({"error": {"message": "It failed.", "type": kind, "param": None, "code": code}})
