"""A message that a chat client sends again, edited or not, takes the place of the one that is stored.

Such a client names its messages itself, and says "this one again" where a Python caller would pass `replacing=`.
Both facts travel in the prompt's `meta`.
"""

from __future__ import annotations

from collections.abc import Sequence

from agent_sync.messages import Message

CLIENT_ID = "agent_sync.client_id"
RESENT = "agent_sync.resent"


def replaced_by(prompts: Sequence[Message], messages: Sequence[Message]) -> str | None:
    """The id of the stored message that a prompt stands for. It is None for a new one, and for one that was blocked."""
    if len(prompts) != 1 or RESENT not in (prompt := prompts[0]).meta:
        return None
    if prompt.id is not None:  # a program took it from a transcript, and is asking it anew
        return None
    asked, name = [message for message in messages if message.role == "user"], prompt.meta.get(CLIENT_ID)
    for message in reversed(asked):
        if name and name in (message.id, message.meta.get(CLIENT_ID)):
            return message.id
    # A page that loaded its history with ids of its own can still ask the last question again.
    return asked[-1].id if asked and asked[-1].text == prompt.text else None
