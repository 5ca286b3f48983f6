"""The last events of a run whose process cannot send them, worked out from those that it did send.

They depend on nothing else, so every reader gets the same ones, and a browser may change readers at any time.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from agent_sync.errors import describe
from agent_sync.events import (
    AgentEnd,
    AgentStart,
    Cancelled,
    Event,
    MessageEnd,
    MessageStart,
    MessageUpdate,
    PlanUpdated,
    SubAgentEvent,
    ToolExecutionEnd,
    ToolExecutionStart,
    TurnEnd,
    TurnStart,
)
from agent_sync.history.repair import OUTCOME_UNKNOWN, PLACEHOLDERS, derived_id, repair
from agent_sync.messages import AssistantMessage, Message, StopReason, ToolCall, ToolResultMessage, Usage
from agent_sync.pricing import Charge
from agent_sync.result import Cancellation, RunResult, Stage

_CHARACTERS_PER_TOKEN = 4


def last_events(run_id: str, history: list[Message], events: Iterable[Event], cause: str | Exception) -> list[Event]:
    """What follows `events` when the run is cancelled for a reason, or fails by an error. `agent_end` is last.

    Its result holds what was committed, the text that was shown, and "Outcome unknown" for each unanswered call.
    """
    progress = _Progress(run_id, history)
    for event in events:
        progress.note(event)
    return progress.end(cause)


def without_placeholders(messages: list[Message]) -> list[Message]:
    """A paused transcript without the results that only say that their calls are waiting."""
    return [message for message in messages if message.role != "tool" or message.status not in PLACEHOLDERS]


class _Progress:
    """What a run has committed, and what it has begun and not ended."""

    def __init__(self, run_id: str, history: list[Message]) -> None:
        self._run_id, self._history = run_id, history
        self._has_begun = self._turn_is_open = self._message_is_open = False
        self._stage: Stage = "loop"
        self._committed: list[Message] = []
        self._last: Message | None = None
        self._usage = Usage()
        self._charges: list[Charge] = []
        self._plan: Any = None
        self._deltas: list[MessageUpdate] = []
        self._running: dict[str, ToolCall] = {}
        self._uncommitted: dict[str, Message] = {}
        self._children: dict[str, tuple[SubAgentEvent, _Progress]] = {}
        self._cancelled: Cancelled | None = None
        self._ending: list[Event] = []

    def note(self, event: Event) -> None:
        match event:
            case MessageUpdate():
                self._deltas.append(event)
            case AgentStart():
                self._has_begun = True
            case TurnStart() | TurnEnd():
                self._turn_is_open = type(event) is TurnStart
            case MessageStart(role):
                self._message_is_open, self._stage = True, "agent" if role == "assistant" else self._stage
            case MessageEnd(message, committed):
                self._message_is_open, self._last, self._deltas = False, message, []
                self._committed += [message] * committed
                if message.role == "assistant":
                    self._usage += message.usage
                    self._charges.append(Charge(message.provider, message.model, message.usage))
                elif message.role == "tool":
                    self._uncommitted.pop(message.tool_call_id, None)
            case ToolExecutionStart(call):
                self._running[call.id], self._stage = call, "tools"
                if not self._committed:  # a resumed run has gone on, so its calls no longer wait
                    self._history = without_placeholders(self._history)
            case ToolExecutionEnd(call, result):
                self._running.pop(call.id, None)
                self._uncommitted[call.id] = result
            case Cancelled():
                self._cancelled, self._stage = event, event.stage
            case SubAgentEvent(event=AgentEnd()):
                self._children.pop(event.run_id, None)
            case SubAgentEvent():
                self._children.setdefault(event.run_id, (event, _Progress(event.run_id, [])))[1].note(event.event)
            case PlanUpdated(plan):
                self._plan = plan

    def end(self, cause: str | Exception) -> list[Event]:
        if self._cancelled:  # the run had got as far as saying so
            cause = self._cancelled.reason
        stage = self._stage
        for wrapper, child in reversed(self._children.values()):
            self._ending += [replace(wrapper, event=event) for event in child.end(cause)]  # type: ignore[arg-type]
        if self._has_begun:
            self._usage += Usage(estimated=True)  # it may have spent more than it reported
        else:
            self._emit(AgentStart(self._run_id))
        self._answer_calls()
        failure = self._end_answer(cause)
        if self._turn_is_open:
            self._emit(TurnEnd())
        if isinstance(cause, str) and not self._cancelled:
            self._emit(Cancelled(stage, cause))
        result: RunResult[Any] = RunResult(
            status="cancelled" if isinstance(cause, str) else "error",
            messages=repair(self._history + self._committed),
            new_messages=self._committed,
            usage=self._usage,
            charges=tuple(self._charges),
            run_id=self._run_id,
            cancelled=Cancellation(stage, cause, datetime.now(timezone.utc)) if isinstance(cause, str) else None,
            error=None if isinstance(cause, str) else cause,
            failure=failure,
            plan=self._plan,
        )
        return [*self._ending, AgentEnd(result)]

    def _answer_calls(self) -> None:
        for call in list(self._running.values()):
            self._emit(ToolExecutionEnd(call, ToolResultMessage.error(call, OUTCOME_UNKNOWN, "unknown")))
        known = self._history + self._committed
        answered = {message.tool_call_id for message in known if message.role == "tool"}
        for message in repair([*known, *self._uncommitted.values()]):
            if message.role == "tool" and message.tool_call_id not in answered:
                self._send(message, committed=True)

    def _end_answer(self, cause: str | Exception) -> AssistantMessage:
        stop_reason: StopReason = "aborted" if isinstance(cause, str) else "error"
        last = self._last
        if not self._message_is_open and isinstance(last, AssistantMessage) and last.stop_reason == stop_reason:
            return last
        text, reasoning = ("".join(getattr(each, part) for each in self._deltas) for part in ("text", "reasoning"))
        answer = AssistantMessage(
            text=text,
            reasoning=reasoning,
            stop_reason=stop_reason,
            error_message=cause if isinstance(cause, str) else describe(cause),
            usage=Usage(output_tokens=-(-len(text + reasoning) // _CHARACTERS_PER_TOKEN), estimated=self._has_begun),
        )
        return self._send(answer, committed=not answer.is_blank)  # type: ignore[return-value]

    def _send(self, message: Message, committed: bool) -> Message:
        if committed and message.created_at is None:
            id = message.id or derived_id(self._run_id, len(self._committed))
            message = message.replace(id=id, created_at=datetime.now(timezone.utc))
        if not self._turn_is_open:
            self._emit(TurnStart())
        if not self._message_is_open:
            self._emit(MessageStart(message.role))
        self._emit(MessageEnd(message, committed))
        return message

    def _emit(self, event: Event) -> None:
        self.note(event)
        self._ending.append(event)
