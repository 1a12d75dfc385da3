"""What is sent and answered, in the shape of OpenAI's chat API."""

import json
import random
import string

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


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _prose(size: int, sentence: str) -> str:
    return (sentence * (size // len(sentence) + 1))[:size]


def varied_prose(size: int) -> str:
    """Made-up words, which compress about as well as English does."""
    chance = random.Random(size)
    words = ["".join(chance.choices(string.ascii_lowercase, k=2 + n % 7)) for n in range(2000)]
    ranks = [1 / rank for rank in range(1, len(words) + 1)]
    return " ".join(chance.choices([*words[:-1], '"so".\n'], ranks, k=size // 3))[:size]


def chat_request(size: int = 1000, *, stream: bool = False) -> bytes:
    """About `size` bytes. `model` follows the prompt, as the Python SDK orders them."""
    paragraph = 'The "north" gauge read 4.2 m at dawn, and the wall held. ' * 3 + "\n"
    prompt = _prose((size - 170) * len(paragraph) // len(compact(paragraph)), paragraph)
    messages = [
        {"role": "system", "content": "Summarise the report."},
        {"role": "user", "content": prompt},
    ]
    return compact({"messages": messages, "model": "gpt-4o", "max_tokens": 200, "stream": stream})


def request_with_tools(count: int) -> bytes:
    """An agent's call, which is nearly all short strings and brackets; 380 bytes a tool."""
    properties = {f"p{n}": {"type": "string", "enum": ["a", "b"]} for n in range(6)}
    parameters = {"type": "object", "properties": properties, "required": ["p0"]}
    function = {"description": "Looks up a thing", "parameters": parameters}
    tools = [{"type": "function", "function": {"name": f"f{n}", **function}} for n in range(count)]
    return compact(
        {"messages": [{"role": "user", "content": "Hi"}], "model": "gpt-4o", "tools": tools}
    )


_COMPLETION = {"id": "chatcmpl-1", "created": 1767225600, "model": "gpt-4o"}


def chat_reply(content: str) -> bytes:
    message = {"role": "assistant", "content": content}
    return compact(
        {
            **_COMPLETION,
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 230, "completion_tokens": 180, "total_tokens": 410},
        }
    )


CHAT_REPLY = chat_reply(_prose(740, "The tide was high and the wall held. "))

CHAT_EVENT = b"data: %b\n\n" % compact(
    {
        **_COMPLETION,
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": {"content": " tide"}, "finish_reason": None}],
    }
)


def error_reply(kind: str, code: str) -> bytes:
    return compact({"error": {"message": "It failed.", "type": kind, "param": None, "code": code}})
