"""Amazon Bedrock's Converse format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from agent_sync.chunks import Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta, UsageReport
from agent_sync.errors import ProviderError
from agent_sync.jsontext import decode_json, encode_json
from agent_sync.messages import (
    AssistantMessage,
    Media,
    Message,
    StopReason,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    split_parts,
)
from agent_sync.providers.faults import stream_error
from agent_sync.providers.formats import schemas
from agent_sync.providers.formats.claude import claude
from agent_sync.providers.formats.reading import as_arguments, as_count, as_text, checked, ended_early, usage_report
from agent_sync.providers.formats.transcript import (
    portable_id,
    portable_name,
    system_text,
    turns,
    with_choice_in_instructions,
    with_tool_media_as_user_turns,
)
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.replay import Layout, pieces
from agent_sync.providers.wire import ANSWER_IS_WHOLE, Json, ModelSettings, WireFormat, present
from agent_sync.transport.aws_events import Headers, read_frames

_STOP_REASONS: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "refusal",
    "content_filtered": "refusal",
}
_EFFORT_FIELDS = {"gpt-oss": "reasoning_effort", "qwen": "reasoning_config"}
_OWN_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_NO_SCHEMA_MODE = (
    r"amazon\.|nova|llama|writer\.|cohere\.|ai21\.|deepseek\.r1|claude-opus-4-[78]"
    r"|pixtral|mixtral|mistral-(7b|small|large-2)|application-inference-profile"
)
_DOCUMENT_FORMATS = {"plain": "txt", "markdown": "md"}


class BedrockConverse(WireFormat):
    """What a model takes is judged by its id. An ARN that names no family gets what all of them take."""

    api = "bedrock"
    retry_statuses = frozenset({429, 500, 502, 503, 504})

    def check(self, model: str, settings: ModelSettings) -> None:
        if "claude" in model:
            claude(model).check(settings)
        elif settings.reasoning == "none":
            raise ValueError("Bedrock can turn reasoning off only for Claude; leave out reasoning=, or use 'low'.")

    def binds_reasoning(self, model: str) -> bool:
        return claude(model).binds_thinking

    def path(self, model: str, stream: bool) -> str:
        return f"/model/{quote(model, safe='')}/{'converse-stream' if stream else 'converse'}"

    def encode(self, model: str, request: ModelRequest, settings: ModelSettings, stream: bool) -> Json:
        traits = claude(model)
        if not (traits.can_be_forced and re.search("claude|nova", model)):
            request = with_choice_in_instructions(request)
        has_schema_mode = request.output_schema and traits.has_schema_mode and not re.search(_NO_SCHEMA_MODE, model)
        schema = schemas.for_claude(request.output_schema or {}) if has_schema_mode else None
        text = system_text(request if schema else schemas.with_schema_in_instructions(request))
        system: list[Json] = [{"text": text}] if text else []
        encoder = _Encoder(model, request.messages)
        messages = encoder.encode()
        if _is_cached(model) if settings.cache is None else settings.cache:
            last = messages[-1]["content"]
            # Only Claude takes a cache point after a tool result, and none does after a document.
            takes_point = "text" in last[-1] or ("claude" in model and "document" not in last[-1])
            for blocks in filter(None, (system, last if takes_point else None)):
                blocks.append({"cachePoint": settings.cache_marker("default")})

        own_fields, effort = _encode_effort(model, settings, request)
        has_budget = "budget_tokens" in own_fields.get("thinking", ())
        spec = schema and {"jsonSchema": {"name": "output", "schema": encode_json(schema).decode()}}
        return present(
            system=system,
            messages=messages,
            toolConfig=present(tools=_encode_tools(request, encoder.called), toolChoice=_encode_choice(request)),
            inferenceConfig=present(
                maxTokens=traits.max_tokens(settings) if has_budget else settings.max_tokens,
                temperature=settings.temperature,
                topP=settings.top_p,
                stopSequences=settings.stop_sequences,
            ),
            outputConfig=present(textFormat=spec and {"type": "json_schema", "structure": spec}, effort=effort),
            additionalModelRequestFields=own_fields,
        )

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        answer, stop_reason, has_usage = _Answer(), None, False
        for headers, payload in read_frames(body):
            kind = headers.get(":event-type")
            if kind == "contentBlockDelta":
                event = decode_json(payload)
                if text := as_text(event["delta"].get("text")):
                    answer.layout.add_text(len(text))
                    yield TextDelta(text)
                else:
                    yield from answer.extend(event.get("contentBlockIndex"), event["delta"])
            elif kind == "contentBlockStart":
                event = decode_json(payload)
                yield from answer.start(event.get("contentBlockIndex"), event.get("start") or {})
            elif kind == "messageStop":
                stop_reason = as_text(decode_json(payload).get("stopReason"))
                yield ANSWER_IS_WHOLE
            elif kind == "metadata" and (usage := decode_json(payload).get("usage")):
                has_usage = True
                yield _read_usage(usage)
            elif headers.get(":message-type") in ("exception", "error"):
                raise _frame_error(headers, payload)
            if has_usage and stop_reason is not None:
                break
        if stop_reason is None:
            raise ended_early()
        yield answer.finish(stop_reason)

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        answer = _Answer()
        for index, block in enumerate(checked(payload, "output")["output"]["message"].get("content") or ()):
            cited = (block.get("citationsContent") or {}).get("content") or ()
            if text := as_text(block.get("text")) or "".join(part.get("text", "") for part in cited):
                answer.layout.add_text(len(text))
                yield TextDelta(text)
            if reasoning := block.get("reasoningContent"):
                block = {"reasoningContent": reasoning.get("reasoningText") or reasoning}
            yield from answer.start(index, block)
            yield from answer.extend(index, block)
        if usage := payload.get("usage"):
            yield _read_usage(usage)
        yield answer.finish(as_text(payload.get("stopReason")))


def _is_cached(model: str) -> bool:
    if "claude" in model:
        return claude(model).version >= (3, 7) or claude(model) == ("haiku", (3, 5))
    return "amazon.nova" in model


def _encode_effort(model: str, settings: ModelSettings, request: ModelRequest) -> tuple[Json, str | None]:
    """The model family's own fields, or else Converse's effort."""
    if "claude" in model:
        return claude(model).thinking(settings, request), None
    effort = "low" if settings.reasoning == "minimal" else settings.reasoning
    own = {name: effort for family, name in _EFFORT_FIELDS.items() if effort and family in model}
    return own, None if own else effort


def _encode_choice(request: ModelRequest) -> Json | None:
    if choice := request.forced_tool:
        return {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    return None


def _encode_tools(request: ModelRequest, called: set[str]) -> list[Json]:
    tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
    if not tools:  # a history with calls is refused unless there are tools
        empty = {"type": "object", "properties": {}}
        tools = [(name, "No longer available. Do not call it.", empty) for name in sorted(called)]
    return [
        {"toolSpec": present(name=name, description=description, inputSchema={"json": schema})}
        for name, description, schema in tools
    ]


class _Encoder:
    """Encodes the messages of one request, and notes the tools `called` in them."""

    def __init__(self, model: str, messages: Sequence[Message]) -> None:
        self._model, self._messages = model, messages
        self._documents = 0
        self._ids: dict[str, str] = {}
        self.called: set[str] = set()

    def encode(self) -> list[Json]:
        messages = self._messages if "claude" in self._model else with_tool_media_as_user_turns(self._messages)
        return turns(messages, lambda text: {"text": text}, self._blocks, self._needs_own_turn)

    def _needs_own_turn(self, message: UserMessage) -> bool:
        has_document = any(not media.media_type.startswith("image/") for media in message.media)
        return has_document or re.search(r"llama|mistral|writer\.", self._model) is not None

    def _blocks(self, message: UserMessage | AssistantMessage | ToolResultMessage) -> list[Json]:
        if message.role == "assistant":
            is_own = message.model == self._model and message.api == BedrockConverse.api
            for call in message.tool_calls:  # some models read the tool's name from their own ids
                self._ids[call.id] = portable_id(call.id, _OWN_ID) if is_own else portable_id(call.id)
            return [block for value, _ in pieces(message) if (block := self._piece(value))]
        content: list[Json] = [{"text": message.text}]
        if message.media:
            is_new = message is self._messages[-1] and message.role == "user"
            content = [{"text": p} if isinstance(p, str) else self._media(p, is_new) for p in split_parts(message)]
            if not message.text and any("document" in block for block in content):
                content.insert(0, {"text": "See the attached document."})
        if message.role == "user":
            return content
        result = {"toolUseId": self._ids.get(message.tool_call_id, message.tool_call_id), "content": content}
        if message.is_error and "writer." in self._model:  # the one family that refuses a status
            content.insert(0, {"text": "The tool failed."})
        elif message.is_error:
            result["status"] = "error"
        return [{"toolResult": result}]

    def _piece(self, value: str | ToolCall | Json) -> Json | None:
        if isinstance(value, str):
            return {"text": value}
        if isinstance(value, ToolCall):
            self.called.add(name := portable_name(value.name))
            return {"toolUse": {"toolUseId": self._ids[value.id], "name": name, "input": value.arguments}}
        reasoning = value["reasoningContent"].get("reasoningText")
        is_unsigned = reasoning and "signature" not in reasoning
        return None if is_unsigned and re.search(r"claude|deepseek\.r1|^arn:", self._model) else value

    def _media(self, media: Media, is_new: bool) -> Json:
        if media.url and not media.url.startswith("s3://"):
            if is_new:
                raise ProviderError("Bedrock does not fetch web addresses; attach the file with Media.from_bytes().")
            return {"text": f"(An attachment that cannot be shown: {media.url})"}  # the history must stay sendable
        source = {"s3Location": {"uri": media.url}} if media.url else {"bytes": media.data}
        kind, _, subtype = media.media_type.partition("/")
        if kind == "image":
            return {"image": {"format": subtype, "source": source}}
        self._documents += 1  # names must differ, and have few characters to choose from
        words = re.findall(r"[A-Za-z0-9()\[\]-]+", (media.name or "document")[:100])
        name = " ".join([*words, f"({self._documents})"])
        return {"document": {"format": _DOCUMENT_FORMATS.get(subtype, subtype), "name": name, "source": source}}


class _Answer:
    def __init__(self) -> None:
        self.layout = Layout()
        self._calls: dict[object, int] = {}
        self._reasoning: dict[object, tuple[Json, dict[str, list[str]]]] = {}

    def start(self, index: object, block: Json) -> Iterator[Chunk]:
        if (call := block.get("toolUse")) and call.get("type") != "server_tool_use":
            position = self._calls.setdefault(index, len(self._calls))
            self.layout.add_call()
            yield ToolCallDelta(position, as_text(call.get("toolUseId")), as_text(call["name"]))

    def extend(self, index: object, delta: Json) -> Iterator[Chunk]:
        if (call := delta.get("toolUse")) and index in self._calls:
            yield ToolCallDelta(self._calls[index], arguments=as_arguments(call.get("input")))
        elif reasoning := delta.get("reasoningContent"):
            if index not in self._reasoning:
                self._reasoning[index] = ({}, {})
                self.layout.add_block(self._reasoning[index][0])
            for name in ("text", "signature", "redactedContent"):
                if more := as_text(reasoning.get(name)):
                    self._reasoning[index][1].setdefault(name, []).append(more)
                    if name == "text":
                        yield ReasoningDelta(more)

    def finish(self, stop_reason: str) -> Finish:
        if stop_reason.startswith("malformed"):
            raise ProviderError(f"The model's answer was discarded as {stop_reason}; ask again.")
        for block, deltas in self._reasoning.values():
            fields = {name: "".join(more) for name, more in deltas.items()}
            if redacted := fields.get("redactedContent"):
                block["reasoningContent"] = {"redactedContent": redacted}
            elif fields:
                block["reasoningContent"] = {"reasoningText": {"text": "", **fields}}
        return Finish(_STOP_REASONS.get(stop_reason, "stop"), self.layout.replay())


def _frame_error(headers: Headers, payload: bytes) -> ProviderError:
    kind = headers.get(":exception-type") or headers.get(":error-code")
    try:
        fields = decode_json(payload)
    except ValueError:
        fields = {"message": headers.get(":error-message") or kind}
    return stream_error({"error": {**fields, "type": kind}})


def _read_usage(usage: Json) -> UsageReport:
    read, written = as_count(usage.get("cacheReadInputTokens")), as_count(usage.get("cacheWriteInputTokens"))
    total = as_count(usage.get("inputTokens")) + read + written
    return usage_report(input=total, output=usage.get("outputTokens"), read=read, written=written)
