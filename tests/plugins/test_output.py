import dataclasses
import json
import socket
import sys
import typing
from typing import Literal

import pytest
from pydantic import BaseModel

from agent_sync import Agent, Conversation, Limits, OutputValidationError, RunError, deny_pattern, output_guardrail
from agent_sync.testing import ScriptedModel, call, say
from tests.support import texts


class City(BaseModel):
    name: str
    people: int


class Tree(BaseModel):
    children: list["Tree"]


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("output_type", "answer", "expected"),
    [
        (City, '```json\n{"name": "Oslo", "people": 7}\n```', City(name="Oslo", people=7)),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
        (Point, '{"x": 1}', Point(1)),
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (list[int], "[1, 2]", [1, 2]),
        (dict[str, int], '{"value": {"a": 1}}', {"a": 1}),
        (dict[str, int], '{"a": 1, "b": 2}', {"a": 1, "b": 2}),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Point | None, '{"value": null}', None),
        (None, "Plain text", "Plain text"),
    ],
)
def test_any_type_is_asked_for_as_an_object_and_validated(output_type, answer, expected):
    model = ScriptedModel(answer)
    assert Agent(model, output_type=output_type).invoke("Go").output == expected
    assert output_type is None or model.requests[0].output_schema["type"] == "object"


def test_an_invalid_answer_goes_back_with_the_reason_and_is_not_kept():
    def census() -> int:
        return 7

    good = '{"name": "Oslo", "people": 7}'
    model = ScriptedModel(call("census"), '{"name": "Oslo", "people": "many"}', good)
    result = Agent(model, tools=[census], output_type=City).invoke("Go")
    assert texts(result.messages) == ["Go", "", "7", good] and result.output.people == 7
    assert all(part in model.requests[2].messages[-1].text for part in ('"many"', "people: Input should be"))


def test_the_run_fails_once_the_retries_are_spent():
    model = ScriptedModel(lambda request: "no")
    with pytest.raises(RunError) as caught:
        Agent(model, output_type=City, limits=Limits(max_output_retries=1)).invoke("Go")
    assert isinstance(caught.value.__cause__, OutputValidationError) and len(model.requests) == 2


def test_a_run_that_did_not_complete_has_no_output():
    with pytest.raises(RunError, match="max_tokens"):
        _ = Agent(ScriptedModel(say('{"x": 1}', end="length")), output_type=Point).invoke("Go").output


def test_partial_objects_follow_the_text_that_made_them():
    run = Agent(ScriptedModel(say('{"name": "Os', 'lo", "peo', 'ple": 7}')), output_type=City).stream("Go")
    seen = [
        event.value if event.type == "partial_output" else "text"
        for event in run
        if event.type in ("partial_output", "message_update")
    ]
    assert seen == ["text", {"name": "Os"}, "text", {"name": "Oslo"}, "text", {"name": "Oslo", "people": 7}]


def test_a_long_answer_is_not_parsed_again_for_each_delta():
    run = Agent(ScriptedModel(say(*json.dumps({"value": list(range(20_000))}))), output_type=list[int]).stream("Go")
    sizes = [len(event.value) for event in run if event.type == "partial_output" and event.value]
    assert sum(sizes) < 100 * 20_000 and sizes[-1] == len(run.result().output) == 20_000


def test_a_type_that_json_cannot_express_is_refused():
    with pytest.raises(TypeError, match="output_type"):
        Agent(ScriptedModel(), output_type=socket.socket)


def test_a_blocked_answer_leaves_no_value_behind():
    agent = Agent(ScriptedModel('{"x": 4111}'), output_type=Point, guardrails=[output_guardrail(deny_pattern("4111"))])
    events = [event.to_dict() for event in agent.stream("Go")]
    assert events[-1]["result"]["extras"] == {} and "partial_output" not in [event["type"] for event in events]


class Filter(BaseModel):
    max_price: int | None = None


def test_an_envelope_with_a_wrong_value_is_not_taken_for_the_value():
    model = ScriptedModel('{"value": {"max_price": "cheap"}}', '{"max_price": 5}')
    assert Agent(model, output_type=Filter | None).invoke("Go").output == Filter(max_price=5)


def test_each_follow_up_has_its_own_tries():
    chat = Conversation(Agent(ScriptedModel(*["bad", "{}"] * 3), output_type=Filter))
    chat.follow_up("2")
    chat.follow_up("3")
    assert chat.prompt("1").output == Filter()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pydantic takes it")
def test_the_standard_typed_dict_is_refused_with_its_cure():
    with pytest.raises(TypeError, match="typing_extensions"):
        Agent(ScriptedModel(), output_type=typing.TypedDict("Point", {"x": int}))
