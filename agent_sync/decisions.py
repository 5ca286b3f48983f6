"""What plugins, guardrails, tools and people answer when the loop asks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from agent_sync.checks import check_text
from agent_sync.messages import ToolCall


@dataclass(frozen=True)
class Deny:
    """Refuses a tool call, a prompt or an answer.

    A guardrail or a plugin returns it, and a person's "no" to a pending call is one too:

        agent.resume(paused.checkpoint, {call.id: Deny("That order was already refunded.")})

    Args:
        reason: For a tool call, what the model is told. For a prompt or an answer, `result.blocked.reason`.
    """

    reason: str = "Denied."

    def __post_init__(self) -> None:
        check_text("Deny's reason", self.reason)


@dataclass(frozen=True)
class Approve:
    """Approves a pending call, with other arguments than the model proposed.

        agent.resume(paused.checkpoint, {call.id: Approve(arguments={**call.arguments, "amount": 50})})

    The arguments are validated before anything runs, and the transcript shows the call as it ran.

    Args:
        arguments: All of the call's arguments, in place of the model's. Without them, this is the same as `True`.
    """

    arguments: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.arguments is not None:
            if not isinstance(self.arguments, Mapping):
                raise TypeError(f"Approve's arguments must be a dict, not {type(self.arguments).__name__}.")
            object.__setattr__(self, "arguments", to_jsonable_python(dict(self.arguments)))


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


Decision = bool | Approve | Deny | str


def dump_decision(decision: Decision) -> Any:
    """A decision as JSON data."""
    return dict(vars(decision)) if isinstance(decision, (Approve, Deny)) else decision


def load_decision(data: Any) -> Decision:
    """The reverse of `dump_decision`."""
    if isinstance(data, dict):
        return Deny(**data) if "reason" in data else Approve(**data)
    return data  # type: ignore[no-any-return]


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
