"""One run's events, turned into trace records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from agent_sync.decisions import Pause
from agent_sync.errors import AbortError, ProviderError, ToolError
from agent_sync.events import (
    Event,
    MessageEnd,
    MessageStart,
    Retrying,
    ToolExecutionEnd,
    ToolExecutionStart,
)
from agent_sync.log import log
from agent_sync.loop.run import Run, current_run
from agent_sync.messages import EMPTY_USAGE, AssistantMessage, Message, ToolCall, ToolResultMessage, Usage
from agent_sync.plugins.trace_record import TraceRecord, as_content
from agent_sync.plugins.trace_sinks import LiveSink
from agent_sync.result import RunResult

Sink = Callable[[TraceRecord], object]

_ANSWERED = ("Assistant Response", "success")
_UNANSWERED = {"aborted": ("Assistant Cancelled", "skipped"), "error": ("Assistant Error", "error")}


@dataclass(slots=True)
class _Open:
    """A record that has begun. Its clock stops with the work, which may be well before the loop announces the end."""

    record: TraceRecord
    began: float = field(default_factory=perf_counter)
    outcome: object = None

    def stop(self, outcome: object = None) -> None:
        if not self.record.duration:
            self.record.duration, self.outcome = perf_counter() - self.began, outcome


class RunTrace:
    """One run's open records."""

    def __init__(self, run: Run, sink: Sink, include_content: bool) -> None:
        self.run, self.sink, self._include_content = run, sink, include_content
        self._live = sink if isinstance(sink, LiveSink) else None
        host = trace_of(sink, run.parent) if run.parent else None
        # A run with a purpose, such as a summary, has no session: its calls are among its parent's.
        self._detail = {"purpose": run.purpose} if host and run.purpose else {}
        self._owner: Run = host.run if host and self._detail else run
        self.session: _Open
        if host and self._detail:
            self.session = host.session
        else:
            # A run in a tool is already inside that tool's span; a guardrail's judge is not inside anything.
            is_outside = current_run.get() is not run.parent
            self.session = self._begin("session", run.name, host.session.record if host and is_outside else None)
        self.model_call: _Open | None = None
        self._tool_calls: dict[str, _Open] = {}
        self._usage_before = EMPTY_USAGE
        self._shown = 0

    def begin_model_call(self, event: MessageStart) -> None:
        run = self.run
        # A run that is ending also opens a message, but calls no model.
        if event.role == "assistant" and run.stage == "agent" and not run.token.is_cancellation_requested:
            self.model_call = self._begin("ai_call", run.model.name, self.session.record, provider=run.model.provider)
            self._usage_before = run.usage
            if self._include_content:  # only what is new, or a long run's trace would be quadratic
                self.model_call.record.input = _content(run.new_messages[self._shown :])

    def note_retry(self, event: Retrying) -> None:
        if self.model_call:
            self.model_call.record.detail["retries"] = event.attempt

    def end_model_call(self, event: MessageEnd) -> None:
        call, message = self.model_call, event.message
        if call is None or message.role != "assistant":
            return
        self.model_call = None
        call.stop(self.run.error)
        record = call.record
        # The model's own message counts, even if a guardrail then blocked it.
        answer = call.outcome if isinstance(call.outcome, AssistantMessage) else message
        record.label, record.status = _UNANSWERED.get(answer.stop_reason, _ANSWERED)
        record.name = answer.model or record.name
        record.usage = _since(self._usage_before, self.run.usage) if answer.usage is EMPTY_USAGE else answer.usage
        record.detail.update(provider=answer.provider or record.detail["provider"], stop_reason=answer.stop_reason)
        if (first_output_at := self.run.call_status.first_output_at) is not None:
            record.detail["first_output"] = first_output_at - call.began
        if record.status == "error":
            _blame(record, call.outcome)
        if self._include_content:
            record.output = _content([message] if event.committed else [])
            self._shown = len(self.run.new_messages)
        self._tell(self.sink, record)

    def begin_tool_call(self, event: ToolExecutionStart) -> None:
        call = event.call
        self._tool_calls[call.id] = opened = self._begin("tool_call", call.name, self.session.record, call_id=call.id)
        if self._include_content:
            opened.record.input = deepcopy(call.arguments)

    @contextmanager
    def around_tool(self, call: ToolCall) -> Iterator[None]:
        opened = self._tool_calls.get(call.id)
        if opened is None:  # a worker that the run has given up on
            yield
            return
        span = ExitStack()
        if live := self._live:
            self._tell(lambda: span.enter_context(live.within(opened.record)))
        try:
            yield
        except BaseException as error:
            opened.stop(type(error))
            raise
        finally:
            opened.stop()
            if live:
                self._tell(span.close)

    def end_tool_call(self, event: ToolExecutionEnd) -> None:
        if opened := self._tool_calls.pop(event.call.id, None):
            opened.stop()
            record = opened.record
            record.label, record.status = self._judge_tool(event.result, opened.outcome)
            if record.status == "error" and isinstance(opened.outcome, type):
                record.error = opened.outcome.__name__
            if self._include_content:
                record.output = event.result.text
            self._tell(self.sink, record)

    def end_session(self, result: RunResult[Any]) -> None:
        if self._owner is not self.run:
            return
        self.session.stop()
        record = self.session.record
        record.label, record.status, record.usage = f"Session {result.status.title()}", result.status, result.usage
        _blame(record, result.error)
        if result.cancelled:
            record.detail.update(stage=result.cancelled.stage, reason=result.cancelled.reason)
        if result.limit:
            record.detail["limit"] = result.limit
        if self._include_content:
            record.input = _content([message for message in result.new_messages if message.role == "user"])
            record.output = _content([message for message in result.new_messages if message.role == "assistant"][-1:])
        self._tell(self.sink, record)

    def _judge_tool(self, result: ToolResultMessage, raised: Any) -> tuple[str, str]:
        if not result.is_error:
            return "Tool Result", "success"
        if raised and issubclass(raised, Pause):
            return "Tool Paused", "skipped"
        crashed = raised and issubclass(raised, Exception) and not issubclass(raised, (AbortError, ToolError))
        if self.run.token.is_cancellation_requested and not crashed:
            return "Tool Cancelled", "skipped"
        return "Tool Error", "error"

    def _begin(self, kind: Any, name: str, parent: TraceRecord | None, **detail: Any) -> _Open:
        run, detail = self._owner, detail | self._detail
        parent_id = run.parent.id if run.parent else None
        record = TraceRecord(kind, name, run.id, parent_id, run.conversation_id, detail=detail)
        if self._live:
            self._tell(self._live.begin, record, parent)
        return _Open(record)

    def _tell(self, function: Callable[..., object], *arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            if self.run.must_propagate(error):
                raise
            log.exception("A trace sink raised")


HANDLERS: dict[type[Event], Callable[[RunTrace, Any], None]] = {
    MessageStart: RunTrace.begin_model_call,
    Retrying: RunTrace.note_retry,
    MessageEnd: RunTrace.end_model_call,
    ToolExecutionStart: RunTrace.begin_tool_call,
    ToolExecutionEnd: RunTrace.end_tool_call,
}


def trace_of(sink: Sink, run: Run) -> RunTrace | None:
    """The run's trace that goes to `sink`."""
    return next((trace for trace in run.state.get(RunTrace, ()) if trace.sink == sink), None)


def _content(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [as_content(message) for message in messages if message.role != "custom"]


def _blame(record: TraceRecord, error: object) -> None:
    if error is not None:
        record.error = type(error).__name__
    if isinstance(error, ProviderError):
        record.detail.update(status_code=error.status_code, request_id=error.request_id)


def _since(before: Usage, now: Usage) -> Usage:
    """What a call cost that left no message to say so."""
    counts = {name: count - getattr(before, name) for name, count in vars(now).items() if name != "estimated"}
    return Usage(**counts, estimated=now.estimated) if any(counts.values()) else EMPTY_USAGE
