"""Signed reasoning goes back unchanged where it is valid, and nowhere else."""

import json

import pytest

from agent_sync import (
    Agent,
    AssistantMessage,
    CancellationToken,
    FallbackModel,
    ModelRequest,
    SystemMessage,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    load_messages,
    tool,
)
from agent_sync.testing import Reply, call, refuse, say
from agent_sync.testing.formats.common import signature
from tests.providers.support import HI, add, answer_to, as_json, body_for, delta, last_sent, sse
from tests.support import hooks

SIGNING = ["openai", "anthropic", "bedrock", "gemini"]
THOUGHT_OUT = say("Adding.", reasoning=["Two ", "sums."], calls=[("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})])
SIGNED = signature(1)
each_signing = pytest.mark.parametrize("name", SIGNING)


def signed_history(server, model, **options):
    server.script(THOUGHT_OUT, "Done.", lambda request: "Fine.")
    return Agent(model, tools=[add], **options).invoke("Go").messages


@each_signing
@pytest.mark.parametrize("stream", [True, False])
def test_a_signature_goes_back_also_after_saving(server, name, stream):
    history = signed_history(server, server.model(name, stream=stream))
    assert last_sent(server).count(SIGNED) == 1
    Agent(server.model(name), tools=[add]).invoke("More", history=load_messages(dump_messages(history)))
    assert last_sent(server).count(SIGNED) == 1


@each_signing
@pytest.mark.parametrize("change", ["model", "host", "version"])
def test_a_signature_stays_away_from_another_origin(server, name, change):
    history = signed_history(server, server.model(name))
    if change == "version":
        history[1] = history[1].replace(replay=history[1].replay | {"version": 2})
    url = server.url.replace("127.0.0.1", "localhost") if change == "host" else server.url
    model = server.provider(name, base_url=url).model("other" if change == "model" else "scripted")
    assert Agent(model, tools=[add]).invoke("More", history=history).content == "Fine."
    assert SIGNED not in last_sent(server) and "Two sums" not in last_sent(server)


def test_the_gemini_api_and_vertex_do_not_get_each_others(server):
    history = signed_history(server, server.model("gemini"))
    Agent(server.model("vertex"), tools=[add]).invoke("More", history=history)
    first, second = (part for part in server.requests[-1].body["contents"][1]["parts"] if "functionCall" in part)
    assert first["thoughtSignature"].startswith("c2tpcF90") and "thoughtSignature" not in second


@each_signing
@pytest.mark.parametrize("text", ["[redacted]", "Addinx.", ""])
@pytest.mark.parametrize("calls", [0, 1, 2])
def test_a_replay_never_overrides_what_a_plugin_rewrote(server, name, text, calls):
    def rewrite(run, message):
        kept = [
            call.replace(id=f"new{i}", arguments={"a": 9, "b": 9}) for i, call in enumerate(message.tool_calls[:calls])
        ]
        return message.replace(text=text, tool_calls=tuple(kept)) if message.tool_calls else None

    history = signed_history(server, server.model(name), plugins=[hooks(after_model=rewrite)])
    Agent(server.model(name), tools=[add]).invoke("More", history=history)
    sent = last_sent(server).replace("\\", "").replace(" ", "")
    assert "Adding." not in sent and text in sent and sent.count('{"a":9,"b":9}') == calls and '"a":1' not in sent


@pytest.mark.parametrize("name", ["anthropic", "bedrock"])
@pytest.mark.parametrize("change", ["instructions", "tools", "earlier message", "system message"])
@pytest.mark.parametrize(("model", "is_bound"), [("claude-opus-5-5", True), ("claude-sonnet-4-5", False)])
def test_bound_thinking_is_left_out_once_its_prefix_has_changed(server, name, change, model, is_bound):
    chosen = server.provider(name).model(model)
    history = signed_history(server, chosen)
    if change == "earlier message":
        history[0] = UserMessage(text="A summary.")
    elif change == "system message":
        history.append(SystemMessage(text="In French."))
    agent = Agent(
        chosen, tools=[] if change == "tools" else [add], instructions="New." if change == "instructions" else None
    )
    agent.invoke("More", history=history)
    assert (SIGNED in last_sent(server)) != is_bound


def test_thinking_that_was_signed_after_the_change_is_kept(server):
    server.script(*[say("Yes.", reasoning=["Hm."])] * 4)
    model = server.provider("anthropic").model("claude-opus-5-5")
    history = Agent(model, instructions="Old.").invoke("1").messages
    for prompt in "23":
        history = Agent(model, instructions="New.").invoke(prompt, history=history).messages
    assert [signature(number) in last_sent(server) for number in (1, 2)] == [False, True]
    Agent(model, instructions="Old.").invoke("4", history=history)
    assert [signature(number) in last_sent(server) for number in (1, 2, 3)] == [True, False, False]


@pytest.mark.parametrize("name", ["anthropic", "bedrock"])
def test_budget_thinking_waits_for_the_end_of_a_tool_loop_that_began_elsewhere(server, name):
    server.script(call("add", a=1, b=2), "3")
    history = Agent(server.model(), tools=[add]).invoke("Go").messages
    for messages, thinks in [(history[:3], False), ([*history[:3], *HI], False), ([*history, *HI], True)]:
        assert (
            "budget_tokens" in json.dumps(body_for(server, name, messages, "claude-haiku-4-5", reasoning="low"))
        ) == thinks
    history = signed_history(server, server.provider(name).model("claude-haiku-4-5", reasoning="low"))
    assert "budget_tokens" in last_sent(server)


def sent_back(server, name, reply, model="m"):
    return body_for(server, name, [*HI, answer_to(server, name, reply, model), *HI], model)


def test_anthropic_gets_its_blocks_in_their_order(server):
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "omitted-but-signed"},
        {"type": "text", "text": "Searching."},
        {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "Found."},
    ]
    unsigned, last = {"type": "thinking", "thinking": "Cut sh"}, {"type": "thinking", "thinking": "x", "signature": "s"}
    reply = as_json({"content": [unsigned, *blocks, last], "stop_reason": "max_tokens"})
    assert sent_back(server, "anthropic", reply)["messages"][1]["content"] == blocks


def test_blank_text_between_blocks_is_not_a_block_of_its_own(server):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    reply = as_json({"content": [{"type": "text", "text": "\n"}, thinking, {"type": "text", "text": "Yes."}]})
    assert sent_back(server, "anthropic", reply)["messages"][1]["content"] == [
        thinking,
        {"type": "text", "text": "\nYes."},
    ]


def message_item(item_id, text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": item_id, "role": "assistant", "status": "completed", "content": content, **fields}


def test_responses_gets_its_items_with_their_ids_and_phases(server):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "whole"}
    items = [
        reasoning,
        message_item("msg_1", "Looking.", phase="commentary"),
        message_item("msg_2", "Yes.", phase="final_answer"),
    ]
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": reasoning | {"encrypted_content": "half"}}
    ]
    events += ({"type": "response.output_item.done", "output_index": i, "item": items[i]} for i in (1, 2, 0))
    reply = sse(*events, {"type": "response.completed", "response": {"output": []}})
    assert sent_back(server, "openai", reply)["input"][1:-1] == items


