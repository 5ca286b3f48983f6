"""What must be true of every run, however it ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from agent_sync.events import AgentEnd, Event, MessageEnd, MessageStart, MessageUpdate
from agent_sync.history.repair import repair
from agent_sync.history.stored import dump_messages, load_messages
from agent_sync.result import RunResult
from agent_sync.testing.strict import check_transcript


class BrokenPromiseError(AssertionError):
    """A run broke one of the invariants."""


def require(condition: object, promise: str) -> None:
    """Like `assert`, but not removed by `python -O`."""
    if not condition:
        raise BrokenPromiseError(promise)


def check_run(events: Sequence[Event], result: RunResult[Any]) -> None:
    """Raise `AssertionError` unless the events and the result of one run keep the promises.

    That includes a transcript that all five wire formats accept.
    """
    _check_balance(events, result)
    _check_text(events)
    _check_transcript(events, result)


def _check_balance(events: Sequence[Event], result: RunResult[Any]) -> None:
    types = [event.type for event in events]
    counts = Counter(types)
    require(types[:1] == ["agent_start"] and counts["agent_start"] == 1, "agent_start must come once, first")
    require(counts["agent_end"] == 1 and events[-1] == AgentEnd(result), "agent_end must come once, last")
    require(counts["cancelled"] == (result.status == "cancelled"), "only a cancelled run has a cancelled event")
    depth: Counter[str] = Counter()
    for name in types:
        kind, _, edge = name.rpartition("_")
        if kind in ("turn", "message", "tool_execution") and edge in ("start", "end"):
            depth[kind] += 1 if edge == "start" else -1
            require(depth[kind] in (0, 1) or (depth[kind] > 1 and kind == "tool_execution"), f"{name} is out of place")
    require(not +depth, f"every start must have its end, but {list(+depth)} did not")
    if result.status in ("cancelled", "error"):
        ends = [event.message for event in events if isinstance(event, MessageEnd)]
        last = next(message for message in reversed(ends) if message.role == "assistant")
        require(last == result.failure, "the assistant's last message must be result.failure")


def _check_text(events: Sequence[Event]) -> None:
    shown: list[str] = []
    for event in events:
        if isinstance(event, MessageStart):
            shown = []
        elif isinstance(event, MessageUpdate):
            shown.append(event.text)
        elif isinstance(event, MessageEnd) and getattr(event.message, "stop_reason", "") in ("aborted", "error"):
            require(not event.committed or event.message.text == "".join(shown), "cut text must be what was shown")
            require(not getattr(event.message, "tool_calls", ()), "a cut message must hold no tool calls")


def _check_transcript(events: Sequence[Event], result: RunResult[Any]) -> None:
    committed = [event.message for event in events if isinstance(event, MessageEnd) and event.committed]
    require(committed == result.new_messages, "new_messages must be what was committed")
    calls = [call.id for message in result.messages if message.role == "assistant" for call in message.tool_calls]
    answers = [message.tool_call_id for message in result.messages if message.role == "tool"]
    require(len(set(calls)) == len(calls) and sorted(calls) == sorted(answers), "every call must have one result")
    places = [[message.role for message in messages] for messages in (result.messages, repair(result.messages))]
    require(places[0] == places[1], "results must come straight after their calls")
    check_transcript(result.messages)
    require(load_messages(dump_messages(result.messages)) == result.messages, "the transcript must survive saving")
