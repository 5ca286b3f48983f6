"""One writer's copy of a stored conversation: the format, its version and every refusal, for all stores."""

from __future__ import annotations

import json
import os
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from agent_sync.errors import ConversationConflictError, StoredDataError
from agent_sync.history.stored import check_envelope, message_to_dict, messages_from_dicts, parse, serialize, upgrade
from agent_sync.messages import Message
from agent_sync.stores.store import MAX_ID_LENGTH, Store

CONVERSATION_VERSION = 2

SavedPause = dict[str, Any]
"""A checkpoint without its messages, which are the conversation's own."""

_BATCH = 200  # rows parsed at once, which keeps the parser's own memory small
_encode = json.JSONEncoder(separators=(",", ":"), default=to_jsonable_python).encode


class StoredTranscript:
    """Reads and writes one conversation. A write passes only if nobody else has written since this copy last did."""

    def __init__(self, store: Store, id: str) -> None:
        if not isinstance(store, Store) or isinstance(store, type):
            raise TypeError(f"store must be a store, such as MemoryStore() or SQLiteStore(path), not {store!r:.60}.")
        self._store, self._id = store, id
        self._head: str | None = None
        self._unconfirmed: str | None = None  # the head of a write that raised, and so may or may not have landed

    def read(self) -> tuple[list[Message], SavedPause | None]:
        """The stored messages and pause. Raises `StoredDataError` for what cannot be trusted."""
        while (head := self._store.head(self._id)) is not None:
            # A write may come between the two reads. If the rows still fit the head, this copy is only stale.
            try:
                messages, pause = _decode(head, self._store.rows(self._id))
            except StoredDataError:
                if self._store.head(self._id) == head:
                    raise
                continue
            if pause is None or self._store.head(self._id) == head:
                break
        else:
            messages, pause = [], None
        self._head, self._unconfirmed = head, None
        return upgrade(messages, self._id), pause

    def check(self) -> None:
        """Raise `ConversationConflictError` if this copy is stale."""
        head = self._store.head(self._id)
        if head != self._head and (head is None or head != self._unconfirmed):
            raise self._conflict()
        self._head, self._unconfirmed = head, None

    def write(self, messages: list[Message], keep: int, pause: SavedPause | None) -> None:
        """Store `messages`, of which the first `keep` are there already."""
        rows = [_encode(message_to_dict(message)) for message in messages[keep:]]
        # The random revision makes every head unique, even across a delete.
        head = serialize(
            "conversation", CONVERSATION_VERSION, revision=os.urandom(8).hex(), count=len(messages), pause=pause
        )
        if self._unconfirmed is not None:
            self.check()
        self._unconfirmed = head
        if not self._store.write(self._id, self._head, head, keep, rows):
            raise self._conflict()
        self._head, self._unconfirmed = head, None

    def _conflict(self) -> ConversationConflictError:
        return ConversationConflictError(
            f"Another writer has changed or deleted the conversation {self._id!r}; call reload() and try again."
        )


def check_id(id: object) -> None:
    """Accept only an id that every store keeps exactly."""
    if not isinstance(id, str):
        raise TypeError(f"A conversation's id must be text, not {type(id).__name__}; pass str(id).")
    if id == "None":
        raise ValueError("The id is 'None', which every anonymous visitor would share; use a session key, or a login.")
    if not 0 < len(id) <= MAX_ID_LENGTH or not id.isprintable() or id != id.strip():
        raise ValueError(
            f"A conversation's id must be 1 to {MAX_ID_LENGTH} printable characters, with no space at either end."
        )


def _decode(head: str, rows: list[str]) -> tuple[list[Message], SavedPause | None]:
    document = check_envelope("conversation", CONVERSATION_VERSION, parse("conversation", head))
    messages: list[Message] = []
    for start in range(0, len(rows), _BATCH):
        messages += _read_batch(f"[{','.join(rows[start : start + _BATCH])}]")
    pause = document.get("pause")
    if not document.get("count") == len(rows) == len(messages) or not isinstance(pause, dict | None):
        raise StoredDataError("Cannot open the stored conversation: it is damaged, as its head and rows do not match.")
    return messages, pause


def _read_batch(text: str) -> list[Message]:
    try:
        return _message_list().validate_json(text)
    except ValidationError:  # damage, or what only Python's parser takes: half an emoji, or very deep nesting
        return messages_from_dicts(parse("conversation", text))


@cache
def _message_list() -> TypeAdapter[list[Message]]:
    return TypeAdapter(list[Annotated[Message, Field(discriminator="role")]])
