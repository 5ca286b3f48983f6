"""What a browser is told about a run. A format does no I/O, and gives the same frames for the same events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, get_args

from agent_sync.checks import listed
from agent_sync.events import (
    AgentEnd,
    Event,
    MessageUpdate,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolExecutionUpdate,
)
from agent_sync.jsontext import encode_json
from agent_sync.messages import ToolCall
from agent_sync.result import RunResult

Topic = Literal["tools", "reasoning", "errors"]
Include = Iterable[Topic | type[Event]]


class Format:
    """Our own events: `text` and `done`, and what `include` adds. One instance serves one response."""

    headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, include: Include) -> None:
        self.include = frozenset(listed("include", include))
        for item in self.include:
            if item not in get_args(Topic) and not (isinstance(item, type) and issubclass(item, Event)):
                raise ValueError(
                    f"Cannot include {item!r}; choose from {', '.join(get_args(Topic))} and Event classes."
                )
        self.whole_events = tuple(item for item in self.include if isinstance(item, type))

    def frames(self, event: Event) -> Iterator[bytes]:
        """The server-sent events for `event`, each without its id and its closing blank line."""
        if isinstance(event, self.whole_events):
            yield _frame(event.type, event.to_dict())
        match event:
            case MessageUpdate(text=text) if text:
                yield _frame("text", {"text": text})
            case MessageUpdate(reasoning=text) if text and "reasoning" in self.include:
                yield _frame("reasoning", {"text": text})
            case ToolExecutionStart(call) if "tools" in self.include:
                yield _frame("tool_call", _describe(call))
            case ToolExecutionUpdate(call, message) if "tools" in self.include:
                yield _frame("tool_progress", {"id": call.id, "message": message})
            case ToolExecutionEnd(call, result) if "tools" in self.include:
                yield _frame("tool_result", {"id": call.id, "text": result.text, "is_error": result.is_error})
            case AgentEnd(result):
                yield _frame("done", self.summary(result))

    def summary(self, result: RunResult[Any]) -> dict[str, Any]:
        """As much of how the run ended as the browser may know."""
        summary: dict[str, Any] = {"status": result.status}
        if result.pending and "tools" in self.include:
            summary["pending"] = [_describe(call) | {"question": call.question} for call in result.pending]
        if "errors" in self.include:
            if result.blocked:
                summary["error"] = result.blocked.reason
            elif result.status == "error":
                summary["error"] = result.failure.error_message if result.failure else str(result.error)
        return summary


def _describe(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "arguments": call.arguments}


def _frame(name: str, data: object) -> bytes:
    # JSON escapes line ends, so no text can begin another field or event.
    return b"event: %b\ndata: %b\n" % (name.encode(), encode_json(data))
