"""Calls through LangChain, the OpenAI Agents SDK and Google's SDK, with tracing off.

Each takes seconds to import, so that waits for its first call.
"""

import asyncio
import os
from contextlib import asynccontextmanager

KEY = "test-key"
MODEL = "a-model"

os.environ.update(
    LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OPENAI_AGENTS_DISABLE_TRACING="1"
)


def langchain_model(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=MODEL, api_key=KEY, base_url=f"{url}/openai/v1")


def langchain(url, text):
    yield langchain_model(url).invoke(text).content


def langchain_stream(url, text):
    return (chunk.content for chunk in langchain_model(url).stream(text) if chunk.content)


@asynccontextmanager
async def agent_at(url):
    from agents import Agent, OpenAIResponsesModel
    from openai import AsyncOpenAI

    async with AsyncOpenAI(api_key=KEY, base_url=f"{url}/openai/v1") as client:
        yield Agent(name="Assistant", model=OpenAIResponsesModel(MODEL, client))


def agents(url, text):
    from agents import Runner

    async def run():
        async with agent_at(url) as agent:
            return (await Runner.run(agent, text)).final_output

    yield asyncio.run(run())


def agents_stream(url, text):
    from agents import Runner

    pieces = []

    async def run():
        async with agent_at(url) as agent:
            async for event in Runner.run_streamed(agent, text).stream_events():
                if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                    pieces.append(event.data.delta)

    try:
        asyncio.run(run())
    finally:
        yield from pieces


def genai_client(url):
    from google.genai import Client

    return Client(api_key=KEY, http_options={"base_url": f"{url}/gemini"})


def genai(url, text):
    with genai_client(url) as client:
        yield client.models.generate_content(model=MODEL, contents=text).text


def genai_stream(url, text):
    with genai_client(url) as client:
        chunks = client.models.generate_content_stream(model=MODEL, contents=text)
        yield from (chunk.text for chunk in chunks if chunk.text)


CALLS = {
    "langchain": langchain,
    "langchain stream": langchain_stream,
    "agents": agents,
    "agents stream": agents_stream,
    "genai": genai,
    "genai stream": genai_stream,
}
