"""Effort, caching, limits and schemas, in each vendor's own words."""

import datetime
import json
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from agent_sync import (
    Agent,
    AssistantMessage,
    Media,
    ModelRequest,
    ToolCall,
    UserMessage,
    create_provider,
)
from agent_sync.providers import schemas
from agent_sync.testing import call
from tests.providers.support import HI, PDF, add, body_for, last_sent

ADAPTIVE = {"thinking": {"type": "adaptive", "display": "summarized"}}
OWN = "additionalModelRequestFields"


def budget(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


def thinking_config(**fields):
    return {"generationConfig": {"thinkingConfig": fields}}


@pytest.mark.parametrize(
    ("name", "model", "effort", "expected"),
    [
        ("openai", "gpt-5", "low", {"reasoning": {"effort": "low", "summary": "auto"}}),
        ("openai", "gpt-5.1", "none", {"reasoning": {"effort": "none"}}),
        ("openai-chat", "gpt-5", "high", {"reasoning_effort": "high"}),
        ("openrouter", "m", "high", {"reasoning": {"effort": "high"}}),
        ("deepseek", "m", "none", {"thinking": {"type": "disabled"}}),
        ("deepseek", "m", "high", {"thinking": {"type": "enabled"}, "reasoning_effort": "high"}),
        ("anthropic", "claude-opus-4-6", "minimal", ADAPTIVE | {"output_config": {"effort": "low"}}),
        ("anthropic", "claude-fable-5", "max", ADAPTIVE | {"output_config": {"effort": "max"}}),
        ("anthropic", "claude-sonnet-4-20250514", "medium", budget(8192) | {"max_tokens": 32000}),
        ("anthropic", "claude-3-7-sonnet-latest", "low", budget(2048)),
        ("anthropic", "Team-Claude-Haiku-4-5", "low", budget(2048)),
        ("anthropic", "claude-sonnet-5-5", "none", {"thinking": {"type": "between_tools"}}),
        ("anthropic", "claude-haiku-4-5", "none", {"thinking": {"type": "disabled"}}),
        (
            "bedrock",
            "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
            "low",
            {OWN: budget(2048), "inferenceConfig": {"maxTokens": 32000}},
        ),
        ("bedrock", "openai.gpt-oss-120b-1:0", "high", {OWN: {"reasoning_effort": "high"}}),
        ("bedrock", "qwen.qwen3-32b-v1:0", "high", {OWN: {"reasoning_config": "high"}}),
        ("bedrock", "zai.glm-4.7", "high", {"outputConfig": {"effort": "high"}}),
        ("openai-chat", "gpt-5-mini", "none", {"reasoning_effort": "minimal"}),
        ("openai-chat", "gpt-5.1", "minimal", {"reasoning_effort": "low"}),
        ("openai-chat", "o3", "max", {"reasoning_effort": "high"}),
        ("openai-chat", "gpt-4o", "none", {"reasoning_effort": None}),
        ("groq", "openai/gpt-oss-120b", "minimal", {"reasoning_effort": "low"}),
        ("groq", "qwen/qwen3-32b", "high", {"reasoning_effort": "default"}),
        ("ollama", "qwen3", "none", {"think": False}),
        ("ollama", "qwen3", "low", {"think": True}),
        ("ollama", "gpt-oss:20b", "max", {"think": "high"}),
        ("anthropic", "claude-opus-4-6", "xhigh", ADAPTIVE | {"output_config": {"effort": "max"}}),
        ("anthropic", "claude-opus-5-5", "none", ADAPTIVE | {"output_config": {"effort": "low"}}),
        ("bedrock", "us.anthropic.claude-sonnet-5", None, {"inferenceConfig": {"maxTokens": 32000}}),
        ("gemini", "gemini-3-flash", "max", thinking_config(includeThoughts=True, thinkingLevel="HIGH")),
        ("gemini", "gemini-3.8-flash", "minimal", thinking_config(includeThoughts=True, thinkingLevel="LOW")),
        ("gemini", "gemini-2.5-pro", "none", thinking_config(includeThoughts=True, thinkingBudget=512)),
        ("gemini", "gemini-3-pro", "low", thinking_config(includeThoughts=True, thinkingLevel="LOW")),
        ("gemini", "gemini-2.5-pro", "low", thinking_config(includeThoughts=True, thinkingBudget=2048)),
        ("gemini", "gemini-2.5-flash", "none", thinking_config(thinkingBudget=0)),
    ],
)
def test_one_effort_setting(server, name, model, effort, expected):
    body = body_for(server, name, model=model, reasoning=effort)
    assert {key: body.get(key) for key in expected} == expected


@pytest.mark.parametrize("limit", [1025, 5000])
def test_a_thinking_budget_fits_within_the_limit(server, limit):
    body = body_for(server, "anthropic", model="claude-haiku-4-5", reasoning="max", max_tokens=limit)
    assert 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"] == limit


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("openai", "max_output_tokens"),
        ("azure", "max_completion_tokens"),
        ("ollama", "num_predict"),
        ("vllm", "max_tokens"),
        ("bedrock", "maxTokens"),
        ("vertex", "maxOutputTokens"),
    ],
)
def test_the_token_limit_and_a_temperature_of_zero_are_sent(server, name, field):
    sent = json.dumps(body_for(server, name, max_tokens=77, temperature=0))
    assert f'"{field}": 77' in sent and '"temperature": 0' in sent


