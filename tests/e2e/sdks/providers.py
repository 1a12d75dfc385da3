"""What each provider answers, and what its SDKs make of that."""

import json
from dataclasses import dataclass

from harness import Reply

TEXTS = "/2010-04-01/Accounts/AC123/Messages.json"


@dataclass(frozen=True)
class Provider:
    name: str
    #: The SDK call of the same name, as the provider sees it.
    endpoint: str
    #: Makes that call yield "ok".
    success: Reply
    #: A failure that no retry mends, and words from its message.
    refusal: Reply
    reason: str
    #: The error that the SDK raises for a status: one name, or the names in Node and in Python.
    errors: dict[int, str | tuple[str, str]]

    def error_for(self, status, sdk):
        names = self.errors[status]
        return names if isinstance(names, str) else names[sdk.language == "python"]


LLM_ERRORS = {
    400: "BadRequestError",
    404: "NotFoundError",
    429: "RateLimitError",
    502: "InternalServerError",
    503: "InternalServerError",
}

OPENAI = Provider(
    "openai",
    "POST /v1/chat/completions",
    Reply(200, {"choices": [{"index": 0, "message": {"role": "assistant", "content": "ok"}}]}),
    # Left to itself, the SDK would send this 429 three times.
    Reply(429, {"error": {"code": "insufficient_quota", "message": "The quota is spent."}}),
    "quota is spent",
    LLM_ERRORS,
)
ANTHROPIC = Provider(
    "anthropic",
    "POST /v1/messages",
    Reply(200, {"type": "message", "content": [{"type": "text", "text": "ok"}]}),
    Reply(400, {"error": {"type": "invalid_request_error", "message": "The prompt is too long."}}),
    "prompt is too long",
    {**LLM_ERRORS, 503: "ServiceUnavailableError"},
)
TWILIO = Provider(
    "twilio",
    f"POST {TEXTS}",
    Reply(201, {"sid": "ok", "status": "queued"}),
    Reply(400, {"code": 21211, "message": "The To number is not valid.", "status": 400}),
    "number is not valid",
    dict.fromkeys([400, 404, 429, 502, 503], ("RestException", "TwilioRestException")),
)
STRIPE = Provider(
    "stripe",
    "POST /v1/payment_intents",
    Reply(200, {"id": "ok", "object": "payment_intent"}),
    Reply(402, {"error": {"type": "card_error", "code": "card_declined", "message": "Declined."}}),
    "Declined.",
    {
        402: ("StripeCardError", "CardError"),
        404: ("StripeInvalidRequestError", "InvalidRequestError"),
        429: ("StripeRateLimitError", "RateLimitError"),
        502: ("StripeAPIError", "APIError"),
        503: ("StripeAPIError", "APIError"),
    },
)
POSTMARK = Provider(
    "postmark",
    "POST /email",
    Reply(200, {"ErrorCode": 0, "Message": "OK", "MessageID": "ok"}),
    Reply(422, {"ErrorCode": 406, "Message": "The recipient is inactive."}),
    "recipient is inactive",
    {
        404: ("PostmarkError", "ClientError"),
        422: ("InactiveRecipientsError", "ClientError"),
        429: ("RateLimitExceededError", "ClientError"),
        502: ("UnknownError", "ClientError"),
        503: ("ServiceUnavailablerError", "ClientError"),  # The SDK's own spelling.
    },
)

PROVIDERS = [OPENAI, ANTHROPIC, TWILIO, STRIPE, POSTMARK]

#: A 503 that each of the five reads as one of its own.
UNAVAILABLE = Reply(
    503,
    {
        "error": {"type": "api_error", "message": "Back soon."},
        "code": 20503,
        "message": "Back soon.",
        "ErrorCode": 100,
        "Message": "Back soon.",
    },
)


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def chat_chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


@dataclass(frozen=True)
class Stream:
    """A streamed answer in two parts, which yield "high" and " tide"."""

    call: str
    provider: str
    endpoint: str
    start: bytes
    rest: bytes


STREAMS = [
    Stream(
        "openai stream",
        "openai",
        OPENAI.endpoint,
        chat_chunk({"role": "assistant", "content": "high"}),
        chat_chunk({"content": " tide"}) + chat_chunk({}, "stop") + b"data: [DONE]\n\n",
    ),
    Stream(
        "openai responses stream",
        "openai",
        "POST /v1/responses",
        event("response.created", response={}) + event("response.output_text.delta", delta="high"),
        event("response.output_text.delta", delta=" tide")
        + event("response.completed", response={}),
    ),
    Stream(
        "anthropic stream",
        "anthropic",
        ANTHROPIC.endpoint,
        event("message_start", message={"content": [], "usage": {"input_tokens": 1}})
        + event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        + event("content_block_delta", index=0, delta={"type": "text_delta", "text": "high"}),
        event("content_block_delta", index=0, delta={"type": "text_delta", "text": " tide"})
        + event("content_block_stop", index=0)
        + event("message_stop"),
    ),
]
