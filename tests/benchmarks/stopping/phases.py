"""Loopback servers that each hold one call in one phase, and see when its client hangs up."""

import os
import select
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic, sleep

from tests.benchmarks.frames import refusal, response_frames
from tests.benchmarks.server import content_length

RETRY_AFTER = 1

_SYN_SENT = "02"
_OPENING, _DELTA, _ = response_frames([{"content": "word "}])


class Phase:
    scheme = "http"
    prompt_chars = 50
    has_text = False
    has_connection = True

    def __init__(self, client_pid):
        self._client_pid = client_pid
        self.reached, self.closed = threading.Event(), threading.Event()
        self.closed_at = None
        self.retried = False
        self.over = False
        """Set to stop dripping and polling, which would disturb later phases."""
        self._sockets = ExitStack()
        self._listener = self._sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        self._port = self._listener.getsockname()[1]
        self.url, self.proxy = f"{self.scheme}://127.0.0.1:{self._port}/v1", None

    def __enter__(self):
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.over = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._sockets.close()

    def _watch(self):
        with suppress(OSError):
            self._hold()
        self.closed_at = monotonic()
        self.closed.set()

    def _hold(self):
        """Set `reached`, and return or raise once the client has hung up."""
        connection = self._accept()
        self._begin(connection)
        self.reached.set()
        self._go_on(connection)

    def _accept(self):
        return self._sockets.enter_context(self._listener.accept()[0])

    def _begin(self, connection):
        connection.recv(65536)

    def _go_on(self, connection):
        _hangs_up(connection, None)


def _hangs_up(connection, seconds):
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(seconds and seconds * 1000))


def _read_request(connection):
    with connection.makefile("rb") as file:
        head = b""
        while (line := file.readline()).strip():
            head += line
        file.read(content_length(head))


class Connect(Phase):
    """The backlog is full, so the server sees nothing. Instead, /proc shows when the client has closed its socket."""

    def __init__(self, client_pid):
        super().__init__(client_pid)
        self._sockets.enter_context(socket.create_connection(self._listener.getsockname()))

    def _hold(self):
        while not (inode := self._connecting_inode()) and not self.over:
            sleep(0.01)
        held = [path for path in Path(f"/proc/{self._client_pid}/fd").iterdir() if _is_socket(path, inode)]
        self.reached.set()
        while not self.over and any(_is_socket(path, inode) for path in held):
            sleep(0.0002)

    def _connecting_inode(self):
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        return next((row[9] for row in rows if row[2].endswith(f":{self._port:04X}") and row[3] == _SYN_SENT), None)


def _is_socket(descriptor, inode):
    with suppress(FileNotFoundError):
        return os.readlink(descriptor) == f"socket:[{inode}]"
    return False


class Handshake(Phase):
    scheme = "https"


class ProxyConnect(Phase):
    scheme = "https"

    def __init__(self, client_pid):
        super().__init__(client_pid)
        self.proxy = f"http://127.0.0.1:{self._port}"


class Upload(Phase):
    """Reads at about 3 MB a second."""

    prompt_chars = 16 * 10**6

    def _go_on(self, connection):
        while not self.over and not _hangs_up(connection, 0.01):
            connection.recv(32768)


class HeaderWait(Phase):
    def _begin(self, connection):
        _read_request(connection)


class StalledBody(Phase):
    has_text = True

    def _begin(self, connection):
        _read_request(connection)
        connection.sendall(_OPENING + 3 * _DELTA)


class DrippingBody(StalledBody):
    def _go_on(self, connection):
        while not self.over and not _hangs_up(connection, 0.02):
            connection.sendall(_DELTA)


class Backoff(Phase):
    has_connection = False

    def _begin(self, connection):
        _read_request(connection)
        connection.sendall(refusal(429, "Slow down.", f"Retry-After: {RETRY_AFTER}\r\nConnection: close\r\n"))

    def _go_on(self, connection):
        self._accept()
        self.retried = True


PHASES = {
    "connect": Connect,
    "TLS handshake": Handshake,
    "proxy CONNECT": ProxyConnect,
    "upload": Upload,
    "header wait": HeaderWait,
    "stalled body": StalledBody,
    "dripping body": DrippingBody,
    "backoff": Backoff,
}
