"""OpenAI's Chat Completions format, as its many servers speak it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from agent_sync.chunks import Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta, UsageReport
from agent_sync.errors import BrokenStreamError, ProviderError
from agent_sync.jsontext import decode_json, encode_json
from agent_sync.messages import AssistantMessage, Media, StopReason, split_parts
from agent_sync.providers.faults import stream_error
from agent_sync.providers.formats import schemas
from agent_sync.providers.formats.claude import claude
from agent_sync.providers.formats.reading import (
    DONE,
    as_arguments,
    as_count,
    as_text,
    checked,
    ended_early,
    json_events,
    usage_report,
)
from agent_sync.providers.formats.transcript import (
    BRIDGE,
    GO_ON,
    OPENING,
    lacks_question,
    portable_id,
    portable_name,
    system_text,
    with_tool_media_as_user_turns,
)
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.wire import ANSWER_IS_WHOLE, Json, ModelSettings, WireFormat, present

_STOP_REASONS: dict[str, StopReason] = {"length": "length", "model_length": "length", "content_filter": "refusal"}
_FAILED = ("error", "insufficient_system_resource", "network_error", "abort")


@dataclass(repr=False, eq=False)
class ChatCompletions(WireFormat):
    """The fields are a server's quirks, and the defaults are the dialect that most servers accept."""

    api = "openai-chat"

    root: str = ""
    """What comes between the base URL and /chat/completions."""
    max_tokens_field: str = "max_tokens"
    alternate_roles: bool = True
    """Send one system message at most, then user and assistant by turns, as many chat templates demand."""
    asks_for_usage: bool = True
    schema_mode: Literal["strict", "plain", "json_object"] = "plain"
    call_id_pattern: str | None = None
    """What every call id must match. Without it, a model gets its own ids back whatever they are."""
    reasoning_style: Literal["effort", "object", "thinking"] = "effort"
    demands_reasoning: bool = False
    """Every turn that calls tools must have `reasoning_content`."""
    cached_models: tuple[str, ...] = ()
    """Prefixes of the models that cache only if asked."""

    def __post_init__(self) -> None:
        self._allowed_ids = re.compile(self.call_id_pattern or r"[A-Za-z0-9_.:-]{1,40}")

    def check(self, model: str, settings: ModelSettings) -> None:
        if not model.startswith(self.cached_models):
            super().check(model, settings)

    def binds_reasoning(self, model: str) -> bool:
        return "claude" in model and claude(model).binds_thinking  # a router passes its signatures on

    def path(self, model: str, stream: bool) -> str:
        return f"{self.root}/chat/completions"

    def encode(self, model: str, request: ModelRequest, settings: ModelSettings, stream: bool) -> Json:
        body: Json = {"model": model}
        if schema := request.output_schema:
            if self.schema_mode == "json_object":
                request = schemas.with_schema_in_instructions(request)
                body["response_format"] = {"type": "json_object"}
            else:
                is_strict = self.schema_mode == "strict"
                spec = schemas.for_openai(schema) if is_strict else {"name": "output", "schema": schema}
                body["response_format"] = {"type": "json_schema", "json_schema": spec}
        body["messages"] = self._encode_messages(model, request)
        if stream:
            body["stream"] = True
            if self.asks_for_usage:
                body["stream_options"] = {"include_usage": True}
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
        if settings.reasoning:
            body |= self._encode_effort(settings.reasoning)
        if settings.max_tokens:
            body[self.max_tokens_field] = settings.max_tokens
        if model.startswith(self.cached_models) and settings.cache is not False:
            body["cache_control"] = settings.cache_marker("ephemeral")
        return body | present(temperature=settings.temperature, top_p=settings.top_p, stop=settings.stop_sequences)

    def _encode_effort(self, effort: str) -> Json:
        if self.reasoning_style == "object":
            return {"reasoning": {"effort": effort}}
        if self.reasoning_style == "effort":
            return {"reasoning_effort": effort}
        if effort == "none":
            return {"thinking": {"type": "disabled"}}
        return {"thinking": {"type": "enabled"}, "reasoning_effort": effort}

    def _encode_messages(self, model: str, request: ModelRequest) -> list[Json]:
        alternate = self.alternate_roles
        ids: dict[str, str] = {}
        encoded: list[Json] = []
        previous, has_system = "", False
        message: Any  # narrowing by `message.role` would cost a lookup in each branch
        for message in request.messages:
            role = message.role
            item: Json = {"role": role, "content": message.text}
            if role == "user":
                if message.media:
                    item["content"] = [_encode_part(part) for part in split_parts(message)]
                if alternate and previous == "tool":
                    encoded.append({"role": "assistant", "content": BRIDGE})
            elif role == "assistant":
                if message.tool_calls:
                    self._add_calls(item, message, model, ids)
                if message.replay:
                    _add_replay(item, message, message.replay)
            elif role == "tool":
                if message.media:  # rare, so other transcripts are spared this pass
                    moved = list(with_tool_media_as_user_turns(request.messages))
                    return self._encode_messages(model, replace(request, messages=moved))
                item["tool_call_id"] = ids.get(call_id := message.tool_call_id, call_id)
            elif alternate:
                has_system = True
                continue
            if role == previous != "tool" and alternate:
                item["content"] = _join_content(encoded.pop()["content"], item["content"])
            encoded.append(item)
            previous = role
        if lacks_question(request):
            encoded.append({"role": "user", "content": GO_ON})
        if alternate and encoded[0]["role"] == "assistant":
            encoded.insert(0, {"role": "user", "content": OPENING})
        if system := system_text(request) if has_system else request.instructions:
            encoded.insert(0, {"role": "system", "content": system})
        return encoded

    def _add_calls(self, item: Json, message: AssistantMessage, model: str, ids: dict[str, str]) -> None:
        item["content"] = item["content"] or None
        calls = item["tool_calls"] = []
        # An id can hold the tool's name or a signature, which the model that wrote it reads again.
        keeps_ids = not self.call_id_pattern and message.model == model and message.api == self.api
        for call in message.tool_calls:
            ids[call.id] = call_id = call.id if keeps_ids else portable_id(call.id, self._allowed_ids)
            function = {"name": portable_name(call.name), "arguments": encode_json(call.arguments).decode()}
            calls.append({"id": call_id, "type": "function", "function": function})
        if self.demands_reasoning:
            item["reasoning_content"] = message.reasoning

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        answer = _Answer()
        try:
            for payload in json_events(body):
                if choices := payload.get("choices"):  # nearly every event holds more text and nothing else
                    choice = choices[0]
                    delta = choice.get("delta")
                    if delta and len(delta) == 1 and not choice.get("finish_reason") and not payload.get("usage"):
                        text = delta.get("content")
                        if text and type(text) is str:
                            yield TextDelta(text)
                            continue
                elif payload is DONE:
                    break
                yield from answer.read(payload, "delta")
            else:
                raise ended_early()
        except BrokenStreamError:
            if not answer.finish_reason:
                raise
        yield answer.finish()

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        answer = _Answer()
        if not checked(payload, "choices")["choices"]:
            raise ProviderError("The answer has no choices; check that base_url serves Chat Completions.")
        yield from answer.read(payload, "message")
        yield answer.finish()


