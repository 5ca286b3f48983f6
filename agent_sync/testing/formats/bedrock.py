"""The server's side of Bedrock's Converse."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

from agent_sync.testing.formats.common import (
    NAME,
    Frames,
    Json,
    Step,
    calls_of,
    check_steps,
    parsed,
    require,
    require_alternation,
    require_match,
    require_text,
    signature,
)
from agent_sync.testing.script import Reply


def frame(headers: Mapping[str, str], payload: bytes) -> bytes:
    """One frame of AWS's event stream, with text headers."""
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    block = b"".join(bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value for name, value in pairs)
    lengths = struct.pack(">II", len(block) + len(payload) + 16, len(block))
    message = lengths + crc32(lengths).to_bytes(4, "big") + block + payload
    return message + crc32(message).to_bytes(4, "big")


def event(kind: str, **fields: Any) -> bytes:
    """The frame of one event."""
    headers = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    return frame(headers, json.dumps(fields).encode())


def frames(reply: Reply, number: int) -> Frames:
    """A streamed answer."""
    output = [event("messageStart", role="assistant")]
    for index, (start, deltas) in enumerate(_streamed_blocks(reply, number)):
        if start:
            output.append(event("contentBlockStart", contentBlockIndex=index, start=start))
        output += (event("contentBlockDelta", contentBlockIndex=index, delta=delta) for delta in deltas)
        output.append(event("contentBlockStop", contentBlockIndex=index))
    last_stop = [output.pop()] if len(output) > 1 else []
    answer = whole(reply, number)
    stop = event("messageStop", stopReason=answer["stopReason"])
    return output, [*last_stop, stop, event("metadata", usage=answer["usage"], metrics=answer["metrics"])]


def whole(reply: Reply, number: int) -> Json:
    """An unstreamed answer."""
    blocks: list[Json] = []
    if reply.reasoning:
        reasoning = {"text": "".join(reply.reasoning), "signature": signature(number)}
        blocks.append({"reasoningContent": {"reasoningText": reasoning}})
    if reply.texts:
        blocks.append({"text": "".join(reply.texts)})
    blocks += (
        {"toolUse": {"toolUseId": i, "name": name, "input": parsed(text)}} for i, name, text in calls_of(reply, number)
    )
    finished, total = "tool_use" if reply.calls else "end_turn", reply.input_tokens + reply.output_tokens
    return {
        "output": {"message": {"role": "assistant", "content": blocks}},
        "stopReason": {"length": "max_tokens", "refusal": "content_filtered"}.get(reply.end, finished),
        "usage": {"inputTokens": reply.input_tokens, "outputTokens": reply.output_tokens, "totalTokens": total},
        "metrics": {"latencyMs": 0},
    }


def check(body: Json) -> None:
    """Refuse what Bedrock would."""
    require_alternation([message["role"] for message in body["messages"]])
    _check_blocks(body.get("system", []))
    steps = [step for message in body["messages"] for step in _steps(message)]
    check_steps(steps)
    has_calls = any(step.kind == "call" for step in steps)
    require(
        body.get("toolConfig", {}).get("tools") or not has_calls, "toolConfig is required when there are tool blocks"
    )


def _check_blocks(blocks: list[Json]) -> None:
    for block in blocks:
        require(len(block) == 1, "a block must have exactly one key")
        if "text" in block:
            require_text(block["text"])
        elif "document" in block:
            require_match(r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*", block["document"]["name"], "the document name")
            require(any("text" in other for other in blocks), "a document needs a text block beside it")


def _steps(message: Json) -> Iterator[Step]:
    require(message["content"], f"a message with the role {message['role']} is empty")
    _check_blocks(message["content"])
    for block in message["content"]:
        if call := block.get("toolUse"):
            require_match(NAME, call["name"], "the tool name")
            require(isinstance(call["input"], dict), "a toolUse's input must be an object")
            yield Step("call", require_match("[A-Za-z0-9_.:-]{1,64}", call["toolUseId"], "the toolUseId"))
        elif result := block.get("toolResult"):
            _check_blocks(result["content"])
            yield Step("result", result["toolUseId"])
        elif "cachePoint" not in block:
            yield Step(message["role"])


def _streamed_blocks(reply: Reply, number: int) -> Iterator[tuple[Json | None, list[Json]]]:
    if reply.reasoning:
        deltas = [*({"text": text} for text in reply.reasoning), {"signature": signature(number)}]
        yield None, [{"reasoningContent": delta} for delta in deltas]
    if reply.texts:
        yield None, [{"text": text} for text in reply.texts]
    for call_id, name, arguments in calls_of(reply, number):
        yield {"toolUse": {"toolUseId": call_id, "name": name}}, [{"toolUse": {"input": arguments}}]
