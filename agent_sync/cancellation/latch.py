"""How threads wait for something that happens once."""

from __future__ import annotations

from math import inf
from time import monotonic

from agent_sync.cancellation.inbox import Inbox


class Latch:
    """Like `threading.Event`, but `set` is safe in a signal handler, and `wait` always lets Ctrl-C through."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: dict[Inbox[bool], bool] = {}

    def set(self) -> None:
        """Wake every waiter, now and from now on."""
        self._is_set = True
        for waiter in self._waiters.copy():
            waiter.put(True)

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once it is set, or False after `timeout` seconds."""
        waiter: Inbox[bool] = Inbox()
        try:
            self._waiters[waiter] = True  # added first, checked second, so that a `set` in between is not missed
            if not self._is_set:
                waiter.get(inf if timeout is None else monotonic() + timeout)
        finally:
            self._waiters.pop(waiter, None)
        return self._is_set
