"""A real model behind llama.cpp's server, which speaks three of the formats."""

import os
import time

import pytest
import requests
from pydantic import BaseModel

from agent_sync import Agent, CancellationToken, ContextOverflowError, create_provider
from tests.support import roles

URL = os.environ.get("AGENT_SYNC_LOCAL_MODEL_URL", "").rstrip("/")
pytestmark = pytest.mark.skipif(not URL, reason="set AGENT_SYNC_LOCAL_MODEL_URL to the root of a llama.cpp server")
each_format = pytest.mark.parametrize("name", ["openai-compatible", "openai", "anthropic"])

STOP_AFTER = 10
MOST_TOKENS_AFTER_STOP = 5


def model(name, **settings):
    provider = create_provider(name, base_url=URL if name == "anthropic" else f"{URL}/v1", api_key="unused")
    return provider.model("local", **{"temperature": 0, "max_tokens": 60, **settings})


def slots():
    return requests.get(f"{URL}/slots", timeout=60).json()


def decoded(slot):
    return slot["next_token"][0]["n_decoded"]


@each_format
def test_text_usage_and_a_second_turn(name):
    agent, shown = Agent(model(name), instructions="Answer in one short sentence."), []
    first = agent.invoke("What is the capital of France?", on_stream=lambda chunk: shown.append(chunk.text))
    assert "Paris" in first.content and len(shown) > 1 and "".join(shown) == first.content
    assert first.usage.input_tokens > 10 and first.usage.output_tokens >= len(shown) and not first.usage.estimated
    assert "Rome" in agent.invoke("And of Italy?", history=first.messages).content


@each_format
def test_stop_ends_generation_within_a_few_tokens(name, record_property):
    # Left alone it would write 1,500 tokens. The odd limit marks our task among those of other clients.
    agent = Agent(model(name, max_tokens=1501, extra_body={"ignore_eos": True}))
    token, shown, at_stop = CancellationToken(), [], []

    def stop(chunk):
        shown.append(chunk.text)
        if len(shown) == STOP_AFTER:
            at_stop.extend(slot for slot in slots() if slot["is_processing"] and slot["params"]["n_predict"] == 1501)
            token.cancel()

    result = agent.invoke("Write a very long story about a lighthouse.", cancellation_token=token, on_stream=stop)
    (before,) = at_stop
    assert (result.status, result.content) == ("cancelled", "".join(shown))
    after = before
    while (now := slots()[before["id"]])["id_task"] == before["id_task"] and (after := now)["is_processing"]:
        time.sleep(0.02)
    if after["is_processing"]:
        pytest.skip("another client took the slot before its counter could be read")
    record_property("tokens_after_stop", decoded(after) - decoded(before))
    assert decoded(before) >= STOP_AFTER and decoded(after) - decoded(before) <= MOST_TOKENS_AFTER_STOP
    assert Agent(model(name, max_tokens=5)).invoke("Go on.", history=result.messages).content


def test_a_tool_round_trip_that_other_formats_continue():
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "Sunny, 23 degrees Celsius."

    result = Agent(model("openai-compatible"), tools=[get_weather]).invoke("What is the weather in Paris?")
    assert asked == ["Paris"] and roles(result.messages) == ["user", "assistant", "tool", "assistant"]
    assert "23" in result.content
    for name in ("openai", "anthropic"):
        assert Agent(model(name, max_tokens=5)).invoke("Thanks.", history=result.messages).content


def test_typed_output():
    class Capital(BaseModel):
        city: str

    assert (
        "Paris"
        in Agent(model("openai-compatible"), output_type=Capital).invoke("The capital of France, as JSON.").output.city
    )


@each_format
def test_context_overflow(name):
    error = Agent(model(name)).stream("word " * (slots()[0]["n_ctx"] + 100)).result().error
    assert isinstance(error, ContextOverflowError)
