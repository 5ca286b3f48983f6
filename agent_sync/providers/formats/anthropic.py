"""Anthropic's Messages format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from agent_sync.chunks import Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta, UsageReport
from agent_sync.errors import ProviderError
from agent_sync.jsontext import decode_json
from agent_sync.messages import (
    AssistantMessage,
    Media,
    StopReason,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    split_parts,
)
from agent_sync.providers.formats import schemas
from agent_sync.providers.formats.claude import claude
from agent_sync.providers.formats.reading import (
    as_arguments,
    as_count,
    as_text,
    checked,
    ended_early,
    json_events,
    usage_report,
)
from agent_sync.providers.formats.transcript import (
    portable_id,
    portable_name,
    system_text,
    turns,
    with_choice_in_instructions,
)
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.replay import Layout, pieces
from agent_sync.providers.wire import Json, ModelSettings, WireFormat, present

DEFAULT_VERSION = "2023-06-01"

_VERSION_WITHOUT_SAMPLING = "2026-10-21"
_STOP_REASONS: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


class AnthropicMessages(WireFormat):
    """`version` is the API version that the provider announces."""

    api = "anthropic"

    def __init__(self, version: str = DEFAULT_VERSION) -> None:
        self.version = version

    def check(self, model: str, settings: ModelSettings) -> None:
        claude(model).check(settings)
        if settings.samples and self.version[-10:] >= _VERSION_WITHOUT_SAMPLING:
            raise ValueError(
                f"Anthropic's API version {self.version} has no temperature or top_p; leave them, or api_version=, out."
            )

    def binds_reasoning(self, model: str) -> bool:
        return claude(model).binds_thinking

    def path(self, model: str, stream: bool) -> str:
        return "/v1/messages"

    def encode(self, model: str, request: ModelRequest, settings: ModelSettings, stream: bool) -> Json:
        traits = claude(model)
        request = request if traits.can_be_forced else with_choice_in_instructions(request)
        schema = schemas.for_claude(request.output_schema) if request.output_schema and traits.has_schema_mode else None
        text = system_text(request if schema else schemas.with_schema_in_instructions(request))
        system = [_encode_part(text)] if text else []
        tools = [present(name=t.name, description=t.description, input_schema=t.parameters) for t in request.tools]
        messages = turns(request.messages, _encode_part, _encode_message, bare_text=True)
        if settings.cache is not False:  # one prefix that all conversations share, and one for this conversation
            for block in (*(system or tools)[-1:], messages[-1]["content"][-1]):
                block["cache_control"] = settings.cache_marker("ephemeral")
        body = traits.thinking(settings, request)
        if schema:
            body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
        return body | present(
            model=model,
            max_tokens=traits.max_tokens(settings),
            system=system,
            messages=messages,
            tools=tools,
            tool_choice=tools and _encode_choice(request),
            stream=stream or None,
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_sequences=settings.stop_sequences,
        )

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        answer = _Answer()
        for event in json_events(body):
            kind = event.get("type")
            if kind == "content_block_delta":
                delta = event["delta"]
                if text := as_text(delta.get("text")):
                    answer.layout.add_text(len(text))
                    yield TextDelta(text)
                else:
                    yield from answer.extend(event.get("index"), delta)
            elif kind == "content_block_start":
                yield from answer.start(event.get("index"), event["content_block"])
            elif kind == "message_start":
                yield from answer.read_message(event["message"])
            elif kind == "message_delta":
                yield from answer.read_message({**(event.get("delta") or {}), "usage": event.get("usage")})
            elif kind == "message_stop":
                yield from answer.end()
                return
        raise ended_early()

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        answer = _Answer()
        yield from answer.read_message(checked(payload, "content"))
        yield from answer.end()


def _encode_choice(request: ModelRequest) -> Json | None:
    if choice := request.forced_tool:
        return {"type": "any"} if choice == "required" else {"type": "tool", "name": choice}
    return None if request.allow_tools else {"type": "none"}


def _encode_message(message: UserMessage | AssistantMessage | ToolResultMessage) -> list[Json]:
    if message.role == "assistant":
        return [_encode_piece(value) for value, _ in pieces(message)]
    content = [_encode_part(part) for part in split_parts(message)] if message.media else [_encode_part(message.text)]
    if message.role == "user":
        return content
    result = {"type": "tool_result", "tool_use_id": portable_id(message.tool_call_id), "content": content}
    return [{**result, "is_error": True} if message.is_error else result]


def _encode_piece(value: str | ToolCall | Json) -> Json:
    if isinstance(value, str):
        return _encode_part(value)
    if isinstance(value, dict):
        return value
    return {
        "type": "tool_use",
        "id": portable_id(value.id),
        "name": portable_name(value.name),
        "input": value.arguments,
    }


def _encode_part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = (
        {"type": "url", "url": part.url}
        if part.url
        else {"type": "base64", "media_type": part.media_type, "data": part.data}
    )
    return {"type": "image" if part.media_type.startswith("image/") else "document", "source": source}


class _Block:
    """A block other than text, and the deltas of each of its fields. `call` is its position among our calls."""

    def __init__(self, fields: Json, call: int | None) -> None:
        self.fields, self.call = fields, call
        self.deltas: dict[str, list[str]] = {}

    def close(self) -> bool:
        """Put the deltas in place, and say whether the block can be sent back."""
        for name, deltas in self.deltas.items():
            if name != "partial_json":
                self.fields[name] = as_text(self.fields.get(name)) + "".join(deltas)
                continue
            try:
                self.fields["input"] = decode_json("".join(deltas))
            except ValueError:
                return False
        return self.fields.get("type") != "thinking" or bool(self.fields.get("signature"))


class _Answer:
    def __init__(self) -> None:
        self.layout = Layout()
        self._blocks: list[_Block] = []
        self._by_index: dict[object, _Block] = {}
        self._calls = 0
        self._usage: Json = {}
        self._stop_reason = ""

    def read_message(self, message: Json) -> Iterator[Chunk]:
        self._stop_reason = as_text(message.get("stop_reason")) or self._stop_reason
        for block in message.get("content") or ():
            yield from self.start(None, block)
        if usage := message.get("usage"):
            self._usage |= {name: count for name, count in usage.items() if count is not None}
            yield _read_usage(self._usage)

    def start(self, index: object, fields: Json) -> Iterator[Chunk]:
        kind = fields.get("type")
        if kind == "text":
            if text := as_text(fields.get("text")):
                self.layout.add_text(len(text))
                yield TextDelta(text)
            return
        block = self._by_index[index] = _Block(fields, self._calls if kind == "tool_use" else None)
        self._blocks.append(block)
        if block.call is not None:
            self._calls += 1
            self.layout.add_call()
            yield ToolCallDelta(block.call, as_text(fields.get("id")), as_text(fields["name"]))
        else:
            self.layout.add_block(fields)
            if kind == "thinking" and (thinking := as_text(fields.get("thinking"))):
                yield ReasoningDelta(thinking)

    def extend(self, index: object, delta: Json) -> Iterator[Chunk]:
        for name in ("partial_json", "thinking", "signature", "content"):
            if (more := delta.get(name)) and isinstance(more, str):
                block = self._by_index[index]
                block.deltas.setdefault(name, []).append(more)
                if block.call is not None:
                    yield ToolCallDelta(block.call, arguments=more)
                elif name == "thinking":
                    yield ReasoningDelta(more)

    def end(self) -> Iterator[Chunk]:
        if self._stop_reason == "schema_enforcement_failed":
            raise ProviderError("The model could not keep to the schema, so its answer was discarded; ask again.")
        for block in self._blocks:
            if block.call is None:
                if not block.close():
                    block.fields.clear()
            elif not block.deltas and (arguments := as_arguments(block.fields.get("input"))):
                yield ToolCallDelta(block.call, arguments=arguments)
        yield Finish(_STOP_REASONS.get(self._stop_reason, "stop"), self.layout.replay())


def _read_usage(usage: Json) -> UsageReport:
    read, written = as_count(usage.get("cache_read_input_tokens")), as_count(usage.get("cache_creation_input_tokens"))
    return usage_report(
        input=as_count(usage.get("input_tokens")) + read + written,
        output=usage.get("output_tokens"),
        read=read,
        written=written,
        reasoning=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
    )