@pytest.mark.parametrize(
    ("name", "model", "settings", "sentence"),
    [
        ("openai", "m", {"stop": "END"}, "no stop sequences.*openai-chat"),
        ("openai", "m", {"reasoning": "hard"}, "one of none, minimal"),
        ("openai", "m", {"temperature": "0.2"}, "temperature must be a small number"),
        ("openai", "m", {"top_p": float("nan")}, "top_p must be a small number"),
        ("gemini", "m", {"stop": 5}, "text or a list of texts"),
        ("openai", "m", {"top_k": 1}, "top_k is not a model setting.*extra_body"),
        ("openai", "m", {"seed": 1}, "no seed.*openai-chat"),
        ("anthropic", "m", {"logprobs": True}, "takes no logprobs"),
        ("gemini", "m", {"logprobs": 21}, "up to 20"),
        ("openai", "gpt-5-mini", {"temperature": 0}, "takes no temperature; leave it out"),
        ("openai", "gpt-5.2", {"top_p": 0.5, "reasoning": "low"}, "while it reasons.*reasoning='none'"),
        ("openai", "gpt-4o", {"reasoning": "low"}, "cannot reason"),
        ("anthropic", "claude-sonnet-4-6", {"temperature": 0.2, "reasoning": "low"}, "while it reasons"),
        ("anthropic", "claude-haiku-4-5", {"temperature": 0.2, "top_p": 0.9}, "not both"),
        ("bedrock", "us.amazon.nova-pro-v1:0", {"cache": "1h"}, "leave out cache"),
        ("bedrock", "qwen.qwen3-32b-v1:0", {"stop": "END"}, "takes no stop"),
        ("groq", "m", {"takes": {"pdf": True}}, "no field 'pdf'"),
        ("openai", "m", {"extra_body": "{}"}, "must be a dict"),
        ("gemini", "m", {"cache": "1h"}, "leave out cache"),
        ("groq", "m", {"cache": "2h"}, "True, False or '1h'"),
        ("anthropic", "claude-opus-4-7", {"temperature": 0}, "no temperature"),
        ("anthropic", "claude-3-5-haiku-latest", {"reasoning": "low"}, "cannot reason"),
        ("vertex", "claude-haiku-4-5@20251001", {"reasoning": "low", "max_tokens": 1024}, "set max_tokens above"),
        ("bedrock", "amazon.nova-pro-v1:0", {"reasoning": "none"}, "only for Claude"),
    ],
)
def test_a_setting_that_cannot_be_honoured_fails_where_it_is_written(server, name, model, settings, sentence):
    with pytest.raises((ValueError, TypeError), match=sentence):
        server.provider(name).model(model, **settings)


def test_the_newer_anthropic_version_has_no_sampling(server):
    with pytest.raises(ValueError, match="2026-10-21 has no temperature"):
        server.provider("anthropic", api_version="2026-10-21").model("claude-haiku-4-5", temperature=0)


