"""A real model behind llama.cpp's server, which speaks three of the formats, and behind Ollama."""

import datetime
import os
import time
from decimal import Decimal

import pytest
import requests
from pydantic import BaseModel, Field

from agent_sync import Agent, CancellationToken, Compaction, ContextOverflowError, create_provider
from tests.support import roles

URL = os.environ.get("AGENT_SYNC_LOCAL_MODEL_URL", "").rstrip("/")
OLLAMA_URL = os.environ.get("AGENT_SYNC_OLLAMA_URL", "")
on_llama = pytest.mark.skipif(not URL, reason="set AGENT_SYNC_LOCAL_MODEL_URL to the root of a llama.cpp server")
on_ollama = pytest.mark.skipif(not OLLAMA_URL, reason="set AGENT_SYNC_OLLAMA_URL to an Ollama with a model named local")
pytestmark = pytest.mark.timeout(600)

CHAT, RESPONSES, MESSAGES = (
    pytest.param(name, marks=on_llama) for name in ("openai-compatible", "openai", "anthropic")
)
OLLAMA = pytest.param("ollama", marks=on_ollama)
each_format = pytest.mark.parametrize("name", [CHAT, RESPONSES, MESSAGES, OLLAMA])
each_server = pytest.mark.parametrize("name", [CHAT, OLLAMA])

STOP_AFTER = 10
MOST_TOKENS_AFTER_STOP = 5


def model(name, **settings):
    url = {"ollama": OLLAMA_URL, "anthropic": URL}.get(name, f"{URL}/v1")
    provider = create_provider(name, base_url=url, api_key="unused")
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


@pytest.mark.parametrize("name", [CHAT, RESPONSES, MESSAGES])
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


@on_llama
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


@on_ollama
def test_stop_frees_ollama():
    # This grammar forces over a thousand tokens. Ollama has no counter to read, but serves one request at a time.
    endless = {"format": {"type": "array", "items": {"const": "tern"}, "minItems": 500}}
    token, times = CancellationToken(), []

    def stop(chunk):
        times.append(time.monotonic())
        if len(times) == STOP_AFTER:
            token.cancel()

    agent = Agent(model("ollama", max_tokens=1500, extra_body=endless))
    assert agent.invoke("Birds?", cancellation_token=token, on_stream=stop).status == "cancelled"
    Agent(model("ollama", max_tokens=1)).invoke("Birds?")
    seconds_per_token = (times[-1] - times[0]) / (STOP_AFTER - 1)
    assert time.monotonic() - times[-1] < 300 * seconds_per_token


@each_server
def test_typed_output_with_constraints_that_a_grammar_lacks(name):
    class Sale(BaseModel):
        city: str = Field(pattern=r"\w+", max_length=5000)
        price: Decimal
        day: datetime.date

    sale = Agent(model(name), output_type=Sale).invoke("Sold in Paris for 12.50 on 2026-03-01.").output
    assert sale == Sale(city="Paris", price=Decimal("12.5"), day=datetime.date(2026, 3, 1))


@each_server
def test_a_typed_output_comes_from_the_tool(name):
    class Weather(BaseModel):
        degrees: int

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return "37 degrees"

    result = Agent(model(name), tools=[get_weather], output_type=Weather).invoke("What is the weather in Paris?")
    assert result.output.degrees == 37 and "tool" in roles(result.messages)


@on_ollama
def test_ollama_is_forced_to_call_a_tool():
    def tell_joke(topic: str) -> str:
        """Tell a joke."""
        return "Ha."

    agent = Agent(model("ollama"), instructions="You are a helpful assistant.", tools=[tell_joke])
    result = agent.invoke("What is the capital of France?", tool_choice="tell_joke")
    assert result.messages[2].text == "Ha."


@each_server
def test_logprobs_spell_the_answer_and_a_seed_repeats_it(name):
    agent = Agent(model(name, temperature=1, seed=7, logprobs=2, max_tokens=5))
    first, second = (agent.invoke("Name a bird.").messages[-1] for _ in range(2))
    assert "".join(each.token for each in first.logprobs) == first.text == second.text
    assert len(first.logprobs[0].top) == 2


def too_long(name):
    window = 2048 if name == "ollama" else slots()[0]["n_ctx"]
    return [{"role": role, "content": "word " * (window // 15)} for role in ["user", "assistant"] * 8]


@each_format
def test_a_history_that_does_not_fit_is_an_overflow(name):
    assert isinstance(Agent(model(name)).stream("Hi", history=too_long(name)).result().error, ContextOverflowError)


@each_server
def test_compaction_recovers_from_an_overflow(name):
    events = list(
        Agent(model(name), plugins=[Compaction()]).stream("What is the capital of France?", history=too_long(name))
    )
    result = events[-1].result  # what so small a model then says varies with its server's cache
    assert "compacted" in [event.type for event in events] and result.error is None
    assert any(each.role == "assistant" and each.usage.output_tokens for each in result.new_messages)
