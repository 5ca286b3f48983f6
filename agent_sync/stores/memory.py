"""A store that lasts as long as the process."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from agent_sync.stores.store import Store


class MemoryStore(Store):
    """For tests and single-process programs. It holds the same text as any other store."""

    def __init__(self) -> None:
        self._heads: dict[str, str] = {}  # in the order of their last write
        self._rows: dict[str, list[str]] = {}
        self._lock = threading.RLock()

    def head(self, id: str) -> str | None:
        with self._lock:
            return self._heads.get(id)

    def rows(self, id: str) -> list[str]:
        with self._lock:
            return list(self._rows.get(id, ()))

    def write(self, id: str, old_head: str | None, new_head: str, keep: int, rows: Sequence[str]) -> bool:
        with self._lock:
            if self._heads.get(id) != old_head:
                return False
            stored = self._rows.setdefault(id, [])
            if old_head is not None:
                del self._heads[id]
            # No call comes between the changes, so Ctrl-C cannot either.
            stored[keep:], self._heads[id] = rows, new_head
            return True

    def ids(self) -> list[str]:
        with self._lock:
            return list(reversed(self._heads))

    def delete(self, id: str) -> None:
        with self._lock:
            self._heads.pop(id, None)
            self._rows.pop(id, None)
