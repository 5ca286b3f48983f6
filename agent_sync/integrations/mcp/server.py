"""An MCP server, as a source of tools."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from mcp import Client, MCPError, types

from agent_sync.cancellation.token import CancellationToken, ambient_token
from agent_sync.checks import check_seconds
from agent_sync.errors import AbortError, ToolError
from agent_sync.integrations.mcp.connection import Connection, McpError, Waiter, too_slow
from agent_sync.integrations.mcp.results import value_of
from agent_sync.integrations.mcp.transports import HttpLink, Link, StdioLink
from agent_sync.loop.run import current_run
from agent_sync.providers.address import clean_headers
from agent_sync.tools.context import ToolContext
from agent_sync.tools.tool import Approval, Tool

StrPath = str | os.PathLike[str]

_LONGEST_NAME = 64


class McpServer:
    """Make one with `stdio` or `http`, which connect at once, and share it between threads.

    If the connection is lost, calls in flight get error results and the next call connects again.
    It is closed by `close()` or `with`, when it and its tools are dropped, and at exit.
    """

    def __init__(self, new_link: Callable[[], Link], connect_timeout: float | None) -> None:
        check_seconds("connect_timeout", connect_timeout)
        self._new_link, self._connect_timeout = new_link, connect_timeout
        self._label = new_link().label
        self._lock = threading.Lock()
        self._connections: list[Connection] = []
        self._close = weakref.finalize(self, _close_all, self._connections)
        try:
            self._listed = self._list_tools()
        except BaseException:
            self.close()
            raise

    @classmethod
    def stdio(
        cls,
        command: StrPath,
        *args: StrPath,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        connect_timeout: float | None = 60,
    ) -> McpServer:
        """Start a server as a child process. It gets `env`, and of ours only PATH, HOME and the like: no keys."""
        if not all(isinstance(part, (str, os.PathLike)) for part in (command, *args)):
            raise TypeError("Pass the command and each argument as text, as in McpServer.stdio('python', 'server.py').")
        for name, value in (env or {}).items():
            if not isinstance(value, str):
                raise TypeError(f"The value of {name} in env must be text, not {type(value).__name__}.")
            if os.name == "posix" and not (name.isascii() and name.isidentifier()):
                raise ValueError(f"The shell that starts the server would drop {name!r}; use letters, digits and _.")
        if cwd is not None and not os.path.isdir(cwd):
            raise McpError(f"The MCP server cannot start in {cwd}, which is not a folder.")
        command, cwd = os.fspath(command), None if cwd is None else os.path.abspath(cwd)
        where = os.path.join(cwd or "", command) if os.path.dirname(command) else command
        program = shutil.which(where, path=(env or {}).get("PATH"))
        if program is None:
            first, _, rest = command.partition(" ")  # the rest may hold a key
            cure = "pass each argument separately" if rest else "install it, or give its full path"
            raise McpError(f"The MCP command {first + ' ...' * bool(rest)!r} is not a program that can be run; {cure}.")
        argv = [os.path.abspath(program), *(os.fspath(arg) for arg in args)]
        return cls(partial(StdioLink, argv, dict(env or {}), cwd), connect_timeout)

    @classmethod
    def http(
        cls, url: str, *, headers: Mapping[str, str] | None = None, connect_timeout: float | None = 60
    ) -> McpServer:
        """Connect to a streamable HTTP endpoint. Put a key in `headers`."""
        parts = urlsplit(url.strip()) if isinstance(url, str) else None
        if not parts or parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("An MCP server's URL must begin with http:// or https:// and name a host.")
        return cls(partial(HttpLink, url.strip(), clean_headers(headers)), connect_timeout)

    def tools(
        self,
        only: Iterable[str] | None = None,
        *,
        prefix: str = "",
        parallel: bool = False,
        timeout: float | None = 300,
        needs_approval: Approval = False,
    ) -> list[Tool]:
        """The tools that it listed on connecting, or those named in `only`. `prefix` keeps two servers' apart."""
        names = list(self._listed if only is None else [only] if isinstance(only, str) else only)
        if unknown := [name for name in names if name not in self._listed]:
            raise ValueError(f"The MCP server {self._label} has no tool {unknown[0]!r}; use {', '.join(self._listed)}.")
        options: dict[str, Any] = {"parallel": parallel, "timeout": timeout, "needs_approval": needs_approval}
        taken = {prefix + name for name in self._listed}
        return [_McpTool(self, self._listed[name], _portable(prefix + name, taken), **options) for name in names]

    def close(self) -> None:
        """Disconnect, and end the child process if there is one."""
        with self._lock:
            self._close()

    def __enter__(self) -> McpServer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<McpServer {self._label}>"

    def _connection(self) -> Connection:
        with self._lock:
            if not self._close.alive:
                raise McpError(f"The MCP server {self._label} has been closed.")
            if not self._connections or not self._connections[-1].is_usable:
                # One that was lost ends its own processes, but `close` must still be able to wait for that.
                self._connections[:] = [*self._connections[-1:], Connection(self._new_link(), self._connect_timeout)]
            return self._connections[-1]

    def _list_tools(self) -> dict[str, types.Tool]:
        listed: dict[str, types.Tool] = {}

        async def read_pages(client: Client) -> None:
            cursor = None
            while True:
                page = await client.list_tools(cursor=cursor)
                listed.update((tool.name, tool) for tool in page.tools)
                if not (cursor := page.next_cursor):
                    return

        deadline = CancellationToken(timeout=self._connect_timeout)
        try:
            for _ in self._connection().request(read_pages, Waiter(CancellationToken(ambient_token.get(), deadline))):
                pass
        except MCPError as error:
            raise McpError(f"The MCP server {self._label} did not list its tools: {error.message}") from None
        except AbortError:
            if deadline.is_cancellation_requested:
                raise too_slow(self._new_link()) from None
            raise
        return listed


class _McpTool(Tool):
    def __init__(self, server: McpServer, listed: types.Tool, name: str, **options: Any) -> None:
        schema = {"type": "object", "properties": {}} | listed.input_schema
        super().__init__(name, listed.description or listed.title or "", schema, **options)
        self._server, self._remote_name = server, listed.name

    def steps(self, arguments: dict[str, Any], ctx: ToolContext) -> Generator[None, None, Any]:
        waiter = Waiter(ctx.token, None if self.parallel else current_run.get())

        async def report(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress(message or "", progress=progress, total=total)
            waiter.wake()

        send = partial(Client.call_tool, name=self._remote_name, arguments=arguments, progress_callback=report)
        try:
            return value_of((yield from self._server._connection().request(send, waiter)))
        except (McpError, MCPError) as error:
            raise ToolError(str(error)) from None


def _portable(name: str, taken: set[str]) -> str:
    """MCP allows names that model providers do not."""
    safe = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)
    if len(safe) <= _LONGEST_NAME and (safe == name or safe not in taken):
        return safe
    return f"{safe[: _LONGEST_NAME - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _close_all(connections: list[Connection]) -> None:
    for connection in connections:
        connection.close()
