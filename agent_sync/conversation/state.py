"""What a conversation holds, and how much of that its store has."""

from __future__ import annotations

import json

from pydantic_core import to_jsonable_python

from agent_sync.errors import ConversationConflictError
from agent_sync.history.repair import repair
from agent_sync.history.stored import message_to_dict
from agent_sync.messages import Message
from agent_sync.stores.transcript import SavedPause, StoredTranscript


class State:
    """The messages and the pause. What a store fails to take stays here, and goes with the next change."""

    def __init__(self, stored: StoredTranscript | None) -> None:
        self.messages: list[Message] = []
        self.pause: SavedPause | None = None
        self._stored = stored
        self._saved = 0  # the store has this many of `messages`, in their places
        self._is_saved = True
        self._sealed: tuple[SavedPause | None, str | None] = (None, None)

    def load(self) -> None:
        """Take what the store has."""
        if self._stored:
            self.messages, self.pause = self._stored.read()
            self._saved, self._is_saved = len(self.messages), True
            self.repair()
            self.checkpoint()  # seals it

    def repair(self) -> None:
        """Answer the calls of a run that never ended. The store gets that with the next change."""
        mended = repair(self.messages)
        if len(mended) != len(self.messages):
            self._saved, self.messages = min(self._saved, shared_length(self.messages, mended)), mended

    def check(self) -> None:
        """Raise `ConversationConflictError` if the store has moved on."""
        if self._stored:
            self._stored.check()

    def update(self, messages: list[Message], keep: int, pause: SavedPause | None = None) -> None:
        """Become `messages`, whose first `keep` are unchanged, and save. A change that conflicts is undone."""
        self._change(messages, keep, pause, undo_on=ConversationConflictError)
        self.checkpoint()  # seals it

    def touch(self) -> None:
        """Write the same content again, which makes every other copy stale."""
        self._is_saved = False
        self.update(self.messages, len(self.messages), self.pause)

    def claim_pause(self, messages: list[Message], keep: int) -> None:
        """As `update`, but the pause stays unless the store says that it is this writer's."""
        self._change(messages, keep, None, undo_on=BaseException)

    def checkpoint(self) -> str | None:
        """The pause as `Agent.resume` takes it. It is sealed at once, so editing a call's arguments changes nothing."""
        if (pause := self.pause) is None:
            return None
        if self._sealed[0] is not pause:
            messages = [message_to_dict(message) for message in self.messages]
            self._sealed = pause, json.dumps({**pause, "messages": messages}, default=to_jsonable_python)
        return self._sealed[1]

    def _change(
        self, messages: list[Message], keep: int, pause: SavedPause | None, undo_on: type[BaseException]
    ) -> None:
        before, after = (self.messages[keep:], self.pause), (messages[keep:], pause)
        if before == after and self._is_saved:
            return
        try:
            self._saved, self._is_saved = min(self._saved, keep), False
            self.messages[keep:], self.pause = after
            if self._stored:
                self._stored.write(self.messages, self._saved, pause)
        except undo_on:
            self.messages[keep:], self.pause = before
            raise
        self._saved, self._is_saved = len(messages), True


def pause_of(checkpoint: str) -> SavedPause:
    """The reverse of `State.checkpoint`."""
    return {key: value for key, value in json.loads(checkpoint).items() if key != "messages"}


def shared_length(first: list[Message], second: list[Message]) -> int:
    """How many messages two transcripts begin with in common."""
    if first == second:  # the usual case, in which only pointers are compared
        return len(first)
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a is not b and a != b)
    return next(differences, min(len(first), len(second)))
