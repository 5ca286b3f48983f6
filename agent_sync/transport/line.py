"""One HTTP exchange that another thread can hang up."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from agent_sync.cancellation.token import CancellationToken

_RESET_ON_CLOSE = struct.pack("HH" if os.name == "nt" else "ii", 1, 0)


class Line:
    """Shuts the socket of one request when `token` is cancelled.

    It holds a duplicate descriptor, which reaches a TLS handshake and cannot be reused for another file.
    Whoever pops the duplicate owns it, so a late cancel never touches a connection that is back in the pool.
    """

    def __init__(
        self,
        token: CancellationToken,
        connect_timeout: float | None = None,
        on_send: Callable[[], object] | None = None,
    ) -> None:
        self.token = CancellationToken(token)
        self.connect_timeout = connect_timeout
        self.on_send = on_send
        self.query = ""
        """Added to the path as it is written, since it may hold a key and urllib3 logs the URL that it is given."""
        self._duplicates: list[int] = []
        self._pid = os.getpid()
        self._unsubscribe = self.token.on_cancellation_requested(self._hang_up)

    def hold(self, descriptor: int) -> None:
        """Make this the socket to shut. Raises `AbortError` if the cancel has already come."""
        self.let_go()
        self._duplicates.append(socket.dup(descriptor))
        if self.token.is_cancellation_requested:
            self._hang_up()
            self.token.raise_if_cancelled()

    def let_go(self) -> bool:
        """Put the socket out of a cancel's reach. False means that a cancel got there first."""
        try:
            socket.close(self._duplicates.pop())
        except IndexError:
            return False
        return True

    def close(self) -> None:
        """End the exchange, hanging up unless its connection has gone back to the pool."""
        self._unsubscribe()
        if self._duplicates:
            self._hang_up()

    def _hang_up(self) -> None:
        if os.getpid() != self._pid:  # a forked child shares the socket, and would cut its parent's stream
            return
        with suppress(IndexError):
            hang_up(self._duplicates.pop())


def hang_up(duplicate: int) -> None:
    """Shut a connection under whoever is blocked on it, and close this duplicate of its descriptor."""
    with suppress(OSError), socket.socket(fileno=duplicate) as sock:
        # Without a reset, a blocked upload stays queued and the server sees no end.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        sock.shutdown(socket.SHUT_RDWR)
