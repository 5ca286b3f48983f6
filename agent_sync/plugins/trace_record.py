"""What a trace is made of."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from time import time_ns
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from agent_sync.messages import EMPTY_USAGE, Message, Usage


@dataclass(eq=False)
class TraceRecord:
    """One model call, one tool call, or the whole run. `input` and `output` are None unless content was asked for."""

    type: Literal["ai_call", "tool_call", "session"]
    name: str
    """Of the model, the tool or the agent."""
    run_id: str
    parent_run_id: str | None
    conversation_id: str | None
    label: str = ""
    status: str = "running"
    """A call's is "success", "error" or "skipped"; a session's is the run's."""
    usage: Usage = EMPTY_USAGE
    error: str | None = None
    """The exception's class name. Its message could hold content or keys."""
    detail: dict[str, Any] = field(default_factory=dict)
    input: Any = None
    output: Any = None
    start_ns: int = field(default_factory=time_ns)
    duration: float = 0
    """Seconds, by the monotonic clock."""

    @property
    def started_at(self) -> datetime:
        """When it began, in UTC."""
        return datetime.fromtimestamp(self.start_ns / 1e9, timezone.utc)

    @property
    def ended_at(self) -> datetime:
        """When it ended, in UTC."""
        return datetime.fromtimestamp(self.start_ns / 1e9 + self.duration, timezone.utc)

    def to_dict(self) -> dict[str, Any]:
        """The record as plain JSON data."""
        plain = vars(self).copy()
        plain["usage"] = vars(self.usage).copy()
        plain["started_at"], plain["ended_at"] = to_jsonable_python((self.started_at, self.ended_at))
        del plain["start_ns"]
        return plain


def as_content(message: Message) -> dict[str, Any]:
    """What a trace shows of a message: no attachment's bytes, no reasoning and no provider's signatures."""
    content: dict[str, Any] = {"role": message.role, "text": message.text}
    if message.role == "tool":
        content["tool_call_id"] = message.tool_call_id
    elif message.role == "assistant":
        content["stop_reason"] = message.stop_reason
        content["tool_calls"] = [call.model_dump(exclude_none=True) for call in message.tool_calls]
    if media := getattr(message, "media", None):
        content["media"] = [item.media_type for item in media]
    return content