def test_responses_reasoning_that_is_only_an_id_is_left_out_with_the_other_ids(server):
    reply = as_json(
        {
            "output": [
                {"type": "reasoning", "id": "rs_1", "summary": []},
                message_item("msg_1", "Yes.", phase="final_answer"),
            ]
        }
    )
    expected = {"type": "message", "role": "assistant", "content": "Yes.", "phase": "final_answer"}
    assert sent_back(server, "openai", reply)["input"][1:-1] == [expected]


def test_a_gemini_signature_on_an_empty_part_joins_the_text_and_a_call_keeps_its_id(server):
    parts = [{"text": "Ye"}, {"text": "s."}, {"text": "", "thoughtSignature": "AAAA"}]
    parts.append({"functionCall": {"name": "add", "args": {}, "id": "own"}, "thoughtSignature": "BBBB"})
    reply = sse(
        *({"candidates": [{"content": {"parts": [part]}}]} for part in parts),
        {"candidates": [{"finishReason": "STOP"}]},
    )
    contents = sent_back(server, "gemini", reply)["contents"]
    assert contents[1]["parts"] == [{"text": "Yes.", "thoughtSignature": "AAAA"}, parts[-1]]
    assert contents[2]["parts"][0]["functionResponse"]["id"] == "own"


@pytest.mark.parametrize(
    ("model", "is_kept"), [("moonshot.kimi-k2-thinking", True), ("us.deepseek.r1-v1:0", False), ("claude", False)]
)
def test_bedrock_sends_unsigned_reasoning_only_to_models_that_take_it(server, model, is_kept):
    blocks = [
        {"reasoningContent": {"redactedContent": "AAAA"}},
        {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
        {"text": "Yes."},
    ]
    reply = as_json({"output": {"message": {"content": blocks}}, "stopReason": "end_turn"})
    assert sent_back(server, "bedrock", reply, model)["messages"][1]["content"] == (blocks if is_kept else blocks[::2])


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_chat_reasoning_goes_back_under_the_name_that_it_came_by(server, field):
    reply = sse(delta(**{field: "H"}), delta(**{field: "m."}), delta("stop", content="Yes."))
    assert sent_back(server, "openai-compatible", reply)["messages"][1] == {
        "role": "assistant",
        "content": "Yes.",
        field: "Hm.",
    }


def test_reasoning_details_are_merged_and_sent_back(server):
    def detail(**fields):
        return {"type": "reasoning.text", "index": 0, "format": "f", **fields}

    encrypted = {"type": "reasoning.encrypted", "index": 0, "data": "opaque"}
    fragments = [detail(text="", signature=""), detail(text="H"), detail(text="m."), detail(signature="s"), encrypted]
    reply = sse(
        *(delta(reasoning=f.get("text"), reasoning_details=[f]) for f in fragments), delta("stop", content="Yes.")
    )
    assert answer_to(server, "openrouter", reply).reasoning == "Hm."
    expected = {
        "role": "assistant",
        "content": "Yes.",
        "reasoning_details": [detail(text="Hm.", signature="s"), encrypted],
    }
    assert sent_back(server, "openrouter", reply)["messages"][1] == expected


def test_thinking_parts_and_extra_content_are_sent_back(server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    reply = sse(delta(content=[thinking]), delta("stop", content="Yes."))
    assert sent_back(server, "mistral", reply)["messages"][1]["content"] == [thinking, {"type": "text", "text": "Yes."}]
    extra = {"google": {"thought_signature": "s"}}
    reply = sse(delta("stop", tool_calls=[{"id": "", "function": {"name": "add"}, "extra_content": extra}]))
    assert sent_back(server, "openai-compatible", reply)["messages"][1]["tool_calls"][0]["extra_content"] == extra


def test_deepseek_gets_reasoning_content_with_every_call(server):
    server.script(call("add", a=1, b=2), "3")
    history = Agent(server.model("gemini"), tools=[add]).invoke("Go").messages
    assert body_for(server, "deepseek", history[:3])["messages"][1]["reasoning_content"] == ""


STORED_V1 = """{"format":"agent_sync.messages","version":1,"messages":[{"role":"user","text":"Hi"},
{"role":"assistant","text":"Yes.","reasoning":"Hm.","model":"claude-opus-5-5","provider":"anthropic","api":"anthropic",
"replay":{"version":1,"origin":"anthropic:claude-opus-5-5@127.0.0.1","prefix":"509ef49f2c2e75a42bc12602bf4c7588",
"parts":[{"block":{"type":"thinking","thinking":"Hm.","signature":"s"}},{"text":4}]}}]}"""


def test_a_replay_of_version_1_is_still_sent(server):
    body = body_for(server, "anthropic", [*load_messages(STORED_V1), *HI], "claude-opus-5-5")
    assert [block["type"] for block in body["messages"][1]["content"]] == ["thinking", "text"]


PREFIX = "509ef49f2c2e75a42bc12602bf4c7588"
ADD = {"a": 1, "b": 2}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "s"}
CONTENT = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "s"}}}
DETAILS = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "s"}]}
EXTRA = {"extra_content": {"google": {"thought_signature": "s"}}}
FUNCTION = {"name": "add", "arguments": '{"a":1,"b":2}'}

