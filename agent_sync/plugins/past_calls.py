"""State that is read back from tool calls lives wherever the transcript does: in stores, checkpoints and dicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from agent_sync.messages import Message, ToolCall, ToolResultMessage


def past_calls(messages: Sequence[Message]) -> Iterator[tuple[ToolCall, ToolResultMessage]]:
    """Each call that has been answered, with its result, newest first."""
    results: dict[str, ToolResultMessage] = {}
    for message in reversed(messages):
        if message.role == "tool":
            results[message.tool_call_id] = message
        elif message.role == "assistant":
            for call in reversed(message.tool_calls):
                if result := results.pop(call.id, None):
                    yield call, result
