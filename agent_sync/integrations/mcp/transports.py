"""The two ways to reach a server. A link serves one connection."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Any, Protocol
from urllib.parse import urlsplit

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from agent_sync.cancellation.workers import after_fork

# The server leads its own process group. A shell in that group waits on a pipe that only this process writes to,
# so the group is killed when we ask, or a second after we die, even of SIGKILL. On Windows a job object does this.
_GUARDED = 'exec 3<"$0"; (read _ <&3 || sleep 1; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'

_LARGEST_MESSAGE = 64 * 2**20  # the package's own limit, one megabyte, is less than a screenshot

_lifelines: dict[object, int] = {}


def _drop_lifelines() -> None:
    while _lifelines:
        os.close(_lifelines.popitem()[1])


after_fork(_drop_lifelines)


class Link(Protocol):
    """A way to a server."""

    label: str
    """Names the server in errors, and holds no key."""
    hint: str
    """Where to look if connecting failed."""
    is_child: bool
    """Whether each connection starts a new server, which knows nothing of the last."""
    has_refused: bool
    """Whether every HTTP error so far has been a refusal. After one of 500 or more, a call may have run."""

    def open(self, on_end: Callable[[], None]) -> AbstractAsyncContextManager[Any]:
        """A transport for `mcp.Client`. It calls `on_end` if it sees the server leave."""

    def kill(self) -> bool:
        """From any thread, end the server's processes. Returns whether there may have been any."""


class _Watched:
    """A stream of the server's messages. The package would notice that it has ended only by failing the next call."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream, self._on_end = stream, on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Any:
        return self._stream.__aiter__()

    async def __aenter__(self) -> None:
        await self._stream.__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        self._on_end()
        await self._stream.__aexit__(*exception)


class StdioLink:
    """A child process."""

    hint = "run the command by hand, or read its standard error"
    is_child = True
    has_refused = True

    def __init__(self, argv: list[str], env: dict[str, str], cwd: str | None) -> None:
        self.label = repr(os.path.basename(argv[0]))
        self._argv, self._env, self._cwd = argv, env, cwd

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        argv = self._argv
        with ExitStack() as stack:
            if sys.platform != "win32":
                pipe = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="agent_sync-")), "lifeline")
                os.mkfifo(pipe)
                _lifelines[self] = os.open(pipe, os.O_RDWR)
                argv = ["/bin/sh", "-c", _GUARDED, pipe, *argv]
            parameters = StdioServerParameters(command=argv[0], args=argv[1:], env=self._env, cwd=self._cwd)
            # A notebook's sys.stderr is no file that a process could inherit.
            async with stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr) as (incoming, outgoing):
                yield _Watched(incoming, on_end), outgoing

    def kill(self) -> bool:
        lifeline = _lifelines.pop(self, None)
        if lifeline is not None:
            os.write(lifeline, b"\n")
            os.close(lifeline)
        return lifeline is not None or sys.platform == "win32"


class HttpLink:
    """A streamable HTTP endpoint."""

    hint = "check that it is running, and its URL"
    is_child = False
    has_refused = True

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self.label = f"at {urlsplit(url).netloc.rpartition('@')[2]}"
        self._url, self._headers = url, headers

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        # Deadlines are the tokens' job, so that there is one way for a call to be given up.
        client = httpx2.AsyncClient(headers=self._headers, timeout=None, event_hooks={"response": [self._note]})
        transport = streamable_http_client(self._url, http_client=client, max_sse_event_size=_LARGEST_MESSAGE)
        async with client, transport as (incoming, outgoing):
            yield _Watched(incoming, on_end), outgoing

    def kill(self) -> bool:
        return False

    async def _note(self, response: httpx2.Response) -> None:
        status, request = response.status_code, response.request
        if status == 400 and "mcp-session-id" in request.headers and b"session" in (await response.aread()).lower():
            response.status_code = 404  # the protocol's answer for an unknown session, where many servers give 400
        if response.is_error and request.method == "POST":
            self.has_refused &= status < 500
            cure = "the key in headers=" if status in (401, 403) else "its URL" if status < 429 else "its log"
            self.hint = f"it answered HTTP {status}, so check {cure}"