@pytest.mark.parametrize(
    ("name", "model", "cache", "marks"),
    [
        ("anthropic", "claude-haiku-4-5", None, 2),
        ("anthropic", "claude-haiku-4-5", False, 0),
        ("vertex", "claude-haiku-4-5", "1h", 2),
        ("bedrock", "us.anthropic.claude-sonnet-4-6", None, 2),
        ("bedrock", "us.anthropic.claude-sonnet-4-6", False, 0),
        ("bedrock", "anthropic.claude-3-haiku-20240307-v1:0", None, 0),
        ("bedrock", "us.amazon.nova-pro-v1:0", None, 1),
        ("bedrock", "meta.llama4", None, 0),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/x", True, 1),
        ("openrouter", "anthropic/claude-sonnet-4.5", None, 1),
        ("openrouter", "~anthropic/claude-opus-latest", None, 1),
        ("openrouter", "openai/gpt-5", None, 0),
    ],
)
def test_caching_is_asked_for_where_it_must_be_and_can_be(server, name, model, cache, marks):
    server.script(call("add", a=1, b=2), "3")
    Agent(server.provider(name).model(model, cache=cache), instructions="Be brief.", tools=[add]).invoke("Go")
    sent = last_sent(server)
    assert sent.count("cache_control") + sent.count("cachePoint") == marks and ('"ttl": "1h"' in sent) == (
        cache == "1h"
    )


def test_mistral_gets_ids_of_nine_characters_that_stay_the_same(server):
    server.script(call("add", a=1, b=2), "3")
    history = Agent(server.model("anthropic"), tools=[add]).invoke("Go").messages[:3]
    first, second = (body_for(server, "mistral", history)["messages"][2]["tool_call_id"] for _ in range(2))
    assert first == second and len(first) == 9 and first.isalnum()


def test_bedrock_refuses_a_new_web_address_but_not_a_history_with_one(server):
    linked = UserMessage(text="Look", media=(Media.from_url("https://example.com/a.png"),))
    with pytest.raises(ValueError, match="cannot fetch.*from_bytes"):
        server.provider("bedrock").complete(model="m", messages=[linked])
    assert "cannot be shown" in json.dumps(body_for(server, "bedrock", [linked, AssistantMessage(text="A cat."), *HI]))
    stored = UserMessage(text="Look", media=(Media.from_url("s3://bucket/a.pdf"), PDF, PDF))
    documents = [block["document"] for block in body_for(server, "bedrock", [stored])["messages"][0]["content"][1:]]
    assert (
        documents[0]["source"] == {"s3Location": {"uri": "s3://bucket/a.pdf"}}
        and len({d["name"] for d in documents}) == 3
    )


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    born: datetime.date


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    best: Cat = Field(description="The favourite.")
    tags: set[str] = Field(max_length=3)
    default: str | None = Field(None, min_length=2)
    properties: int


class Tree(BaseModel):
    children: list["Tree"]


class Forest(BaseModel):
    trees: list[Tree]


HOME = {
    "pet": {"kind": "dog", "born": "2020-01-01"},
    "best": {"kind": "cat", "lives": 3},
    "tags": ["a"],
    "default": None,
    "properties": 1,
}


def for_answer(model, mode):
    return schemas.for_answer(schemas.plain(model.model_json_schema()), mode)


@pytest.mark.parametrize("mode", ["strict", "claude", "gemini", "plain"])
def test_an_adapted_schema_keeps_its_shape_and_loses_what_the_vendor_refuses(mode):
    jsonschema = pytest.importorskip("jsonschema")
    adapted, _ = for_answer(Home, mode)
    jsonschema.validate(HOME, adapted)
    assert not jsonschema.Draft202012Validator(adapted).is_valid(HOME | {"pet": {"kind": "cow"}})
    assert adapted["properties"].keys() == HOME.keys()
    assert adapted["properties"]["best"]["description"] == "The favourite."
    text = json.dumps(adapted)
    assert not [
        word for word in ("oneOf", "const", "discriminator", "uniqueItems", "minLength") if f'"{word}":' in text
    ]
    assert "minLength" in text  # the model still reads it, in a description


def test_openai_is_strict_and_claude_has_no_bounds():
    schema, is_strict = for_answer(Home, "strict")
    for node in (schema, schema["properties"]["best"], *schema["properties"]["pet"]["anyOf"]):
        assert is_strict and node["required"] == list(node["properties"]) and node["additionalProperties"] is False
    assert schema["properties"]["best"]["properties"]["lives"]["maximum"] == 9
    cat = for_answer(Home, "claude")[0]["properties"]["best"]
    assert "maximum" not in cat["properties"]["lives"]
    assert (cat["required"], cat["additionalProperties"]) == (["kind"], False)


