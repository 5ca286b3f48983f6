"""The UI message stream of Vercel's AI SDK, which `useChat` reads, and the messages that it posts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, StrictBool, ValidationError

from agent_sync.decisions import Decision, Deny, PendingCall
from agent_sync.events import (
    AgentEnd,
    AgentStart,
    Event,
    MessageEnd,
    MessageStart,
    MessageUpdate,
    ToolExecutionEnd,
    ToolExecutionStart,
    TurnEnd,
)
from agent_sync.integrations.wsgi.formats import Format, Include
from agent_sync.jsontext import encode_json
from agent_sync.messages import AssistantMessage, Media, Message, ToolCall, UserMessage, join_parts
from agent_sync.result import RunResult

Chunks = Iterator[dict[str, Any]]

_FINISH_REASONS = {"completed": "stop", "limited": "length", "blocked": "content-filter", "paused": "tool-calls"}


class VercelFormat(Format):
    """Each model call is a step, and each unbroken piece of text or reasoning is a part."""

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self, include: Include) -> None:
        super().__init__(include)
        self._open_part: str | None = None
        self._parts = 0
        self._in_step = False

    def frames(self, event: Event) -> Iterator[bytes]:
        yield from (b"data: %b\n" % encode_json(chunk) for chunk in self._chunks(event))
        if isinstance(event, AgentEnd):
            yield b"data: [DONE]\n"

    def _chunks(self, event: Event) -> Chunks:
        if isinstance(event, AgentStart):
            yield {"type": "start"}
        if isinstance(event, self.whole_events):
            yield {"type": f"data-{event.type}", "data": event.to_dict()}
        match event:
            case MessageStart(role="assistant"):
                self._in_step = True
                yield {"type": "start-step"}
            case MessageUpdate(text=text) if text:
                yield from self._delta("text", text)
            case MessageUpdate(reasoning=text) if text and "reasoning" in self.include:
                yield from self._delta("reasoning", text)
            case MessageEnd():
                yield from self._end_part()
            # A resumed run begins, outside any step, with calls that the client already has.
            case ToolExecutionStart(call) if "tools" in self.include and self._in_step:
                yield _tool_input(call)
            case ToolExecutionEnd(call, result) if "tools" in self.include:
                kind, field = ("error", "errorText") if result.is_error else ("available", "output")
                yield {"type": f"tool-output-{kind}", "toolCallId": call.id, field: result.text}
            case TurnEnd() if self._in_step:
                self._in_step = False
                yield {"type": "finish-step"}
            case AgentEnd(result):
                yield from self._ending(result)

    def _delta(self, kind: str, text: str) -> Chunks:
        if self._open_part != kind:
            yield from self._end_part()
            self._open_part, self._parts = kind, self._parts + 1
            yield {"type": f"{kind}-start", "id": str(self._parts)}
        yield {"type": f"{kind}-delta", "id": str(self._parts), "delta": text}

    def _end_part(self) -> Chunks:
        kind, self._open_part = self._open_part, None
        if kind:
            yield {"type": f"{kind}-end", "id": str(self._parts)}

    def _ending(self, result: RunResult[Any]) -> Chunks:
        for call in result.pending if "tools" in self.include else ():
            yield _tool_input(call)
            descriptor = {} if call.question is None else {"approvalDescriptor": {"question": call.question}}
            yield {"type": "tool-approval-request", "approvalId": call.id, "toolCallId": call.id, **descriptor}
        summary = self.summary(result)
        summary.pop("pending", None)
        yield {"type": "message-metadata", "messageMetadata": summary}
        if result.status == "cancelled":
            yield {"type": "abort"}
        elif result.status == "error":
            yield {"type": "error", "errorText": summary.get("error", "The run failed.")}
        else:
            yield {"type": "finish", "finishReason": _FINISH_REASONS[result.status]}


def _tool_input(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool-input-available", "toolCallId": call.id, "toolName": call.name, "input": call.arguments}


class _Approval(BaseModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None

    def decision(self, is_question: bool) -> Decision:
        if self.approved:
            return self.reason or "Yes." if is_question else True
        return Deny(self.reason) if self.reason else False


class _Part(BaseModel):
    type: str
    text: str = ""
    url: str = ""
    state: str = ""
    approval: _Approval | None = None


class _UIMessage(BaseModel):
    role: Literal["user", "assistant"]
    parts: list[_Part]


class ChatRequest(BaseModel):
    """What `useChat` posts. A browser is not believed about instructions or tools: only text and uploads are read."""

    ui_messages: list[_UIMessage] = Field(alias="messages", min_length=1)

    @classmethod
    def parse(cls, body: bytes | str) -> ChatRequest:
        """Read a request's JSON body. Raises `ValueError` for anything else."""
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the body"
            raise ValueError(f"This is not a request from useChat: at {where}, {first['msg']}.") from None

    @property
    def prompt(self) -> UserMessage | None:
        """The user's new message, or None if the request only answers approvals."""
        last = _convert(self.ui_messages[-1])
        return last if isinstance(last, UserMessage) else None

    @property
    def history(self) -> list[Message]:
        """The messages before the last, for a server that keeps none."""
        return [_convert(message) for message in self.ui_messages[:-1]]

    def decisions(self, pending: Iterable[PendingCall]) -> dict[str, Decision]:
        """What was given with `addToolApprovalResponse`, as `resume` takes it. A question's answer is its `reason`."""
        questions = {call.id for call in pending if call.question is not None}
        answers = [part.approval for part in self.ui_messages[-1].parts if part.state == "approval-responded"]
        return {each.id: each.decision(is_question=each.id in questions) for each in answers if each}


def _convert(message: _UIMessage) -> Message:
    if message.role == "assistant":
        return AssistantMessage(text="\n\n".join(part.text for part in message.parts if part.type == "text"))
    text, media = join_parts([_content(part) for part in message.parts if part.type in ("text", "file")])
    return UserMessage(text=text, media=media)


def _content(part: _Part) -> str | Media:
    if part.type == "text":
        return part.text
    if not part.url.startswith("data:"):  # a self-hosted model server would fetch it from inside the network
        raise ValueError("A file from a browser must be sent as a data: URL, not as an address to fetch.")
    return Media.from_url(part.url)
