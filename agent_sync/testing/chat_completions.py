"""A scripted reply in the Chat Completions format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from agent_sync.testing.script import Reply


def frames(reply: Reply, number: int) -> tuple[list[bytes], list[bytes]]:
    """The frames that carry output, and those that end the stream. `number` counts the server's requests."""
    output = [_frame(choices=[{"index": 0, "delta": delta, "finish_reason": None}]) for delta in _deltas(reply, number)]
    finish = _frame(choices=[{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}])
    return output, [finish, _frame(choices=[], usage=_usage(reply)), b"data: [DONE]\n\n"]


def whole(reply: Reply, number: int) -> dict[str, Any]:
    """The body of an unstreamed answer."""
    message = {"role": "assistant", "content": "".join(reply.texts), "tool_calls": _calls(reply, number) or None}
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return {"id": "scripted", "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}


def _deltas(reply: Reply, number: int) -> Iterator[dict[str, Any]]:
    yield {"role": "assistant", "content": ""}
    yield from ({"reasoning_content": text} for text in reply.reasoning)
    yield from ({"content": text} for text in reply.texts)
    yield from ({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(_calls(reply, number)))


def _calls(reply: Reply, number: int) -> list[dict[str, Any]]:
    return [
        {"id": f"call_{number}_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(reply.calls)
    ]


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.end == "length" else "tool_calls" if reply.calls else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    total = reply.input_tokens + reply.output_tokens
    return {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens, "total_tokens": total}


def _frame(**fields: Any) -> bytes:
    payload = {"id": "scripted", "object": "chat.completion.chunk", "created": 0, "model": "scripted", **fields}
    return f"data: {json.dumps(payload)}\n\n".encode()