def _add_replay(item: Json, message: AssistantMessage, replay: Json) -> None:
    item |= replay.get("fields", {})
    for call, fields in zip(item.get("tool_calls", ()), replay.get("calls", ()), strict=False):
        call |= fields
    if (name := replay.get("reasoning_in")) == "content":
        thinking = {"type": "thinking", "thinking": [_encode_part(message.reasoning)]}
        item["content"] = _join_content([thinking], message.text)
    elif name:
        item[name] = message.reasoning


def _encode_part(part: str | Media) -> Json:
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


class _Call:
    def __init__(self, position: int, call_id: str) -> None:
        self.position, self.id, self.name = position, call_id, ""
        self.arguments: list[str] = []
        self.fields: Json = {}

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
        self._by_id: dict[str, _Call] = {}
        self._reasoning_in = ""
        self._details: list[tuple[Json, list[str]]] = []
        self._fields: Json = {}

    def read(self, payload: Json, key: str) -> Iterator[Chunk]:
        if "error" in (payload.get("object"), payload.get("type")):  # some servers do not nest it
            raise stream_error(payload)
        groq = payload.get("x_groq") or {}
        if groq.get("error"):
            raise stream_error(groq)
        usage = payload.get("usage") or groq.get("usage")
        if choices := payload.get("choices"):
            choice = choices[0]
            if delta := choice.get(key):
                yield from self._read_delta(delta, whole=key == "message")
            reason = as_text(choice.get("finish_reason"))
            if choice.get("error") or reason in _FAILED:
                raise stream_error(choice.get("error") or f"The model stopped with the finish reason {reason!r}.")
            if reason:
                self.finish_reason = reason
                yield ANSWER_IS_WHOLE
            usage = usage or choice.get("usage")
        if usage:
            yield _read_usage(usage)

    def finish(self) -> Finish:
        stop_reason = "refusal" if self._refused else _STOP_REASONS.get(self.finish_reason, "stop")
        if self._details:  # they hold the reasoning's text as well
            self._reasoning_in = ""
            self._fields["reasoning_details"] = [
                detail | ({_text_key(detail): "".join(texts)} if texts else {}) for detail, texts in self._details
            ]
        calls = [call.fields for call in self._calls]
        replay = present(reasoning_in=self._reasoning_in, fields=self._fields, calls=calls if any(calls) else None)
        return Finish(stop_reason, replay or None)

    def _read_delta(self, delta: Json, whole: bool) -> Iterator[Chunk]:
        reasoning = "".join([self._read_detail(detail, whole) for detail in delta.get("reasoning_details") or ()])
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if (plain := delta.get(name)) and isinstance(plain, str):
            self._reasoning_in, reasoning = name, plain
        if reasoning:
            yield ReasoningDelta(reasoning)
        if content := delta.get("content"):
            yield from (TextDelta(content),) if isinstance(content, str) else self._read_parts(content)
        if refusal := as_text(delta.get("refusal")):
            self._refused = True
            yield TextDelta(refusal)
        if extra := delta.get("extra_content"):
            self._fields["extra_content"] = extra
        for position, fragment in enumerate(delta.get("tool_calls") or ()):
            yield self._read_call(fragment, position if whole else fragment.get("index"))

    def _read_parts(self, parts: list[Json]) -> Iterator[Chunk]:
        for part in parts:
            if thinking := part.get("thinking"):
                self._reasoning_in = "content"
                yield ReasoningDelta(
                    thinking if isinstance(thinking, str) else "".join(p.get("text", "") for p in thinking)
                )
            elif text := as_text(part.get("text")):
                yield TextDelta(text)

    def _read_detail(self, fragment: Json, whole: bool) -> str:
        """Merge a fragment of `reasoning_details`, whose signature comes last, and return its text."""
        last = self._details[-1][0] if self._details else {}
        continues = last and all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if whole or not continues or "data" in fragment:
            self._details.append((dict(fragment), []))
        detail, texts = self._details[-1]
        detail |= {key: value for key, value in fragment.items() if value}
        if text := as_text(fragment.get(_text_key(fragment))):
            texts.append(text)
        return text

    def _read_call(self, fragment: Json, index: object) -> ToolCallDelta:
        function = fragment.get("function") or {}
        call_id, name = str(fragment.get("id") or ""), as_text(function.get("name"))
        arguments = as_arguments(function.get("arguments"))
        call = self._by_index.get(index)
        if call and call_id and call_id != call.id:
            call = self._by_id.get(call_id, call)
        if call is None or call.is_followed_by(call_id, name, arguments):
            call = self._by_id[call_id] = _Call(len(self._calls), call_id)
            self._calls.append(call)
        self._by_index[index] = call
        name = name.removeprefix(call.name)
        call.name += name
        if arguments:
            call.arguments.append(arguments)
        if extra := fragment.get("extra_content"):
            call.fields["extra_content"] = extra
        return ToolCallDelta(call.position, call_id, name, arguments)


def _text_key(detail: Json) -> str:
    return "summary" if detail.get("type") == "reasoning.summary" else "text"


def _read_usage(usage: Json) -> UsageReport:
    prompt = as_count(usage.get("prompt_tokens"))
    cache = usage.get("prompt_tokens_details") or {}
    return usage_report(
        input=prompt,
        # Some servers count reasoning only in the total.
        output=max(as_count(usage.get("completion_tokens")), as_count(usage.get("total_tokens")) - prompt),
        read=cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
        written=cache.get("cache_write_tokens"),
        reasoning=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
    )
