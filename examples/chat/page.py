"""What the page sends, and what it is shown."""

from typing import Any

from pydantic import BaseModel, Field, StrictBool

from agent_sync import Conversation

CONTENT_SECURITY_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"


class Turn(BaseModel):
    """A message or, with `decisions`, the answer to an approval. The page makes up `run_id`, so it can stop early."""

    run_id: str = Field(min_length=1, max_length=64)
    text: str = Field("", max_length=10_000)
    decisions: dict[str, StrictBool] | None = None


def history(chat: Conversation) -> dict[str, Any]:
    """The conversation as the events that would have streamed, so that the page draws both in one way."""
    messages, pending = chat.messages, [call.model_dump() for call in chat.pending]
    waiting = {call["id"] for call in pending}
    events: list[tuple[str, Any]] = []
    for message in messages:
        if message.role == "user":
            events.append(("prompt", {"text": message.text}))
        elif message.role == "assistant":
            if message.text:
                events.append(("text", {"text": message.text}))
            if message.stop_reason in ("aborted", "error"):
                events.append(("done", {"status": "cancelled" if message.stop_reason == "aborted" else "error"}))
            events += [("tool_call", call.model_dump()) for call in message.tool_calls if call.id not in waiting]
        elif message.role == "tool" and message.tool_call_id not in waiting:
            result = {"id": message.tool_call_id, "text": message.text, "is_error": message.is_error}
            events.append(("tool_result", result))
    if pending:
        events.append(("done", {"status": "paused", "pending": pending}))
    return {"events": events, "unanswered": bool(messages) and messages[-1].role != "assistant" and not pending}
