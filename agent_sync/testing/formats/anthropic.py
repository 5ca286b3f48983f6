"""The server's side of Anthropic's Messages."""

from __future__ import annotations

from collections.abc import Iterator

from agent_sync.testing.formats.common import (
    NAME,
    Frames,
    Json,
    Step,
    calls_of,
    check_steps,
    named_event,
    parsed,
    require,
    require_match,
    require_text,
    signature,
)
from agent_sync.testing.script import Reply

_MOST_CACHE_MARKS = 4


def frames(reply: Reply, number: int) -> Frames:
    """A streamed answer."""
    message = whole(reply, number)
    opening = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 0}}
    output = [named_event("message_start", message=message | opening)]
    for index, (block, deltas) in enumerate(_streamed_blocks(reply, number)):
        output.append(named_event("content_block_start", index=index, content_block=block))
        output += (named_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        output.append(named_event("content_block_stop", index=index))
    last_stop = [output.pop()] if message["content"] else []
    usage = {"output_tokens": reply.output_tokens}
    stop = named_event("message_delta", delta={"stop_reason": message["stop_reason"]}, usage=usage)
    return output, [*last_stop, stop, named_event("message_stop")]


def whole(reply: Reply, number: int) -> Json:
    """An unstreamed answer."""
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": "".join(reply.reasoning), "signature": signature(number)})
    if reply.texts:
        blocks.append({"type": "text", "text": "".join(reply.texts)})
    blocks += (
        {"type": "tool_use", "id": i, "name": name, "input": parsed(text)} for i, name, text in calls_of(reply, number)
    )
    finished = "tool_use" if reply.calls else "end_turn"
    return {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": blocks,
        "stop_reason": {"length": "max_tokens", "refusal": "refusal"}.get(reply.end, finished),
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
    }


def check(body: Json) -> None:
    """Refuse what Anthropic would."""
    require(body["max_tokens"] > body.get("thinking", {}).get("budget_tokens", 0), "max_tokens is too small")
    require("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
    last = body["messages"][-1]
    is_paused = last["role"] == "assistant" and any(b["type"] == "server_tool_use" for b in _blocks(last["content"]))
    check_steps(step for message in body["messages"][: -1 if is_paused else None] for step in _steps(message))
    require(body["messages"][0]["role"] == "user", "the first message must be the user's")
    hosted = [block for message in body["messages"] for block in _blocks(message["content"])]
    calls = {block["id"] for block in hosted if block["type"] in ("server_tool_use", "mcp_tool_use")}
    results = {block["tool_use_id"] for block in hosted if block["type"].endswith("_tool_result")}
    require(results <= calls, "a hosted tool's result has no call")
    if is_paused or all(block["type"] == "tool_result" for block in _blocks(last["content"])):
        results |= {block.get("id") for block in _blocks(body["messages"][-1 if is_paused else -2]["content"])}
    require(calls <= results, "a hosted call has no result")
    blocks = [
        *_blocks(body.get("system", [])),
        *(b for message in body["messages"] for b in _blocks(message["content"])),
    ]
    marks = sum("cache_control" in each for each in (body, *blocks, *body.get("tools", ())))
    require(marks <= _MOST_CACHE_MARKS, "there are too many cache_control marks")


def _blocks(content: str | list[Json]) -> list[Json]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for block in blocks:
        if block["type"] == "text":
            require_text(block["text"])
    return blocks


def _steps(message: Json) -> Iterator[Step]:
    role, blocks = message["role"], _blocks(message["content"])
    require(role in ("user", "assistant"), f"there is no role {role!r}")
    require(blocks, f"a message with the role {role} is empty")
    require("thinking" not in blocks[-1]["type"], "the last block of a message cannot be thinking")
    for block in blocks:
        if block["type"] == "tool_use":
            require_match(NAME, block["name"], "the tool name")
            require(
                role == "assistant" and isinstance(block["input"], dict), "tool_use is the assistant's, with an object"
            )
            yield Step("call", require_match(NAME, block["id"], "the tool_use id"))
        elif block["type"] == "tool_result":
            require(role == "user", "a tool_result must be in a user message")
            _blocks(block.get("content", []))
            yield Step("result", block["tool_use_id"])
        else:
            require(block["type"] != "thinking" or block.get("signature"), "a thinking block has no signature")
            yield Step(role)


def _streamed_blocks(reply: Reply, number: int) -> Iterator[tuple[Json, list[Json]]]:
    if reply.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": text} for text in reply.reasoning]
        signed = {"type": "signature_delta", "signature": signature(number)}
        yield {"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signed]
    if reply.texts:
        yield {"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in reply.texts]
    for call_id, name, arguments in calls_of(reply, number):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        yield block, [{"type": "input_json_delta", "partial_json": arguments}]
