"""Google's generateContent format, of the Gemini API and Vertex AI."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from agent_sync.chunks import Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta, UsageReport
from agent_sync.errors import ProviderError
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
from agent_sync.providers.formats.reading import (
    as_arguments,
    as_count,
    as_text,
    checked,
    ended_early,
    json_events,
    usage_report,
)
from agent_sync.providers.formats.transcript import portable_name, system_text, turns, with_tool_media_as_user_turns
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.replay import Layout, pieces
from agent_sync.providers.wire import ANSWER_IS_WHOLE, Json, ModelSettings, WireFormat, present

# What Google says to send with a call that another model made: "skip_thought_signature_validator" in base64.
_NO_SIGNATURE = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="
_BUDGETS = {"minimal": 512, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 24576}
_UNFINISHED = "FINISH_REASON_UNSPECIFIED"
_FILTERED = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR", "IMAGE_")
_FAILED = (
    "MALFORMED_",
    "UNEXPECTED_TOOL_CALL",
    "TOO_MANY_TOOL_CALLS",
    "MISSING_THOUGHT_SIGNATURE",
    "LANGUAGE",
    "OTHER",
)


class Gemini(WireFormat):
    """A model whose name does not say Gemini 1 or 2 is taken to be Gemini 3 or later."""

    api = "gemini"
    retry_statuses = frozenset({408, 429, 500, 502, 503, 504, 529})

    def __init__(self, root: str = "") -> None:
        self._root = root

    def path(self, model: str, stream: bool) -> str:
        resource = quote(model if "/" in model else f"models/{model}", safe="/@")
        return f"{self._root}/{resource}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"

    def encode(self, model: str, request: ModelRequest, settings: ModelSettings, stream: bool) -> Json:
        is_old = re.search(r"gemini-[12]\b", model) is not None
        has_schema_mode = not (is_old and request.tools) and not request.forced_tool
        schema = schemas.for_gemini(request.output_schema) if request.output_schema and has_schema_mode else None
        system = system_text(request if schema else schemas.with_schema_in_instructions(request))
        messages = with_tool_media_as_user_turns(request.messages) if is_old else request.messages
        encoder = _Encoder(signs=not is_old)
        tools = [
            present(name=t.name, description=t.description, parametersJsonSchema=t.parameters) for t in request.tools
        ]
        return present(
            systemInstruction=system and {"parts": [{"text": system}]},
            contents=turns(messages, _encode_part, encoder.parts, lambda message: True, assistant="model", key="parts"),
            tools=tools and [{"functionDeclarations": tools}],
            toolConfig=tools and present(functionCallingConfig=_encode_choice(request)),
            generationConfig=present(
                maxOutputTokens=settings.max_tokens,
                temperature=settings.temperature,
                topP=settings.top_p,
                stopSequences=settings.stop_sequences,
                thinkingConfig=settings.reasoning and _encode_effort(settings.reasoning, is_old),
                responseMimeType=schema and "application/json",
                responseJsonSchema=schema,
            ),
        )

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        return _decode(json_events(body), {})

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        if isinstance(payload, list):  # a stream, from a proxy that dropped `alt=sse`
            return _decode((checked(each, "candidates", "promptFeedback", "usageMetadata") for each in payload), {})
        checked(payload, "candidates", "promptFeedback")
        return _decode([payload], {"finishReason": "STOP"} if payload.get("candidates") else {})


def _encode_choice(request: ModelRequest) -> Json | None:
    if choice := request.forced_tool:
        return {"mode": "ANY"} if choice == "required" else {"mode": "ANY", "allowedFunctionNames": [choice]}
    return None if request.allow_tools else {"mode": "NONE"}


def _encode_effort(effort: str, is_old: bool) -> Json:
    if effort == "none":
        return {"thinkingBudget": 0}
    depth = (
        {"thinkingBudget": _BUDGETS[effort]} if is_old else {"thinkingLevel": effort.replace("max", "xhigh").upper()}
    )
    return {"includeThoughts": True, **depth}


class _Encoder:
    """Encodes the messages of one request. A result is matched with its call by name, and by id if it had one."""

    def __init__(self, signs: bool) -> None:
        self._signs = signs
        self._calls: dict[str, Json] = {}

    def parts(self, message: UserMessage | AssistantMessage | ToolResultMessage) -> list[Json]:
        if message.role == "user":
            return [_encode_part(part) for part in split_parts(message)]
        if message.role == "assistant":
            parts = [self._piece(value, fields) for value, fields in pieces(message)]
            if message.tool_calls and self._signs:
                next(part for part in parts if "functionCall" in part).setdefault("thoughtSignature", _NO_SIGNATURE)
            return parts
        response = {
            **self._calls[message.tool_call_id],
            "response": {"error" if message.is_error else "output": message.text},
        }
        if message.media:
            response["parts"] = [_encode_part(media) for media in message.media]
        return [{"functionResponse": response}]

    def _piece(self, value: str | ToolCall | Json, fields: Json) -> Json:
        if isinstance(value, str):
            return {"text": value, **fields}
        if isinstance(value, dict):
            return value
        call = self._calls[value.id] = {"name": portable_name(value.name)}
        if fields.get("has_id"):
            call["id"] = value.id
        return {"functionCall": {**call, "args": value.arguments}, **_signature(fields)}


def _encode_part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"text": part}
    if part.url:
        return {"fileData": {"mimeType": part.media_type, "fileUri": part.url}}
    return {"inlineData": {"mimeType": part.media_type, "data": part.data}}


def _signature(part: Json) -> Json:
    return {"thoughtSignature": part["thoughtSignature"]} if part.get("thoughtSignature") else {}


def _decode(payloads: Iterable[Json], ending: Json) -> Iterator[Chunk]:
    """`ending` stands until a candidate brings a finish reason; a stream has none to begin with."""
    layout, calls = Layout(), 0
    usage: Json = {}
    for payload in payloads:
        if counts := payload.get("usageMetadata"):
            if not usage:  # each event has provisional counts; the first serve a cancelled call
                yield _read_usage(counts)
            usage = counts if "promptTokenCount" in counts or not usage else usage
        if not (candidates := payload.get("candidates")):
            if (payload.get("promptFeedback") or {}).get("blockReason"):
                ending = {"finishReason": "SAFETY"}
            continue
        candidate = candidates[0]
        for part in (candidate.get("content") or {}).get("parts") or ():
            if "functionCall" in part:
                call = part["functionCall"]
                layout.add_call(_signature(part) | ({"has_id": True} if call.get("id") else {}))
                yield ToolCallDelta(
                    calls, as_text(call.get("id")), as_text(call["name"]), as_arguments(call.get("args"))
                )
                calls += 1
            elif part.get("thought") and "text" in part:
                if _signature(part):
                    layout.add_block(part)
                if reasoning := as_text(part["text"]):
                    yield ReasoningDelta(reasoning)
            elif "text" in part or part.keys() <= {"thoughtSignature"}:
                text = as_text(part.get("text"))
                layout.add_text(len(text), _signature(part) if "thoughtSignature" in part else None)
                if text:
                    yield TextDelta(text)
            else:
                layout.add_block(part)
        if (candidate.get("finishReason") or _UNFINISHED) != _UNFINISHED:
            ending = candidate
            yield ANSWER_IS_WHOLE
    if not ending:
        raise ended_early()
    if usage:
        yield _read_usage(usage)
    yield Finish(_stop_reason(ending), layout.replay())


def _stop_reason(candidate: Json) -> StopReason:
    reason = as_text(candidate["finishReason"])
    if reason.startswith(_FAILED):
        raise ProviderError(
            f"The model stopped with {reason}: {as_text(candidate.get('finishMessage'))[:500] or 'ask again.'}"
        )
    return (
        "refusal" if reason.startswith(_FILTERED) else "length" if reason in ("MAX_TOKENS", "CONTINUATION") else "stop"
    )


def _read_usage(usage: Json) -> UsageReport:
    thoughts = as_count(usage.get("thoughtsTokenCount"))
    return usage_report(
        input=usage.get("promptTokenCount"),
        output=as_count(usage.get("candidatesTokenCount")) + thoughts,
        read=usage.get("cachedContentTokenCount"),
        reasoning=thoughts,
    )
