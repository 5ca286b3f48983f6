"""A reader's copy of a remote run, from which it can end the run when the worker cannot."""

from __future__ import annotations

from dataclasses import replace

from agent_sync.cancellation.token import CancellationToken
from agent_sync.chunks import ReasoningDelta, TextDelta
from agent_sync.events import (
    AgentEnd,
    AgentStart,
    Cancelled,
    Event,
    MessageEnd,
    MessageStart,
    MessageUpdate,
    ToolExecutionEnd,
    ToolExecutionStart,
    TurnEnd,
    TurnStart,
)
from agent_sync.history.repair import OUTCOME_UNKNOWN, repair
from agent_sync.loop.driver import drive, finish
from agent_sync.loop.ending import end_run
from agent_sync.loop.model_turn import prepare_request
from agent_sync.loop.run import Run
from agent_sync.messages import EMPTY_USAGE, Message, ToolCall, ToolResultMessage
from agent_sync.plugins.planning import PlanUpdated
from agent_sync.plugins.subagents import SubAgentEvent
from agent_sync.providers.accumulator import Accumulator


class Mirror:
    """Keeps a `Run` with no plugins in step with the worker's events, so that the loop's own code can end it.

    The ending depends only on those events, so every reader makes the same one and a browser may change readers.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_begun = False
        self._deltas: list[MessageUpdate] = []
        self._running: dict[str, ToolCall] = {}
        self._uncommitted: dict[str, Message] = {}
        self._children: dict[str, tuple[SubAgentEvent, Mirror]] = {}
        self._cancelled: Cancelled | None = None

    def note(self, event: Event) -> None:
        """Take the worker's next event."""
        run = self._run
        match event:
            case MessageUpdate():
                self._deltas.append(event)
            case AgentStart():
                self._has_begun = True
            case TurnStart() | TurnEnd():
                run.turn_is_open = type(event) is TurnStart
            case MessageStart(role):
                run.message_is_open, run.stage = True, "agent" if role == "assistant" else run.stage
            case MessageEnd(message, committed):
                self._note_message(message, committed)
            case ToolExecutionStart(call):
                self._running[call.id], run.stage = call, "tools"
            case ToolExecutionEnd(call, result):
                self._running.pop(call.id, None)
                self._uncommitted[call.id] = result
            case Cancelled():
                self._cancelled, run.stage = event, event.stage
            case SubAgentEvent():
                self._note_child(event)
            case PlanUpdated(plan):
                run.extras["plan"] = plan

    def end(self, cause: str | Exception) -> list[Event]:
        """The events that end the run: as cancelled for a reason, or as failed by an error."""
        run = self._run
        if self._cancelled:  # the worker had got as far as saying so
            cause = self._cancelled.reason
        events: list[Event] = [
            replace(wrapper, event=event)
            for wrapper, child in reversed(self._children.values())
            for event in child.end(cause)
        ]
        run.outbox, run.token = events.append, CancellationToken()
        if isinstance(cause, str):
            run.token.cancel(cause)
        else:
            run.fail(cause)
        if self._has_begun:
            self._close_what_is_open()
        elif isinstance(cause, str):
            finish(run, drive(run))
        else:
            run.emit(AgentStart(run.id))
            self._answer_calls()
        end_run(run)
        return [event for event in events if event != self._cancelled]

    def _note_child(self, wrapper: SubAgentEvent) -> None:
        if type(wrapper.event) is AgentStart:
            child = Run(self._run.config, [], [])
            child.id = wrapper.run_id
            self._children[child.id] = wrapper, Mirror(child)
        if type(wrapper.event) is AgentEnd:
            self._children.pop(wrapper.run_id, None)
        elif wrapper.run_id in self._children:
            self._children[wrapper.run_id][1].note(wrapper.event)

    def _note_message(self, message: Message, committed: bool) -> None:
        run = self._run
        run.message_is_open = False
        self._deltas.clear()
        if message.role == "assistant":
            run.spend(message.usage, message.provider, message.model)
            run.failure = message if message.stop_reason == "aborted" else None
        elif message.role == "tool":
            self._uncommitted.pop(message.tool_call_id, None)
        if committed:
            run.messages.append(message)
            run.new_messages.append(message)

    def _close_what_is_open(self) -> None:
        run = self._run
        run.budget.usage += EMPTY_USAGE.replace(estimated=True)  # the worker may have spent more than it reported
        for call in self._running.values():
            run.emit(ToolExecutionEnd(call, ToolResultMessage.error(call, OUTCOME_UNKNOWN)))
        self._answer_calls()
        if self._deltas:
            answer = run.answer = Accumulator(run.model, prepare_request(run, allow_tools=True))
            answer.add(TextDelta("".join(delta.text for delta in self._deltas)))
            answer.add(ReasoningDelta("".join(delta.reasoning for delta in self._deltas)))

    def _answer_calls(self) -> None:
        run = self._run
        known = set(map(id, run.messages))
        mended = repair([*run.messages, *self._uncommitted.values()])
        for message in mended:
            if id(message) not in known:
                run.open_turn()
                run.commit(message)
        run.messages = mended
