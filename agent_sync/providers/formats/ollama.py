"""Ollama's own chat format. At its OpenAI-compatible address, a history that does not fit loses turns in silence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from agent_sync.chunks import Additions, Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta
from agent_sync.jsontext import decode_json
from agent_sync.messages import Message
from agent_sync.providers.formats.reading import (
    as_arguments,
    as_logprobs,
    as_text,
    checked,
    ended_early,
    usage_report,
)
from agent_sync.providers.formats.transcript import (
    GO_ON,
    file_data,
    function_tools,
    lacks_question,
    portable_name,
    system_text,
)
from agent_sync.providers.wire import FittedRequest, Json, WireFormat, present


class OllamaChat(WireFormat):
    """Asks the server to refuse a history that does not fit, and to stop an answer at the end of the window."""

    api = "ollama"
    streams_json = True

    def path(self, model: str, stream: bool) -> str:
        return "/api/chat"

    def encode(self, request: FittedRequest) -> Json:
        settings = request.settings
        messages = [_encode_message(message) for message in request.messages if message.role != "system"]
        if system := system_text(request):
            messages.insert(0, {"role": "system", "content": system})
        if lacks_question(request):
            messages.append({"role": "user", "content": GO_ON})
        think: str | bool | None = settings.reasoning
        if think and request.profile.effort_style == "switch":
            think = think != "none"
        return present(
            model=request.model,
            messages=messages,
            stream=request.stream,
            truncate=False,
            shift=False,
            tools=function_tools(request),
            format=request.output_schema or (request.wants_json and "json") or None,
            think=think,
            logprobs=settings.wants_logprobs,
            top_logprobs=settings.top_logprobs,
            options=present(
                num_predict=request.max_tokens,
                temperature=settings.temperature,
                top_p=settings.top_p,
                stop=settings.stop_sequences,
                seed=settings.seed,
            ),
        )

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        return _decode(map(decode_json, _lines(body)))

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        return _decode([payload])


def _encode_message(message: Message) -> Json:
    item: Json = {"role": message.role, "content": message.text}
    if message.role == "assistant":
        calls = [
            {"id": call.id, "function": {"name": portable_name(call.name), "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        return item | present(tool_calls=calls, thinking=message.reasoning if calls else None)
    if message.role == "tool":
        return item | present(tool_call_id=message.tool_call_id, tool_name=message.tool_name)
    return item | present(images=[file_data(media) for media in getattr(message, "media", ())])


def _lines(body: Iterator[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    for piece in body:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            if (line := b"".join([*held, end])).strip():
                yield line
            held.clear()
        held.append(rest)
    if (line := b"".join(held)).rstrip().endswith(b"}"):  # anything else was cut off
        yield line


def _decode(payloads: Iterable[Json]) -> Iterator[Chunk]:
    calls = 0
    for payload in payloads:
        message = checked(payload, "message", "done").get("message") or {}
        if reasoning := as_text(message.get("thinking")):
            yield ReasoningDelta(reasoning)
        if text := as_text(message.get("content")):
            yield TextDelta(text)
        for call in message.get("tool_calls") or ():
            name, arguments = as_text(call["function"]["name"]), as_arguments(call["function"].get("arguments"))
            yield ToolCallDelta(calls, as_text(call.get("id")), name, arguments)
            calls += 1
        if logprobs := payload.get("logprobs"):
            yield Additions(logprobs=as_logprobs(logprobs))
        if payload.get("done"):
            if "eval_count" in payload:
                yield usage_report(input=payload.get("prompt_eval_count"), output=payload["eval_count"])
            yield Finish("length" if payload.get("done_reason") == "length" else "stop")
            return
    raise ended_early()
