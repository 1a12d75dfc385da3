"""Each LLM API's answers, in enough detail for clients that check them against a schema."""

import json
from dataclasses import dataclass

from .providers import chat_chunk, event


@dataclass(frozen=True)
class Api:
    """Every answer says "high tide"; the stream does so in `start` and `rest`."""

    provider: str
    endpoint: str
    whole: dict
    preamble: bytes
    start: bytes
    rest: bytes
    #: An event that reports an overload.
    overload: bytes


BUSY = {"type": "overloaded_error", "code": "server_is_overloaded", "message": "Busy."}
USAGE = {"input_tokens": 1, "output_tokens": 2}

CHAT = Api(
    "openai",
    "POST /v1/chat/completions",
    {"choices": [{"index": 0, "message": {"role": "assistant", "content": "high tide"}}]},
    chat_chunk({"role": "assistant", "content": ""}),
    chat_chunk({"content": "high"}),
    # As from a compatible server that sends no [DONE].
    chat_chunk({"content": " tide"}) + chat_chunk({}, "stop"),
    event("error", error=BUSY),
)

_item = {"type": "message", "id": "m", "role": "assistant", "status": "in_progress", "content": []}
_text = {"type": "output_text", "text": "high tide", "annotations": []}
_done = {**_item, "status": "completed", "content": [_text]}
_response = {"id": "r", "created_at": 1, "model": "a-model", "status": "in_progress", "output": []}
_completed = {**_response, "status": "completed", "output": [_done]}
_place = {"item_id": "m", "output_index": 0, "content_index": 0}

RESPONSES = Api(
    "openai",
    "POST /v1/responses",
    _completed,
    event("response.created", response=_response)
    + event("response.in_progress", response=_response)
    + event("response.output_item.added", output_index=0, item=_item)
    + event("response.content_part.added", **_place, part={**_text, "text": ""}),
    event("response.output_text.delta", **_place, delta="high"),
    event("response.output_text.delta", **_place, delta=" tide")
    + event("response.output_item.done", output_index=0, item=_done)
    + event("response.completed", response=_completed),
    event("error", sequence_number=4, error=BUSY),
)

_message = {"type": "message", "id": "m", "role": "assistant", "content": [], "usage": USAGE}

MESSAGES = Api(
    "anthropic",
    "POST /v1/messages",
    {**_message, "content": [{"type": "text", "text": "high tide"}], "stop_reason": "end_turn"},
    event("message_start", message=_message)
    + event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    + event("ping"),
    event("content_block_delta", index=0, delta={"type": "text_delta", "text": "high"}),
    event("content_block_delta", index=0, delta={"type": "text_delta", "text": " tide"})
    + event("content_block_stop", index=0)
    + event("message_delta", delta={"stop_reason": "end_turn"}, usage=USAGE)
    + event("message_stop"),
    event("error", error=BUSY),
)


def _candidates(text, **fields):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **fields}]}


def _unnamed(data):
    return f"data: {json.dumps(data)}\r\n\r\n".encode()


GEMINI = Api(
    "gemini",
    "POST /v1*/models/a-model:*",
    _candidates("high tide", finishReason="STOP"),
    _unnamed(_candidates("")),
    _unnamed(_candidates("high")),
    _unnamed(_candidates(" tide", finishReason="STOP")),
    _unnamed({"error": {"code": 503, "status": "UNAVAILABLE", "message": "Busy."}}),
)
