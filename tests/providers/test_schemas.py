"""Tool schemas as people and MCP servers write them, and typed output beside tools."""

import copy
import json
import random

import pytest
from pydantic import BaseModel, Field

from agent_sync import Agent, Limits, Tool
from agent_sync.providers import schemas
from agent_sync.providers.profiles import Profile
from agent_sync.testing import call
from tests.providers.support import FORMATS, add, body_for

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def holding(**properties):
    return {"type": "object", "properties": properties}


TREE = holding(children={"type": "array", "items": {"$ref": "#"}})
CHOICE = {"oneOf": [holding(k={"const": k}, **{k: TEXT}) | {"required": ["k", k]} for k in "ab"]}
CASES = {
    "nothing": ({}, holding()),
    "a definition": (
        holding(a={"$ref": "#/definitions/A~1B", "description": "Mine."})
        | {"definitions": {"A/B": TEXT}, "$schema": "x"},
        holding(a=TEXT | {"description": "Mine."}),
    ),
    "another property": (holding(a=TEXT, b={"$ref": "#/properties/a"}), holding(a=TEXT, b=TEXT)),
    "nowhere": (holding(a={"$ref": "#/$defs/Gone"}, b={"$ref": "other.json#/a"}), holding(a={}, b={})),
    "a root reference": ({"$ref": "#/$defs/A", "properties": {}, "$defs": {"A": holding(a=TEXT)}}, holding(a=TEXT)),
    "allOf": (
        {"allOf": [holding(a=TEXT) | {"required": ["a"]}, holding(b=TEXT) | {"required": ["b"]}]},
        holding(a=TEXT, b=TEXT) | {"required": ["b", "a"]},
    ),
    "arrays": (
        holding(a={"type": "array"}, b={"type": ["array", "null"], "items": True}),
        holding(a={"type": "array", "items": {}}, b={"type": ["array", "null"], "items": {}}),
    ),
    "a tuple": (
        holding(a={"type": "array", "items": [TEXT, NUMBER]}),
        holding(a={"type": "array", "prefixItems": [TEXT, NUMBER], "items": {"anyOf": [TEXT, NUMBER]}}),
    ),
    "old drafts": (
        holding(a={"type": "int", "required": True, "minimum": 0, "exclusiveMinimum": True}, b={"type": "any"}, c=True),
        holding(a={"type": "integer", "exclusiveMinimum": 0}, b={}, c={}),
    ),
    "a required name with no property": ({"required": ["a"]}, holding(a={}) | {"required": ["a"]}),
    "properties named as keywords": (holding(type=TEXT, items=TEXT, id=TEXT, const=TEXT),) * 2,
    "a choice": (
        CHOICE,
        holding(k={"anyOf": [{"enum": ["a"]}, {"enum": ["b"]}]}, a=TEXT, b=TEXT)
        | {"required": ["k"], "description": 'Give one of these sets of properties: [["k","a"],["k","b"]]'},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_schema_is_made_plain_and_the_original_is_kept(case):
    given, expected = CASES[case]
    before = copy.deepcopy(given)
    assert schemas.for_tool(given, Profile()) == expected and given == before


@pytest.mark.parametrize("name", [*FORMATS, "ollama", "groq"])
def test_every_format_accepts_them_all(server, name):
    odd = holding(**{"$filter": TEXT | {"description": "An OData filter."}})
    given = [*(given for given, _ in CASES.values()), TREE, odd]
    tools = [Tool(f"tool_{number}", "", schema) for number, schema in enumerate(given)]
    model = "claude-sonnet-4-6" if name in ("anthropic", "bedrock") else "m"
    assert "An OData filter." in json.dumps(body_for(server, name, model=model, tools=tools))


def test_recursion_stays_where_it_can_and_ends_in_a_type_elsewhere():
    jsonschema = pytest.importorskip("jsonschema")
    check = jsonschema.Draft202012Validator(schemas.for_tool(TREE, Profile()))
    assert check.is_valid({"children": [{"children": []}]}) and not check.is_valid({"children": [{"children": [1]}]})
    assert schemas.for_tool(TREE, Profile(refs=False))["properties"]["children"]["items"] == {"type": "object"}


@pytest.mark.parametrize("refs", [True, False])
def test_definitions_that_double_at_each_level_stay_small(refs):
    levels = {f"L{n}": holding(a={"$ref": f"#/$defs/L{n + 1}"}, b={"$ref": f"#/$defs/L{n + 1}"}) for n in range(40)}
    schema = holding(a={"$ref": "#/$defs/L0"}) | {"$defs": levels}
    assert len(json.dumps(schemas.for_tool(schema, Profile(refs=refs)))) < 50_000


def test_whatever_a_server_publishes_becomes_a_valid_schema():
    jsonschema, pick = pytest.importorskip("jsonschema"), random.Random(1)
    keys = ["type", "items", "properties", "required", "anyOf", "oneOf", "allOf", "$ref", "enum", "const", "$defs", "a"]

    def value(depth):
        if depth and pick.random() < 0.7:
            children = {key: value(depth - 1) for key in pick.sample(keys, 2)}
            return children if pick.random() < 0.7 else list(children.values())
        return pick.choice([None, True, False, 3, "array", "#", "#/$defs/a", [], {}, ["a"]])

    for _ in range(400):
        fitted = schemas.for_tool({key: value(3) for key in pick.sample(keys, 3)}, Profile())
        jsonschema.Draft202012Validator.check_schema(fitted)


def test_ollama_is_shown_the_constraints_that_it_would_drop(server):
    schema = holding(day={"type": "string", "format": "date"}, kind={"const": "a"})
    sent = body_for(server, "ollama", tools=[Tool("f", "", schema)])["tools"][0]["function"]["parameters"]
    assert sent == holding(day=TEXT | {"description": '{"format":"date"}'}, kind={"enum": ["a"]})


class Sum(BaseModel):
    total: int = Field(description="Rounded upwards")


def has_format(request):
    return "response_format" in request.body or "format" in request.body


@pytest.mark.parametrize("name", ["ollama", "vllm", "groq", "openai-compatible"])
def test_a_grammar_is_used_only_while_no_tool_may_be_called(server, name):
    server.script(call("add", a=1, b=2), '{"total": 3}', '{"total": 3}')
    agent = Agent(server.model(name), tools=[add], output_type=Sum, limits=Limits(max_turns=2))
    assert agent.invoke("Go").content == '{"total": 3}'
    assert Agent(server.model(name), output_type=Sum).invoke("Go").output == Sum(total=3)
    assert [(has_format(each), "tools" in each.body) for each in server.requests] == [(0, 1), (1, 0), (1, 0)]
    assert all("Rounded upwards" in json.dumps(each.body["messages"]) for each in server.requests)


def test_an_answer_in_words_is_held_to_the_schema_only_once_a_tool_has_run(server):
    server.script("I could add them.", call("add", a=1, b=2), "It is 3.", '{"total": 3}')
    assert Agent(server.model("ollama"), tools=[add], output_type=Sum).invoke("Go").output == Sum(total=3)
    assert [has_format(each) for each in server.requests] == [False, False, False, True]
    assert [each["role"] for each in server.requests[0].body["messages"]] == ["user"]


def test_a_profile_can_be_corrected(server):
    server.script('{"total": 3}')
    model = server.provider().model("m", takes={"schema_with_tools": True, "sees_schema": True})
    Agent(model, tools=[add], output_type=Sum).invoke("Go")
    assert has_format(server.requests[0]) and len(server.requests[0].body["messages"]) == 1
