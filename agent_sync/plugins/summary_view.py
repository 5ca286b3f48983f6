"""A stored summary, and what a model is sent of a transcript that holds one.

A summary is a custom message in the transcript. It stands for all that precedes it but the last `kept` turns,
where a turn is a user's message, or an assistant's with its tool results. So no cut parts a call from its result.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from agent_sync.errors import StoredDataError
from agent_sync.history.stored import check_envelope
from agent_sync.messages import CustomMessage, Message, UserMessage
from agent_sync.providers.estimate import estimate_messages

SUMMARY_KIND = "agent_sync.summary"
SUMMARY_VERSION = 1


@dataclass
class View:
    """`head` stands for the summarised turns, and `tail` follows it word for word."""

    summary: CustomMessage | None = None
    head: list[Message] = field(default_factory=list)
    tail: list[Message] = field(default_factory=list)
    since_summary: list[Message] = field(default_factory=list)


def summary_message(text: str, kept: list[Message]) -> CustomMessage:
    """A summary of all but the `kept` messages that end the transcript."""
    data = {"format": SUMMARY_KIND, "version": SUMMARY_VERSION, "text": text, "kept": sum(map(begins_turn, kept))}
    return CustomMessage(kind=SUMMARY_KIND, data=data)


def view_of(messages: list[Message], last: View, request_tokens: int) -> View:
    """The cost is that of the tail, since the head of the `last` view serves until the next summary."""
    for place in reversed(range(len(messages))):
        summary = messages[place]
        if summary.role == "custom" and summary.kind == SUMMARY_KIND:
            break
    else:
        return View(None, [], messages, messages)
    text, kept = _read(summary)
    cut = place
    while kept and cut:
        cut -= 1
        kept -= begins_turn(messages[cut])
    head = last.head if summary is last.summary else _head(messages[:cut], text, messages[cut:place], request_tokens)
    tail = [m for m in messages[cut:] if m.role != "custom" or m.kind != SUMMARY_KIND]
    return View(summary, head, tail, messages[place + 1 :])


def begins_turn(message: Message) -> bool:
    """Whether a cut may come before it."""
    return message.role in ("user", "assistant")


def _head(old: list[Message], summary: str, kept: list[Message], request_tokens: int) -> list[Message]:
    """System messages stay in their own words. So does the request being worked on, up to `request_tokens`."""
    head: list[Message] = [message for message in old if message.role == "system"]
    head.append(UserMessage(text=summary))
    if not any(message.role == "user" for message in kept):
        request = [message for message in old if message.role == "user"][-1:]
        head += request if estimate_messages(request) <= request_tokens else []
    return head


def _read(summary: CustomMessage) -> tuple[str, int]:
    data = check_envelope("summary", SUMMARY_VERSION, summary.data)
    text, kept = data.get("text"), data.get("kept")
    if not isinstance(text, str) or type(kept) is not int or kept < 0:
        raise StoredDataError("Cannot open the stored summary: it is damaged; remove it from the history.")
    return text, kept
