"""OpenAI's Chat Completions format, as its many servers speak it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_sync.chunks import Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta, UsageReport
from agent_sync.errors import BrokenStreamError, ProviderError
from agent_sync.jsontext import decode_json, encode_json
from agent_sync.messages import AssistantMessage, Media, Message, StopReason, Usage, UserMessage, split_parts
from agent_sync.providers.faults import stream_error
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.wire import ModelSettings
from agent_sync.transport.sse import read_block, split_blocks

_STOP_REASONS: dict[str, StopReason] = {"length": "length", "model_length": "length", "content_filter": "refusal"}
_BRIDGE = {"role": "assistant", "content": "(interrupted)"}


@dataclass
class ChatCompletions:
    """The defaults are the dialect that most servers accept."""

    max_tokens_field: str = "max_tokens"
    alternate_roles: bool = True
    api: str = "openai-chat"

    def path(self, model: str, stream: bool) -> str:
        return "/chat/completions"

    def encode(self, model: str, request: ModelRequest, settings: ModelSettings, stream: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"model": model, "messages": self._encode_messages(request)}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
                }
                for t in request.tools
            ]
            if not request.allow_tools:
                body["tool_choice"] = "none"
        if request.output_schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "output", "schema": request.output_schema},
            }
        optional = {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop": settings.stop,
            self.max_tokens_field: settings.max_tokens,
        }
        return body | {name: value for name, value in optional.items() if value is not None}

    def _encode_messages(self, request: ModelRequest) -> list[dict[str, Any]]:
        encoded: list[dict[str, Any]] = []
        if request.instructions:
            encoded.append({"role": "system", "content": request.instructions})
        previous = ""
        for message in _with_tool_media_as_user_turns(request.messages):
            if message.role == "assistant":
                item = _encode_assistant(message)
            elif message.role == "tool":
                item = {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.text}
            elif message.role == "user" and message.media:
                item = {"role": "user", "content": [_encode_part(part) for part in split_parts(message)]}
            else:
                item = {"role": message.role, "content": message.text}
            role = item["role"]
            if self.alternate_roles and role == previous != "tool":
                item["content"] = _join_content(encoded.pop()["content"], item["content"])
            elif self.alternate_roles and previous == "tool" and role == "user":
                encoded.append(dict(_BRIDGE))
            encoded.append(item)
            previous = role
        return encoded

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        answer = _Answer()
        for block in split_blocks(body, keep_last=True):
            data = read_block(block)[1]
            if not data:
                continue
            try:
                payload = decode_json(data)
            except ValueError:
                if data.strip() == b"[DONE]":
                    break
                if answer.finish_reason:
                    continue
                raise BrokenStreamError("The stream holds an event that is not whole JSON.", retryable=True) from None
            yield from answer.read(payload, "delta")
        else:
            if not answer.finish_reason:
                raise BrokenStreamError("The stream ended before the answer did.", retryable=True)
        yield answer.finish()

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        answer = _Answer()
        yield from answer.read(payload, "message")
        if not payload.get("choices"):
            raise ProviderError("The answer has no choices; check that base_url serves Chat Completions.")
        yield answer.finish()


def _with_tool_media_as_user_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """A tool message holds only text here, so media follow the last result of their turn."""
    held: list[Media] = []
    for message in messages:
        if message.role == "tool":
            held += (media.replace(position=None) for media in message.media)
        elif held:
            yield UserMessage.trusted(text="Attached by the tools above:", media=tuple(held))
            held = []
        yield message
    if held:
        yield UserMessage.trusted(text="Attached by the tools above:", media=tuple(held))


def _encode_assistant(message: AssistantMessage) -> dict[str, Any]:
    if not message.tool_calls:
        return {"role": "assistant", "content": message.text}
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": encode_json(c.arguments).decode()}}
        for c in message.tool_calls
    ]
    return {"role": "assistant", "content": message.text or None, "tool_calls": calls}


def _encode_part(part: str | Media) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": part.as_url()}}
    return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": part.as_url()}}


def _join_content(first: Any, second: Any) -> Any:
    if not second:
        return first
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [part for side in (first, second) for part in ([_encode_part(side)] if isinstance(side, str) else side)]


@dataclass(slots=True)
class _Call:
    position: int
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def is_followed_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Whether a fragment at this call's index opens another call. Some servers use one index or id for all."""
        if call_id and self.id and call_id != self.id:
            return bool(name)
        if not (name and self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        if name == self.name and not arguments.strip():
            return False
        try:
            decode_json("".join(self.arguments))
        except ValueError:
            return False
        return True


class _Answer:
    """What must be remembered from one payload to the next."""

    def __init__(self) -> None:
        self.finish_reason = ""
        self._refused = False
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}

    def read(self, payload: dict[str, Any], key: str) -> list[Chunk]:
        if payload.get("error"):
            raise stream_error(payload)
        chunks: list[Chunk] = []
        usage = payload.get("usage")
        if choices := payload.get("choices"):
            choice = choices[0]
            if delta := choice.get(key):
                text = delta.get("content")
                if text and type(text) is str and len(delta) == 1:
                    chunks.append(TextDelta(text))
                else:
                    chunks += self._read_delta(delta, whole=key == "message")
            if reason := choice.get("finish_reason"):
                if reason == "error":
                    raise stream_error(choice)
                self.finish_reason = reason
                usage = usage or choice.get("usage")
        if usage:
            chunks.append(UsageReport(_read_usage(usage)))
        return chunks

    def finish(self) -> Finish:
        return Finish("refusal" if self._refused else _STOP_REASONS.get(self.finish_reason, "stop"))

    def _read_delta(self, delta: dict[str, Any], whole: bool) -> Iterator[Chunk]:
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            yield ReasoningDelta(str(reasoning))
        if text := delta.get("content"):
            yield TextDelta(text if isinstance(text, str) else "".join(part.get("text", "") for part in text))
        if refusal := delta.get("refusal"):
            self._refused = True
            yield TextDelta(str(refusal))
        for position, fragment in enumerate(delta.get("tool_calls") or ()):
            yield self._read_call(fragment, position if whole else fragment.get("index"))

    def _read_call(self, fragment: dict[str, Any], index: object) -> ToolCallDelta:
        function = fragment.get("function") or {}
        call_id, name = str(fragment.get("id") or ""), str(function.get("name") or "")
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = encode_json(arguments).decode()
        call = self._by_index.get(index)
        if call and call_id and call_id != call.id:
            call = next((known for known in reversed(self._calls) if known.id == call_id), call)
        if call is None or call.is_followed_by(call_id, name, arguments):
            call = _Call(len(self._calls), call_id)
            self._calls.append(call)
        self._by_index[index] = call
        name = name.removeprefix(call.name)
        call.name += name
        if arguments:
            call.arguments.append(arguments)
        return ToolCallDelta(call.position, call_id, name, arguments)


def _read_usage(usage: dict[str, Any]) -> Usage:
    prompt = int(usage.get("prompt_tokens") or 0)
    cache = usage.get("prompt_tokens_details") or {}
    return Usage.trusted(
        input_tokens=prompt,
        # Some servers count reasoning only in the total.
        output_tokens=max(int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0) - prompt),
        cache_read_tokens=int(cache.get("cached_tokens") or 0),
        cache_write_tokens=int(cache.get("cache_write_tokens") or 0),
        reasoning_tokens=int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
    )
