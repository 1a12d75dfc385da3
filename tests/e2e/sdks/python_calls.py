"""Calls through examples/python. node-calls.ts has the same ones, and Octokit's."""

from io import BytesIO

import stripe
from anthropic import APIError as AnthropicError
from postmarker.exceptions import ClientError
from slack_sdk.errors import SlackApiError

from anthropic_client import anthropic_client
from openai_client import openai_client
from postmark_client import postmark_client
from slack_client import slack_client
from stripe_client import stripe_client
from twilio_client import twilio_client

from . import framework_calls

KEY = "test-key"


def chat(text):
    return {"model": "a-model", "max_tokens": 50, "messages": [{"role": "user", "content": text}]}


def openai(url, text):
    yield openai_client(KEY, url).chat.completions.create(**chat(text)).choices[0].message.content


def openai_stream(url, text):
    for chunk in openai_client(KEY, url).chat.completions.create(**chat(text), stream=True):
        if piece := chunk.choices[0].delta.content:
            yield piece


def openai_responses_stream(url, text):
    for event in openai_client(KEY, url).responses.create(model="a-model", input=text, stream=True):
        if event.type == "response.output_text.delta":
            yield event.delta


def anthropic(url, text):
    yield anthropic_client(KEY, url).messages.create(**chat(text)).content[0].text


def anthropic_stream(url, text):
    with anthropic_client(KEY, url).messages.stream(**chat(text)) as stream:
        yield from stream.text_stream


def anthropic_batch_results(url, _):
    return (item.custom_id for item in anthropic_client(KEY, url).messages.batches.results("b1"))


def twilio(url, text):
    client = twilio_client("AC123", KEY, url)
    yield client.messages.create(from_="+15005550006", to="+15005550001", body=text).sid


def twilio_messages(url, _):
    return (message.sid for message in twilio_client("AC123", KEY, url).messages.list())


def twilio_verify_services(url, _):
    return (service.sid for service in twilio_client("AC123", KEY, url).verify.v2.services.list())


def stripe_payment(url, text):
    payment = {"amount": 500, "currency": "eur", "description": text}
    yield stripe_client(KEY, url).v1.payment_intents.create(payment).id


def stripe_upload(url, text):
    upload = {"purpose": "dispute_evidence", "file": BytesIO(text.encode())}
    yield stripe_client(KEY, url).v1.files.create(upload).id


def postmark(url, text):
    mail = {"From": "a@example.com", "To": "b@example.com", "Subject": "Hi", "TextBody": text}
    yield postmark_client(KEY, url).emails.send(**mail)["MessageID"]


def slack(url, text):
    yield slack_client(KEY, url).chat_postMessage(channel="C1", text=text)["ts"]


CALLS = {
    **framework_calls.CALLS,
    "openai": openai,
    "openai stream": openai_stream,
    "openai responses stream": openai_responses_stream,
    "anthropic": anthropic,
    "anthropic stream": anthropic_stream,
    "anthropic batch results": anthropic_batch_results,
    "twilio": twilio,
    "twilio messages": twilio_messages,
    "twilio verify services": twilio_verify_services,
    "stripe": stripe_payment,
    "stripe upload": stripe_upload,
    "postmark": postmark,
    "slack": slack,
}


def describe(error):
    match error:
        case stripe.StripeError(error=details) if details:
            code = details.code
        case AnthropicError(body={"error": details}):
            code = details.get("code")
        case ClientError():
            code = error.error_code
        case SlackApiError(response=response) if isinstance(response["error"], dict):
            code = response["error"]["code"]
        case _:
            code = getattr(error, "code", None)
    return {"error": type(error).__name__, "message": str(error), "code": code}