@pytest.mark.parametrize("field", [dict[str, int], dict, Any, tuple[int, str], list, list[dict[str, str]] | None])
def test_an_open_shape_is_not_sent_as_strict(field):
    model = create_model("Open", value=(field, ...))
    assert for_answer(model, "strict") == (schemas.plain(model.model_json_schema()), False)
    assert for_answer(model, "claude")[0] is None and for_answer(model, "gemini")[0]


MANY_OPTIONAL = create_model("Many", **{f"f{i}": (int, 0) for i in range(25)})


@pytest.mark.parametrize(
    ("name", "model", "output", "tools", "is_native"),
    [
        ("openai", "gpt-5", Forest, [], True),
        ("anthropic", "claude-haiku-4-5", Home, [add], True),
        ("anthropic", "claude-haiku-4-5", Forest, [], False),
        ("anthropic", "claude-haiku-4-5", MANY_OPTIONAL, [], False),
        ("anthropic", "claude-sonnet-4-0", Home, [], False),
        ("bedrock", "claude-haiku-4-5", Home, [], True),
        ("bedrock", "amazon.nova-pro-v1:0", Home, [], False),
        ("bedrock", "us.anthropic.claude-opus-4-7", Home, [], False),
        ("bedrock", "us.deepseek.r1-v1:0", Home, [], False),
        ("bedrock", "mistral.mistral-large-2407-v1:0", Home, [], False),
        ("bedrock", "mistral.mistral-large-3-675b-instruct", Home, [], True),
        ("bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/x", Home, [], False),
        ("gemini", "gemini-3-pro", Home, [add], True),
        ("gemini", "gemini-3-pro", Forest, [], False),
        ("gemini", "gemini-2.5-pro", Home, [], True),
        ("gemini", "gemini-2.5-pro", Home, [add], False),
        ("deepseek", "m", Home, [], False),
    ],
)
def test_a_schema_that_no_mode_serves_goes_in_the_instructions(server, name, model, output, tools, is_native):
    chosen = server.provider(name).model(model)
    request = ModelRequest(
        [UserMessage(text="Hi")], "Be brief.", Agent(chosen, tools=tools).tools, True, output.model_json_schema()
    )
    sent = json.dumps(chosen.encode(request))
    assert ("json_schema" in sent or "responseJsonSchema" in sent) == is_native
    assert ("matches this schema" in sent) != is_native and "Be brief." in sent


def test_anthropic_gets_a_turn_of_one_text_as_a_string_unless_it_is_joined_or_last(server):
    said = [AssistantMessage(text=text) for text in "abc"]
    sent = body_for(server, "anthropic", [*HI, said[0], *HI, *said[1:], *HI], cache=False)["messages"]
    b, c, hi = ({"type": "text", "text": text} for text in ("b", "c", "Hi"))
    assert [turn["content"] for turn in sent] == [[hi], "a", "Hi", [b, c], [hi]]


@pytest.mark.parametrize(("model", "is_plain"), [("us.writer.palmyra-x5-v1:0", True), ("amazon.nova-pro-v1:0", False)])
def test_palmyra_gets_a_failed_result_with_no_status_and_in_its_own_turn(server, model, is_plain):
    unanswered = AssistantMessage(tool_calls=(ToolCall(id="c", name="add", arguments={}),))
    turns = body_for(server, "bedrock", [*HI, unanswered, *HI], model)["messages"]
    result = turns[2]["content"][0]["toolResult"]
    assert ("status" not in result, "failed" in result["content"][0]["text"], len(turns) == 5) == (is_plain,) * 3


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box", "http://box:11434"),
        ("box/llm", "http://box:11434/llm"),
        (":80", "http://localhost:80"),
        ("[::1]", "http://[::1]:11434"),
        ("https://box.test/llm/v1", "https://box.test/llm"),
        ("box:80", "http://box:80"),
        ("https://box.test/", "https://box.test"),
    ],
)
def test_ollamas_own_variable(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert str(create_provider("ollama").endpoint.base_url) == url


def test_a_header_from_an_unset_variable_is_left_out(server):
    server.script("Hello")
    Agent(server.model(headers={"X-Org": None})).invoke("Hi")
    assert "x-org" not in server.requests[0].headers
