"""One connection to an MCP server. The `mcp` package is asynchronous, so its event loop gets a private thread."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, TypeVar

import anyio
from mcp import Client, MCPError, types

from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.token import CancellationToken
from agent_sync.errors import AgentSyncError
from agent_sync.integrations.mcp.greenlets import hide_loop_from_other_greenlets
from agent_sync.integrations.mcp.transports import Link
from agent_sync.providers.call import Alarm

T = TypeVar("T")

_GRACE_SECONDS = 1.0
_REAPING_SECONDS = 5.0


class McpError(AgentSyncError):
    """An MCP server could not be started or reached, or has gone."""


def too_slow(link: Link) -> McpError:
    """The error for a server that stays silent."""
    return McpError(f"The MCP server {link.label} did not answer within connect_timeout; {link.hint}.")


class Waiter:
    """A caller's wait for the event loop. It yields whenever it is woken, or its `alarm` is due."""

    def __init__(self, token: CancellationToken, alarm: Alarm | None = None) -> None:
        self.token, self._alarm = token, alarm
        self._inbox: Inbox[None] = Inbox()

    def wake(self, *_: object) -> None:
        """Safe from any thread."""
        self._inbox.put(None)

    def wait(self, future: Future[Any], unless: CancellationToken) -> Generator[None, None, bool]:
        """Whether `future` has an outcome. Raises `AbortError` on the caller's cancel."""
        either = CancellationToken(self.token, unless)
        future.add_done_callback(self.wake)
        unsubscribe = either.on_cancellation_requested(self.wake)
        try:
            while not future.done() and not either.is_cancellation_requested:
                self._inbox.get(self._alarm.wake_at if self._alarm else inf)
                yield
        finally:
            unsubscribe()
        if future.done() and not future.cancelled():
            return True
        self.token.raise_if_cancelled()
        return False


class Connection:
    """Begins to connect when made. Once `_ended` is cancelled, no answer will come and it is not used again."""

    def __init__(self, link: Link, connect_timeout: float | None) -> None:
        self._link = link
        self._ended = CancellationToken()
        self._too_late = CancellationToken(self._ended, timeout=connect_timeout)
        self._client: Future[Client] = Future()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="agent_sync mcp", daemon=True)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        """A forked child has the object, but not its thread."""
        return self._pid == os.getpid() and not self._ended.is_cancellation_requested

    def request(self, send: Callable[[Client], Coroutine[Any, Any, T]], waiter: Waiter) -> Generator[None, None, T]:
        """Leaving early, for whatever cause, sends the protocol's cancellation and does not wait for it."""
        link = self._link
        if not self._client.done() and not (yield from waiter.wait(self._client, self._too_late)):
            self._ended.cancel()
            if self._too_late.reason == "timeout":
                raise too_slow(link)
            raise McpError(f"Cannot connect to the MCP server {link.label}; {link.hint}.")
        waiter.token.raise_if_cancelled()
        answer = self._submit(send(self._client.result()))
        try:
            if (yield from waiter.wait(answer, self._ended)):
                return answer.result()
        except MCPError as error:
            if link.is_forgotten:
                self._ended.cancel()
                raise McpError(f"The MCP server {link.label} had restarted and refused the call; try again.") from None
            if error.message == "Server returned an error response":  # the package's words for any HTTP error
                raise McpError(f"The call to the MCP server {link.label} failed; {link.hint}.") from None
            # Servers use this code for errors of their own too, so the package's wording must match as well.
            if error.code != types.CONNECTION_CLOSED or not error.message.startswith(("Connection closed", "SSE ")):
                raise
            self._ended.cancel()
        finally:
            with suppress(RuntimeError):  # the loop may have closed
                answer.cancel()
        raise McpError(f"The MCP server {link.label} went away, so the call may or may not have taken effect.")

    def close(self) -> None:
        """Give the server a moment to leave in good order, and then see to it that it has gone."""
        if self._pid != os.getpid():
            return
        self._ended.cancel()
        if self._thread is not threading.current_thread():  # the collector may call this on any thread
            self._thread.join(_GRACE_SECONDS)
            if self._link.kill():
                self._thread.join(_REAPING_SECONDS)

    def _submit(self, request: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(request, self._loop)
        except RuntimeError:  # the loop has closed, so `_ended` is cancelled and nobody will wait
            request.close()
            return Future()

    def _run(self) -> None:
        try:
            hide_loop_from_other_greenlets()
            # The package's errors may quote a URL with its key, so callers get the link's hint instead.
            with suppress(Exception):
                asyncio.run(self._serve())
        finally:
            self._ended.cancel()
            self._link.kill()

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        with anyio.CancelScope() as scope:
            self._ended.on_cancellation_requested(partial(self._soon, scope.cancel))
            # A result that breaks its schema has still taken effect, so the model must see it.
            async with Client(self._link.open(), validate_tool_results=False) as client:
                self._client.set_result(client)
                await anyio.sleep_forever()

    def _soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop may have closed
            self._loop.call_soon_threadsafe(callback)
