"""The scripted server refuses what vendors refuse, so that acceptance by it means something."""

import copy

import pytest
import requests

from agent_sync import Agent, AssistantMessage, ToolCall, ToolResultMessage, UserMessage
from agent_sync.testing import InvalidRequestError, ScriptedServer, check_request, check_transcript, say
from tests.providers.support import HI, add, each_format


@pytest.fixture
def good(server, name):
    """The format, a body of a prompt, two calls and their results, and the list of turns in that body."""
    server.script(say("Adding.", reasoning=["Hm."], calls=[("add", {"a": 1, "b": 2})] * 2), "Done.")
    Agent(server.model(name), tools=[add]).invoke("Go")
    request = server.requests[1]
    body = copy.deepcopy(request.body)
    return request.api, body, body.get("messages") or body.get("input") or body["contents"]


def replace_everywhere(value, old, new):
    for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
        if item == old:
            value[key] = new
        elif isinstance(item, (dict, list)):
            replace_everywhere(item, old, new)


DAMAGE = {
    "a result is missing": lambda turns: turns.pop(),
    "results come twice": lambda turns: turns.append(turns[-1]),
    "the calls are missing": lambda turns: turns.__delitem__(slice(1, -1)),
    "the user interrupts": lambda turns: turns.insert(-1, turns[0]),
    "there is no turn": lambda turns: turns.clear(),
    "blank text": lambda turns: replace_everywhere(turns, "Adding.", " "),
    "an empty prompt": lambda turns: replace_everywhere(turns, "Go", ""),
    "a bad name": lambda turns: replace_everywhere(turns, "add", "add up"),
    "a turn is not an object": lambda turns: turns.append("Hi"),
}


@each_format
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_transcript_is_refused(good, damage):
    api, body, turns = good
    check_request(api, body)
    DAMAGE[damage](turns)
    with pytest.raises(InvalidRequestError, match=f"Invalid {api} request"):
        check_request(api, body)


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("openai-chat", lambda body, turns: replace_everywhere(turns, "call_1_1", "call_1_0"), "used twice"),
        ("openai-chat", lambda body, turns: replace_everywhere(turns, "call_1_1", "x" * 41), "call id"),
        ("openai-chat", lambda body, turns: replace_everywhere(turns, '{"a":1,"b":2}', '{"a":1,'), "malformed"),
        ("openai-chat", lambda body, turns: turns.append({"role": "assistant", "content": "So"}), "must end with"),
        ("openai", lambda body, turns: turns[2].pop("id"), "required following item"),
        ("openai", lambda body, turns: turns[1].pop("encrypted_content"), "not found"),
        ("anthropic", lambda body, turns: turns[1]["content"][0].pop("signature"), "no signature"),
        (
            "anthropic",
            lambda body, turns: turns[2]["content"].insert(0, {"type": "text", "text": "Hi"}),
            "straight after",
        ),
        ("anthropic", lambda body, turns: replace_everywhere(turns, "call_1_1", "functions.add:1"), "tool_use id"),
        ("anthropic", lambda body, turns: body.pop("max_tokens"), "max_tokens"),
        ("bedrock", lambda body, turns: body.pop("toolConfig"), "toolConfig"),
        ("bedrock", lambda body, turns: turns.append(turns[0]), "alternate"),
        ("gemini", lambda body, turns: turns[1]["parts"][1].pop("thoughtSignature"), "thoughtSignature"),
        ("gemini", lambda body, turns: turns[2]["parts"].pop(), "no result"),
    ],
)
def test_each_vendors_own_rules(good, damage, problem):
    api, body, turns = good
    damage(body, turns)
    with pytest.raises(InvalidRequestError, match=problem):
        check_request(api, body)


@pytest.mark.parametrize("strict", [True, False])
def test_a_refusal_is_a_400_that_uses_no_reply(strict):
    with ScriptedServer("Fine.", strict=strict) as server:
        response = requests.post(f"{server.url}/v1/chat/completions", json={"messages": []}, timeout=10)
        assert (response.status_code, bool(server.requests[0].refusal)) == (400 if strict else 200, strict)
        if strict:
            assert "must end with" in response.text and Agent(server.model()).invoke("Hi").content == "Fine."


def test_check_transcript_mends_nothing():
    called = AssistantMessage(tool_calls=(ToolCall(id="c", name="add", arguments={}),))
    result = ToolResultMessage(tool_call_id="c", text="3")
    for sound in ([], HI, [*HI, called, result]):
        check_transcript(sound)
    for broken in ([called], [result], [called, UserMessage(text="Wait"), result], [called, result] * 2):
        with pytest.raises(InvalidRequestError):
            check_transcript([*HI, *broken])
