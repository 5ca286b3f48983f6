"""OpenAI's Responses format, used without server-side state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from agent_sync.chunks import Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta
from agent_sync.jsontext import encode_json
from agent_sync.messages import (
    AssistantMessage,
    Media,
    StopReason,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    split_parts,
)
from agent_sync.providers.faults import stream_error
from agent_sync.providers.formats import schemas
from agent_sync.providers.formats.reading import as_arguments, as_text, checked, ended_early, json_events, usage_report
from agent_sync.providers.formats.transcript import GO_ON, lacks_question, portable_id, portable_name
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.replay import Layout, pieces
from agent_sync.providers.wire import Json, ModelSettings, WireFormat, present

_ENDS = ("response.completed", "response.incomplete", "response.failed")
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class Responses(WireFormat):
    """Sends `store: false`, and gives the model its encrypted reasoning back."""

    api = "openai-responses"

    def check(self, model: str, settings: ModelSettings) -> None:
        super().check(model, settings)
        if settings.stop:
            raise ValueError(
                "The Responses API has no stop sequences; leave out stop=, or use the provider openai-chat."
            )

    def path(self, model: str, stream: bool) -> str:
        return "/responses"

    def encode(self, model: str, request: ModelRequest, settings: ModelSettings, stream: bool) -> Json:
        tools = [
            {
                "type": "function",
                "name": t.name,
                "description": t.description,
                "parameters": t.parameters,
                "strict": False,
            }
            for t in request.tools
        ]
        schema = request.output_schema
        reasons = settings.reasoning not in (None, "none")
        return present(
            model=model,
            input=_encode_input(request),
            store=False,
            stream=stream or None,
            tools=tools,
            tool_choice=tools and _encode_choice(request),
            text=schema and {"format": {"type": "json_schema", **schemas.for_openai(schema)}},
            reasoning=present(effort=settings.reasoning, summary="auto" if reasons else None),
            include=["reasoning.encrypted_content"] if reasons else None,
            max_output_tokens=settings.max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
        )

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        answer = _Answer()
        for event in json_events(body):
            kind = event.get("type")
            if kind == "response.output_text.delta":
                if text := as_text(event["delta"]):
                    answer.has_text = True
                    yield TextDelta(text)
            elif kind in _ENDS:
                yield from answer.end(event["response"], kind.removeprefix("response."))
                return
            else:
                yield from answer.read(kind, event)
        raise ended_early()

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        return _Answer().end(checked(payload, "output"), payload.get("status") or "completed")


def _encode_choice(request: ModelRequest) -> Json | str | None:
    if choice := request.forced_tool:
        return choice if choice == "required" else {"type": "function", "name": choice}
    return None if request.allow_tools else "none"


def _encode_input(request: ModelRequest) -> list[Json]:
    # Some models leave the `instructions` field out of the cached prefix; a leading message is always in it.
    items = [_message("system", request.instructions)] if request.instructions else []
    for message in request.messages:
        if message.role == "user":
            items.append(_message("user", _encode_content(message)))
        elif message.role == "assistant" and (message.tool_calls or message.replay):
            items += _encode_assistant(message)
        elif message.role == "tool":
            call_id = portable_id(message.tool_call_id)
            items.append({"type": "function_call_output", "call_id": call_id, "output": _encode_content(message)})
        else:
            items.append(_message(message.role, message.text))
    if lacks_question(request):
        items.append(_message("user", GO_ON))
    return items


def _message(role: str, content: Any) -> Json:
    return {"type": "message", "role": role, "content": content}


def _encode_content(message: UserMessage | ToolResultMessage) -> str | list[Json]:
    return [_encode_part(part) for part in split_parts(message)] if message.media else message.text


def _encode_part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": part.as_url(), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": part.name or "document.pdf", "file_data": part.as_url()}


def _encode_assistant(message: AssistantMessage) -> Iterator[Json]:
    found = pieces(message)
    # Reasoning and the ids of the items after it are checked against each other, so all go back or none do.
    intact = message.replay and len(found) == len(message.replay["parts"])
    for value, fields in found:
        if not intact and fields:
            fields = {name: field for name, field in fields.items() if name != "id"}
        if isinstance(value, ToolCall):
            call = {"call_id": portable_id(value.id), "name": portable_name(value.name)}
            yield {"type": "function_call", **call, "arguments": encode_json(value.arguments).decode(), **fields}
        elif isinstance(value, str) and "id" in fields:
            content = [{"type": "output_text", "text": value, "annotations": []}]
            yield _message("assistant", content) | {"status": "completed"} | fields
        elif isinstance(value, str):
            yield _message("assistant", value) | fields
        elif intact:
            yield value


class _Answer:
    """Deltas are passed on as they come. What a server gives only in a finished item is taken from there."""

    def __init__(self) -> None:
        self.has_text = False
        self._has_reasoning = self._refused = False
        self._arguments: list[list[str]] = []
        self._positions: dict[object, int] = {}
        self._done: list[tuple[int, Json]] = []

    def read(self, kind: object, event: Json) -> Iterator[Chunk]:
        if kind == "response.function_call_arguments.delta":
            position = self._positions.get(event.get("output_index", event.get("item_id")), len(self._arguments) - 1)
            self._arguments[position].append(arguments := as_text(event["delta"]))
            yield ToolCallDelta(position, arguments=arguments)
        elif kind in _REASONING_DELTAS:
            if reasoning := as_text(event["delta"]):
                self._has_reasoning = True
                yield ReasoningDelta(reasoning)
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            yield ReasoningDelta("\n\n")
        elif kind == "response.refusal.delta":
            self.has_text = self._refused = True
            yield TextDelta(as_text(event["delta"]))
        elif kind in ("response.output_item.added", "response.output_item.done") and (item := event.get("item")):
            is_done = kind == "response.output_item.done"
            if is_done:
                self._done.append((event.get("output_index", len(self._done)), item))
            if item.get("type") == "function_call":
                yield from self._read_call(event.get("output_index", item.get("call_id")), item, is_done)
        elif kind == "error":
            raise stream_error(event)

    def end(self, response: Json, status: str) -> Iterator[Chunk]:
        if usage := response.get("usage"):
            cache = usage.get("input_tokens_details") or {}
            yield usage_report(
                input=usage.get("input_tokens"),
                output=usage.get("output_tokens"),
                read=cache.get("cached_tokens"),
                written=cache.get("cache_write_tokens"),
                reasoning=(usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
            )
        status = response["status"] if response.get("status") in ("incomplete", "failed") else status
        if status not in ("completed", "incomplete"):
            raise stream_error(response.get("error") or f"The response's status is {status!r}, so it has no answer.")
        items = [item for _, item in sorted(self._done, key=lambda done: done[0])]
        if len(output := response.get("output") or []) > len(items):
            items = output
        yield from self._read_unstreamed(items)
        stop_reason: StopReason = "refusal" if self._refused else "stop"
        if status == "incomplete":
            filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
            stop_reason = "refusal" if filtered else "length"
        yield Finish(stop_reason, _replay(items))

    def _read_call(self, key: object, item: Json, is_done: bool) -> Iterator[Chunk]:
        if not is_done or key not in self._positions:
            self._positions[key] = self._positions[item.get("id") or key] = len(self._arguments)
            self._arguments.append([])
            yield ToolCallDelta(self._positions[key], as_text(item.get("call_id")), as_text(item["name"]))
        if is_done:
            yield from self._complete_call(self._positions[key], item)

    def _complete_call(self, position: int, item: Json) -> Iterator[Chunk]:
        whole, sent = as_arguments(item.get("arguments")), "".join(self._arguments[position])
        if whole != sent and whole.startswith(sent):
            self._arguments[position] = [whole]
            yield ToolCallDelta(position, arguments=whole[len(sent) :])

    def _read_unstreamed(self, items: list[Json]) -> Iterator[Chunk]:
        position = 0
        for item in items:
            kind = item.get("type")
            if kind == "function_call":
                if position < len(self._arguments):
                    yield from self._complete_call(position, item)
                else:
                    yield from self._read_call(object(), item, is_done=True)
                position += 1
            elif kind == "message" and not self.has_text and (text := _text_of(item.get("content"))):
                self._refused |= any(part.get("type") == "refusal" for part in item["content"])
                yield TextDelta(text)
            elif kind == "reasoning" and not self._has_reasoning:
                reasoning = _text_of(item.get("summary"), "\n\n") or _text_of(item.get("content"))
                if reasoning:
                    yield ReasoningDelta(reasoning)


def _text_of(parts: list[Json] | None, separator: str = "") -> str:
    return separator.join(part.get("text") or part.get("refusal") or "" for part in parts or ())


def _replay(items: list[Json]) -> Json | None:
    others = [item for item in items if item.get("type") not in ("message", "function_call")]
    reasoning = [item for item in others if item.get("type") == "reasoning"]
    # Nothing is stored, so reasoning that is only an id cannot be looked up again.
    keeps_items = bool(others) and all(item.get("encrypted_content") or item.get("content") for item in reasoning)
    layout = Layout()
    for item in items:
        fields = present(
            id=item.get("id") if keeps_items else None, phase=item.get("phase"), namespace=item.get("namespace")
        )
        if item.get("type") == "message":
            layout.add_text(len(_text_of(item.get("content"))), fields)
        elif item.get("type") == "function_call":
            layout.add_call(fields)
        elif keeps_items:
            block = {name: value for name, value in item.items() if value is not None}
            layout.add_block({"summary": []} | block if item.get("type") == "reasoning" else block)
    return layout.replay()
