"""What a store must do. `agent_sync.testing.store_contract` tests it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

MAX_ID_LENGTH = 255


@runtime_checkable
class Store(Protocol):
    """Keeps, for each conversation id, one `head` and a list of `rows`. Both are ASCII text of any length.

    Any thread may call it. Ids are compared exactly, and have at most `MAX_ID_LENGTH` characters.
    """

    def head(self, id: str) -> str | None:
        """The conversation's head, or None if there is no such conversation."""

    def rows(self, id: str) -> list[str]:
        """Its rows in order, or an empty list."""

    def write(self, id: str, old_head: str | None, new_head: str, keep: int, rows: Sequence[str]) -> bool:
        """If the head is `old_head`, set it to `new_head`, and replace all but the first `keep` rows with `rows`.

        It is one atomic step. With any other head, change nothing and return False. An `old_head` of None creates.
        """

    def ids(self) -> list[str]:
        """Every conversation's id, the most recently written first."""

    def delete(self, id: str) -> None:
        """Remove the conversation's head and rows, if there are any."""