# What version 1 stored, and what is sent for it. A change to the first needs a new version.
REPLAYS_V1 = {
    "openrouter": (
        {"reasoning_in": "reasoning", "fields": DETAILS, "calls": [EXTRA]},
        lambda body: body["messages"][1],
        {"role": "assistant", "content": "Yes.", "reasoning": "Hm.", **DETAILS}
        | {"tool_calls": [{"id": "c", "type": "function", "function": FUNCTION, **EXTRA}]},
    ),
    "openai": (
        {
            "parts": [
                {"block": REASONING},
                {"text": 4, "fields": {"id": "msg_1"}},
                {"call": True, "fields": {"id": "fc_1"}},
            ]
        },
        lambda body: body["input"][1:-1],
        [REASONING, message_item("msg_1", "Yes."), {"type": "function_call", "id": "fc_1", "call_id": "c", **FUNCTION}],
    ),
    "anthropic": (
        {"prefix": PREFIX, "parts": [{"block": THINKING}, {"text": 4}, {"call": True}]},
        lambda body: body["messages"][1]["content"],
        [THINKING, {"type": "text", "text": "Yes."}, {"type": "tool_use", "id": "c", "name": "add", "input": ADD}],
    ),
    "bedrock": (
        {"prefix": PREFIX, "parts": [{"block": CONTENT}, {"text": 4}, {"call": True}]},
        lambda body: body["messages"][1]["content"],
        [CONTENT, {"text": "Yes."}, {"toolUse": {"toolUseId": "c", "name": "add", "input": ADD}}],
    ),
    "gemini": (
        {"parts": [{"text": 4}, {"call": True, "fields": {"thoughtSignature": "AAAA", "has_id": True}}]},
        lambda body: body["contents"][1]["parts"],
        [{"text": "Yes."}, {"functionCall": {"name": "add", "id": "c", "args": ADD}, "thoughtSignature": "AAAA"}],
    ),
}


