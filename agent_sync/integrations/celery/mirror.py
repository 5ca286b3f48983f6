"""A reader's copy of a remote run, from which it can end the run when the worker cannot."""

from __future__ import annotations

from dataclasses import replace

from agent_sync._loop.driver import drive, end_run, finish
from agent_sync._loop.state import RunState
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
    PlanUpdated,
    SubAgentEvent,
    ToolExecutionEnd,
    ToolExecutionStart,
    TurnEnd,
    TurnStart,
)
from agent_sync.history.repair import OUTCOME_UNKNOWN, outgoing, repair
from agent_sync.messages import EMPTY_USAGE, Message, ToolCall, ToolResultMessage
from agent_sync.pricing import Charge
from agent_sync.providers.accumulator import Accumulator
from agent_sync.providers.model import ModelRequest


class Mirror:
    """Keeps a `Run` with no plugins in step with the worker's events, so that the loop's own code can end it.

    The ending depends only on those events, so every reader makes the same one and a browser may change readers.
    """

    def __init__(self, run: RunState) -> None:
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
                run.plan = plan

    def end(self, cause: str | Exception) -> list[Event]:
        """The events that end the run: as cancelled for a reason, or as failed by an error."""
        run = self._run
        if self._cancelled:  # the worker had got as far as saying so
            cause = self._cancelled.reason
        events: list[Event] = [
            replace(wrapper, event=event)  # type: ignore[arg-type]
            for wrapper, child in reversed(self._children.values())
            for event in child.end(cause)
        ]
        run.outbox, run.token = events.append, CancellationToken()
        if isinstance(cause, str):
            run.token.cancel(cause)
        else:
            run.fail(cause)
        if self._has_begun:
            if run.checkpoint:  # the worker may have used up the pause
                run.messages = run.checkpoint.reopen(run.messages)[0]
            self._close_what_is_open()
        elif isinstance(cause, str):
            finish(run, drive(run))
        else:
            run.publish(AgentStart(run.id))
            self._answer_calls()
        end_run(run)
        return [event for event in events if event != self._cancelled]

    def _note_child(self, wrapper: SubAgentEvent) -> None:
        if type(wrapper.event) is AgentStart:
            child = RunState(self._run.agent, [], [])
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
            run.spend(Charge(message.provider, message.model, message.usage))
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
            run.publish(ToolExecutionEnd(call, ToolResultMessage.error(call, OUTCOME_UNKNOWN, "unknown")))
        self._answer_calls()
        if self._deltas:
            answer = run.answer = Accumulator(run.model, ModelRequest(outgoing(run.messages), tools=run.tools))
            answer.add(TextDelta("".join(delta.text for delta in self._deltas)))
            answer.add(ReasoningDelta("".join(delta.reasoning for delta in self._deltas)))

    def _answer_calls(self) -> None:
        run = self._run
        known = set(map(id, run.messages))
        mended = repair([*run.messages, *self._uncommitted.values()])
        for message in mended:
            if id(message) not in known:
                run.open_turn()
                run.append(message)
        run.messages = mended
