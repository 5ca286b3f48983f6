"""The server's side of Chat Completions."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from agent_sync.testing.formats.common import (
    NAME,
    Frames,
    Json,
    Step,
    calls_of,
    check_steps,
    event,
    require,
    require_match,
    require_text,
)
from agent_sync.testing.script import Reply

_HEAD = {"id": "scripted", "created": 0, "model": "scripted"}


def frames(reply: Reply, number: int) -> Frames:
    """A streamed answer."""
    output = [_frame(choices=[{"index": 0, "delta": delta, "finish_reason": None}]) for delta in _deltas(reply, number)]
    finish = _frame(choices=[{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}])
    return output, [finish, _frame(choices=[], usage=_usage(reply)), b"data: [DONE]\n\n"]


def whole(reply: Reply, number: int) -> Json:
    """An unstreamed answer."""
    message = {"role": "assistant", "content": "".join(reply.texts), "tool_calls": _calls(reply, number) or None}
    if reply.reasoning:
        message["reasoning_content"] = "".join(reply.reasoning)
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return {**_HEAD, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}


def check(body: Json) -> None:
    """Refuse what OpenAI would."""
    require(body.get("tools") != [], "tools is empty")
    require("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
    require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
    check_steps(step for message in body["messages"] for step in _steps(message))


def _steps(message: Json) -> Iterator[Step]:
    role, content = message["role"], message.get("content")
    require(role in ("system", "developer", "user", "assistant", "tool"), f"there is no role {role!r}")
    require(content or message.get("tool_calls"), f"a message with the role {role} is empty")
    require(message.get("tool_calls") != [], "tool_calls is empty")
    for part in [{"type": "text", "text": content}] if content and isinstance(content, str) else content or ():
        if part["type"] == "text":
            require_text(part["text"])
        else:
            require(role == "user" or part["type"] in ("thinking", "refusal"), "only a user message can hold media")
    if role == "tool":
        yield Step("result", message["tool_call_id"])
    elif role in ("user", "assistant"):
        yield Step(role)
    for call in message.get("tool_calls") or ():
        require_match(NAME, call["function"]["name"], "the function name")
        require(isinstance(json.loads(call["function"]["arguments"]), dict), "arguments must be a JSON object")
        yield Step("call", require_match(".{1,40}", call["id"], "the call id"))


def _deltas(reply: Reply, number: int) -> Iterator[Json]:
    yield {"role": "assistant", "content": ""}
    yield from ({"reasoning_content": text} for text in reply.reasoning)
    yield from ({"content": text} for text in reply.texts)
    yield from ({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(_calls(reply, number)))


def _calls(reply: Reply, number: int) -> list[Json]:
    return [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls_of(reply, number)
    ]


def _finish_reason(reply: Reply) -> str:
    return {"length": "length", "refusal": "content_filter"}.get(reply.end, "tool_calls" if reply.calls else "stop")


def _usage(reply: Reply) -> dict[str, int]:
    total = reply.input_tokens + reply.output_tokens
    return {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens, "total_tokens": total}


def _frame(**fields: Any) -> bytes:
    return event({**_HEAD, "object": "chat.completion.chunk", **fields})
