"""The server's side of OpenAI's Responses."""

from __future__ import annotations

import json
from collections.abc import Iterator

from agent_sync.testing.formats.common import (
    NAME,
    Frames,
    Json,
    Step,
    calls_of,
    check_steps,
    named_event,
    require,
    require_match,
    require_text,
    signature,
)
from agent_sync.testing.script import Reply

_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}


def frames(reply: Reply, number: int) -> Frames:
    """A streamed answer."""
    response = whole(reply, number)
    output = [
        named_event("response.created", response=response | {"status": "in_progress", "output": [], "usage": None})
    ]
    for index, item in enumerate(response["output"]):
        output += _item_frames(reply, index, item)
    last_done = [output.pop()] if response["output"] else []
    return output, [*last_done, named_event(f"response.{response['status']}", response=response)]


def whole(reply: Reply, number: int) -> Json:
    """An unstreamed answer."""
    items: list[Json] = []
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": "".join(reply.reasoning)}]
        items.append(
            {"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": signature(number)}
        )
    if reply.texts:
        content = [{"type": "output_text", "text": "".join(reply.texts), "annotations": []}]
        items.append(
            {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content}
        )
    items += (
        {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": arguments}
        for call_id, name, arguments in calls_of(reply, number)
    )
    reason, total = _INCOMPLETE.get(reply.end), reply.input_tokens + reply.output_tokens
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 0,
        "model": "scripted",
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": items,
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens, "total_tokens": total},
    }


def check(body: Json) -> None:
    """Refuse what OpenAI would."""
    items: list[Json] = (
        [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    )
    for item, following in zip(items, [*items[1:], {}], strict=False):
        if item.get("type") == "reasoning":
            require(following.get("id"), "a reasoning item was provided without its required following item")
            require("summary" in item, "a reasoning item has no summary")
            is_stored = body.get("store", True)
            require(is_stored or item.get("encrypted_content") or item.get("content"), "a reasoning item was not found")
    check_steps(step for item in items for step in _steps(item))


def _steps(item: Json) -> Iterator[Step]:
    kind = item.get("type", "message")
    if kind == "function_call":
        require_match(NAME, item["name"], "the function name")
        require_match("fc.{0,62}", item.get("id", "fc"), "the item id")
        require(isinstance(json.loads(item["arguments"]), dict), "arguments must be a JSON object")
        yield Step("call", require_match(".{1,64}", item["call_id"], "the call id"))
    elif kind == "function_call_output":
        yield Step("result", item["call_id"])
    elif kind == "message":
        role, content = item["role"], item["content"]
        require(content, f"a message with the role {role} is empty")
        text_type = "output_text" if role == "assistant" else "input_text"
        for part in [{"type": text_type, "text": content}] if isinstance(content, str) else content:
            if "text" in part:
                require(part["type"] == text_type, f"text with the role {role} must be {text_type}")
                require_text(part["text"])
        if role not in ("system", "developer"):
            yield Step(role)


def _item_frames(reply: Reply, index: int, item: Json) -> Iterator[bytes]:
    place = {"output_index": index, "item_id": item["id"]}
    empty = {key: type(item[key])() for key in ("summary", "encrypted_content", "content", "arguments") if key in item}
    yield named_event("response.output_item.added", output_index=index, item=item | empty)
    if item["type"] == "reasoning":
        for text in reply.reasoning:
            yield named_event("response.reasoning_summary_text.delta", delta=text, summary_index=0, **place)
    elif item["type"] == "message":
        yield named_event(
            "response.content_part.added", part=item["content"][0] | {"text": ""}, content_index=0, **place
        )
        for text in reply.texts:
            yield named_event("response.output_text.delta", delta=text, content_index=0, **place)
    else:
        yield named_event("response.function_call_arguments.delta", delta=item["arguments"], **place)
    yield named_event("response.output_item.done", output_index=index, item=item)