@pytest.mark.parametrize("name", REPLAYS_V1)
def test_each_formats_replay_of_version_1_is_still_sent(server, name):
    replay, turn_in, expected = REPLAYS_V1[name]
    stored = json.loads(STORED_V1)
    stored["messages"][1] |= {
        "tool_calls": [{"id": "c", "name": "add", "arguments": ADD}],
        "replay": {"version": 1, "origin": f"{name}:m@127.0.0.1", **replay},
    }
    assert turn_in(body_for(server, name, load_messages(json.dumps(stored)))) == expected


@each_signing
def test_a_plain_answer_stores_no_replay(server, name):
    assert answer_to(server, name, Reply(["Hi"], [("add", "{}")])).replay is None


def test_gemini_gets_back_signed_thoughts_and_parts_that_are_not_ours(server):
    parts = [
        {"text": "Hm.", "thought": True, "thoughtSignature": "AAAA"},
        {"executableCode": {"code": "1"}},
        {"text": "1"},
    ]
    reply = as_json({"candidates": [{"content": {"parts": [{"text": "Unsigned.", "thought": True}, *parts]}}]})
    assert sent_back(server, "gemini", reply)["contents"][1]["parts"] == parts


def test_an_answer_to_a_filled_in_question_keeps_that_question_before_it(server):
    provider, history = server.provider("anthropic"), [*HI, {"role": "assistant", "content": "Hello."}]
    server.script(say("Yes.", reasoning=["Hm."]))
    answer = provider.complete(model="claude-opus-5-5", messages=history)
    sent = body_for(server, "anthropic", [*history, answer, *HI], "claude-opus-5-5")["messages"]
    assert sent[2] == {"role": "user", "content": [{"type": "text", "text": "Continue."}]}
    assert sent[3]["content"][0]["signature"] == SIGNED


