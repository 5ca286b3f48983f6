"""What plugins, guardrails, tools and people answer when the loop asks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agent_sync.checks import check_text
from agent_sync.messages import ToolCall


@dataclass(frozen=True)
class Deny:
    """Refuses a tool call, a prompt or an answer."""

    reason: str = "Denied."

    def __post_init__(self) -> None:
        check_text("Deny's reason", self.reason)


@dataclass(frozen=True)
class AskAgain:
    """Discards the model's message. `feedback` goes with the next call only, and is not committed."""

    feedback: str

    def __post_init__(self) -> None:
        check_text("AskAgain's feedback", self.feedback)


class PendingCall(ToolCall):
    """A call that waits for a person: for approval or, if it has a `question`, for an answer in text."""

    question: str | None = None
    call_id: str = ""
    """The tool call that asks. One call may ask several times, and `id` is new each time."""


Decision = bool | Deny | str


class Pause(Exception):  # noqa: N818 - a signal, not an error
    """Sets a call aside until the run is resumed. A tool raises it; `before_tool_call` returns it.

    `pending` is what to ask, by default approval of the call itself. `saved` is JSON that the tool gets back.
    """

    def __init__(self, pending: Sequence[PendingCall] = (), saved: Any = None) -> None:
        super().__init__()
        self.pending = tuple(pending)
        self.saved = saved


@dataclass(frozen=True)
class Resumption:
    """What a paused call gets on resume: the decision on each thing that it asked, and what it saved."""

    call: ToolCall
    decisions: dict[str, Decision]
    saved: Any = None
