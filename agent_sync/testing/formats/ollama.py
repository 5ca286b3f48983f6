"""The server's side of Ollama's own chat format."""

from __future__ import annotations

import json
from collections.abc import Iterator

from agent_sync.testing.formats.common import Frames, Json, Step, calls_of, check_steps, parsed, require
from agent_sync.testing.script import Reply


def frames(reply: Reply, number: int) -> Frames:
    """A streamed answer."""
    messages: list[Json] = [
        *({"thinking": text} for text in reply.reasoning),
        *({"content": text} for text in reply.texts),
        *({"tool_calls": [call]} for call in _calls(reply, number)),
    ]
    lines = [*(_payload(message, done=False) for message in messages), _payload({}, **_ending(reply))]
    *output, last = (json.dumps(line).encode() + b"\n" for line in lines)
    return output, [last]


def whole(reply: Reply, number: int) -> Json:
    """An unstreamed answer."""
    message = {"content": "".join(reply.texts), "thinking": "".join(reply.reasoning)}
    return _payload(message | {"tool_calls": _calls(reply, number)}, **_ending(reply))


def check(body: Json) -> None:
    """Refuse what Ollama would."""
    check_steps(step for message in body["messages"] for step in _steps(message))


def _steps(message: Json) -> Iterator[Step]:
    require(isinstance(message.get("content", ""), str), "content must be text")
    if message["role"] == "tool":
        yield Step("result", message["tool_call_id"])
    elif message["role"] != "system":
        yield Step(message["role"])
    for call in message.get("tool_calls", ()):
        require(isinstance(call["function"]["arguments"], dict), "arguments must be an object")
        yield Step("call", call["id"])


def _calls(reply: Reply, number: int) -> list[Json]:
    return [
        {"id": call_id, "function": {"name": name, "arguments": parsed(arguments)}}
        for call_id, name, arguments in calls_of(reply, number)
    ]


def _ending(reply: Reply) -> Json:
    counts = {"prompt_eval_count": reply.input_tokens, "eval_count": reply.output_tokens}
    return {"done": True, "done_reason": "length" if reply.end == "length" else "stop", **counts}


def _payload(message: Json, **fields: object) -> Json:
    return {"model": "scripted", "message": {"role": "assistant", "content": "", **message}, **fields}
