"""How one thread waits for others."""

from __future__ import annotations

import threading
from collections import deque
from math import inf
from time import monotonic
from typing import Generic, TypeVar, overload

from agent_sync.errors import mark_interrupt

T = TypeVar("T")

_SIGNAL_SLICE = 0.1
_LONGEST_WAIT = 3600.0


class Inbox(Generic[T]):
    """A queue whose `put` is safe in a signal handler or a finalizer.

    So is `SimpleQueue`'s, but before Python 3.13 its timed `get` waits for ever if the time runs out at a wake-up.
    """

    __slots__ = ("_bell", "items")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._bell = threading.Lock()  # released to ring; looked up now, so that gevent's patch applies
        self._bell.acquire()

    def put(self, item: T) -> None:
        """Add an item. It never blocks."""
        self.items.append(item)
        if self._bell.locked():
            self._ring()

    def _ring(self) -> None:
        try:  # noqa: SIM105 - once for each delta, where `suppress` is slow
            self._bell.release()
        except RuntimeError:  # another thread has just rung
            pass

    def has_item_within(self, seconds: float) -> bool:
        """Wait for an item for at most `seconds`, and leave it there."""
        try:
            if not self.items:
                self._bell.acquire(True, seconds)
        except BaseException as error:
            mark_interrupt(error)
            raise
        return bool(self.items)

    @overload
    def get(self) -> T: ...

    @overload
    def get(self, until: float) -> T | None: ...

    def get(self, until: float = inf) -> T | None:
        """The next item, or None once the monotonic clock reaches `until`."""
        # A signal that lands just before a wait is handled only after it, so the main thread waits in slices.
        on_main = threading.get_ident() == threading.main_thread().ident
        try:
            while True:
                if self.items:
                    try:
                        item = self.items.popleft()
                    except IndexError:  # another consumer took it
                        continue
                    if self.items and self._bell.locked():  # one ring may have stood for several items
                        self._ring()
                    return item
                if until == inf:
                    self._bell.acquire(True, _SIGNAL_SLICE if on_main else -1)
                elif (left := until - monotonic()) > 0:
                    self._bell.acquire(True, min(left, _SIGNAL_SLICE if on_main else _LONGEST_WAIT))
                else:
                    return None
        except BaseException as error:
            mark_interrupt(error)
            raise
