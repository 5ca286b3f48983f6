"""A message that a chat client sends again, edited or not, takes the place of the one that is stored.

Such a client names its messages itself, and says "this one again" where a Python caller would pass `replacing=`.
Both facts travel in the prompt's `meta`.
"""

from __future__ import annotations

from collections.abc import Sequence

from agent_sync.messages import Message, UserMessage

CLIENT_ID = "agent_sync.client_id"
RESENT = "agent_sync.resent"


def is_resent(prompt: object) -> bool:
    """Whether a client sent this prompt as an edit or a repeat. A message taken from a transcript has an id."""
    return isinstance(prompt, UserMessage) and prompt.id is None and RESENT in prompt.meta


def replaced_by(prompt: UserMessage, messages: Sequence[Message]) -> str | None:
    """The id of the message that a resent prompt stands for, or None if it was never stored, as when it was blocked."""
    asked = [message for message in messages if message.role == "user"]
    name = prompt.meta.get(CLIENT_ID)
    for message in reversed(asked):
        if name and name in (message.id, message.meta.get(CLIENT_ID)):
            return message.id
    # A page that loaded its history with ids of its own can still ask the last question again.
    return asked[-1].id if asked and asked[-1].text == prompt.text else None
