"""The two ways to reach a server. A link serves one connection."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import AsyncIterator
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
    is_forgotten: bool
    """Whether the server has said that it no longer knows this connection's session."""

    def open(self) -> AbstractAsyncContextManager[Any]:
        """A transport for `mcp.Client`."""

    def kill(self) -> bool:
        """From any thread, end the server's processes. Returns whether there may have been any."""


class StdioLink:
    """A child process."""

    hint = "run the command by hand, or read its standard error"
    is_forgotten = False

    def __init__(self, argv: list[str], env: dict[str, str], cwd: str | None) -> None:
        self.label = repr(os.path.basename(argv[0]))
        self._argv, self._env, self._cwd = argv, env, cwd

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        argv = self._argv
        with ExitStack() as stack:
            if sys.platform != "win32":
                pipe = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="agent_sync-")), "lifeline")
                os.mkfifo(pipe)
                _lifelines[self] = os.open(pipe, os.O_RDWR)
                argv = ["/bin/sh", "-c", _GUARDED, pipe, *argv]
            parameters = StdioServerParameters(command=argv[0], args=argv[1:], env=self._env, cwd=self._cwd)
            # A notebook's sys.stderr is no file that a process could inherit.
            async with stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr) as streams:
                yield streams

    def kill(self) -> bool:
        lifeline = _lifelines.pop(self, None)
        if lifeline is not None:
            os.write(lifeline, b"\n")
            os.close(lifeline)
        return lifeline is not None or sys.platform == "win32"


class HttpLink:
    """A streamable HTTP endpoint."""

    hint = "check that it is running, and its URL"
    is_forgotten = False

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self.label = f"at {urlsplit(url).netloc.rpartition('@')[2]}"
        self._url, self._headers = url, headers

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        # Deadlines are the tokens' job, so that there is one way for a call to be given up.
        client = httpx2.AsyncClient(headers=self._headers, timeout=None, event_hooks={"response": [self._note]})
        async with client, streamable_http_client(self._url, http_client=client) as streams:
            yield streams

    def kill(self) -> bool:
        return False

    async def _note(self, response: httpx2.Response) -> None:
        if response.status_code == 404 and response.request.method == "POST":
            self.is_forgotten = "mcp-session-id" in response.request.headers
        if response.is_error:
            status = response.status_code
            cure = "the key in headers=" if status in (401, 403) else "its URL" if status < 429 else "its log"
            self.hint = f"it answered HTTP {status}, so check {cure}"