NAMING_ID = "functions.look_up_the_weather_forecast_for_a_city:0"


@pytest.mark.parametrize(
    ("name", "api", "made_by", "is_kept"),
    [
        ("openrouter", "openai-chat", "kimi", True),
        ("openrouter", "openai-chat", "other", False),
        ("openai-chat", "openai-chat", "kimi", False),
        ("mistral", "openai-chat", "kimi", False),
        ("bedrock", "bedrock", "kimi", True),
        ("bedrock", "bedrock", "other", False),
        ("bedrock", "openai-chat", "kimi", False),
    ],
)
def test_a_model_gets_its_own_call_ids_back(server, name, api, made_by, is_kept):
    asked = ToolCall(id=NAMING_ID, name="add", arguments={})
    turn = AssistantMessage(tool_calls=(asked,), model=made_by, api=api)
    request = ModelRequest([UserMessage(text="Hi"), turn, ToolResultMessage.error(asked, "No.")])
    assert json.dumps(server.provider(name).model("kimi").encode(request)).count(NAMING_ID) == 2 * is_kept


@pytest.mark.parametrize(
    ("model", "is_bound"), [("anthropic/claude-opus-5.5", True), ("anthropic/claude-haiku-4.5", False), ("m", False)]
)
def test_thinking_is_bound_through_a_router_too(server, model, is_bound):
    detail = {"type": "reasoning.text", "text": "Hm.", "signature": SIGNED}
    answer = answer_to(server, "openrouter", sse(delta("stop", content="Yes.", reasoning_details=[detail])), model)
    assert SIGNED in json.dumps(body_for(server, "openrouter", [*HI, answer, *HI], model))
    changed = body_for(server, "openrouter", [UserMessage(text="A summary."), answer, *HI], model)
    assert (SIGNED in json.dumps(changed)) != is_bound


@each_signing
def test_a_signature_goes_back_after_an_approval(server, name):
    server.script(THOUGHT_OUT, say("Done.", reasoning=["Hm."]), "Fine.")
    agent = Agent(server.model(name), instructions="Add.", tools=[tool(needs_approval=True)(add)])
    paused = agent.invoke("Go")
    result = agent.resume(paused.checkpoint, decisions={each.id: each.arguments["a"] == 1 for each in paused.pending})
    assert last_sent(server).count(SIGNED) == 1
    agent.invoke("More", history=load_messages(dump_messages(result.messages)))
    assert [last_sent(server).count(signature(number)) for number in (1, 2)] == [1, 1]


@each_signing
@pytest.mark.parametrize("kept", [2, 3, None], ids=["no results", "one result", "as cancelled"])
def test_a_signature_goes_back_after_a_cancel_and_mending(server, name, kept):
    token = CancellationToken()

    def add(a: int, b: int) -> None:
        token.cancel()

    server.script(THOUGHT_OUT, say("Well.", reasoning=["Hm."]), "Fine.")
    agent = Agent(server.model(name), tools=[add])
    history = agent.invoke("Go", cancellation_token=token).messages[:kept]
    agent.invoke("More", history=agent.invoke("Next", history=history).messages)
    assert [last_sent(server).count(signature(number)) for number in (1, 2)] == [1, 1]


@each_signing
def test_each_model_of_a_fallback_gets_only_its_own_signatures(server, name):
    first, second = (server.provider(name).model(model) for model in ("first", "second"))
    server.script(refuse(400), THOUGHT_OUT, refuse(400), "Done.")
    assert Agent(FallbackModel(first, second), tools=[add]).invoke("Go").content == "Done."
    assert [signature(2) in json.dumps(request.body) for request in server.requests[2:]] == [False, True]
