"""A run as the body of a response."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, Literal, TypedDict

from agent_sync._loop.streams import EventStream, InlineStream
from agent_sync.cancellation.token import CancellationToken
from agent_sync.checks import check_seconds
from agent_sync.events import AgentEnd, Event
from agent_sync.integrations.wsgi.disconnect import DISCONNECTED, watch_client
from agent_sync.integrations.wsgi.formats import Format, Include
from agent_sync.log import log

FormatName = Literal["events", "vercel"]

_HEARTBEAT = b":\n\n"
_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache, no-transform",
    "Content-Encoding": "identity",  # gzip middleware, which buffers, leaves an encoded response alone
    "X-Accel-Buffering": "no",  # nginx
}
_NO_RUN_HEADERS = {"Cache-Control": "no-store"}  # a 204 may otherwise be cached, and hide the next run


class SSEOptions(TypedDict, total=False):
    """The keywords that `sse_response` passes to `sse`."""

    environ: Mapping[str, Any] | None
    heartbeat: float | None
    cancel_on_disconnect: bool
    include: Include
    format: FormatName


def sse(
    stream: EventStream[Any] | None,
    *,
    environ: Mapping[str, Any] | None = None,
    heartbeat: float | None = 15,
    cancel_on_disconnect: bool = True,
    include: Include = (),
    format: FormatName = "events",
) -> SSEBody:
    """A WSGI body of server-sent events. Send its `headers` with it.

    The browser gets `text` events and one `done`; `include` adds "tools", "reasoning", "errors" or Event classes.
    A departed client is noticed from the socket in `environ`, else by a comment written every `heartbeat` seconds.
    """
    if not isinstance(stream, EventStream | None):
        raise TypeError(f"sse takes what agent.stream() or agent.start() returns, not {type(stream).__name__}.")
    check_seconds("heartbeat", heartbeat)
    if heartbeat == 0:
        raise ValueError("heartbeat must be above 0 seconds; pass None for no heartbeats.")
    return SSEBody(stream, _format(format, include), environ or {}, heartbeat, cancel_on_disconnect)


def _format(name: FormatName, include: Include) -> Format:
    if name == "events":
        return Format(include)
    if name == "vercel":
        from agent_sync.integrations.wsgi.vercel import VercelFormat

        return VercelFormat(include)
    raise ValueError(f"There is no format {name!r}; use 'events' or 'vercel'.")


class SSEBody(Iterator[bytes]):
    """What `sse` returns. It is a class because a generator that never began cannot clean up when closed."""

    def __init__(
        self,
        stream: EventStream[Any] | None,
        format: Format,
        environ: Mapping[str, Any],
        heartbeat: float | None,
        cancel_on_disconnect: bool,
    ) -> None:
        self.status = "200 OK" if stream else "204 No Content"
        """For `start_response`."""
        self.headers = list(({**_HEADERS, **format.headers} if stream else _NO_RUN_HEADERS).items())
        """For `start_response`. They keep proxies and middleware from buffering."""
        self.context = copy_context()
        """The view's context variables. The server reads a body after middleware has reset them."""
        self._stream, self._cancels = stream, cancel_on_disconnect
        self._has_begun = False
        if stream is None:
            return
        seen = _events_seen(environ.get("HTTP_LAST_EVENT_ID", ""), stream.run_id)
        # Neither generator refers back to this object, so dropping it hangs up without waiting for the collector.
        self._events = _watch(stream, heartbeat, watch_client(environ) if cancel_on_disconnect else None)
        self._pieces = _write(self._events, format, heartbeat, stream.run_id.encode(), seen)

    def __next__(self) -> bytes:
        if self._stream is None:
            raise StopIteration
        self._has_begun = True
        return self.context.run(next, self._pieces)

    def client_left(self) -> None:
        """Cancel the run, unless it is to outlive its client. Safe from any thread."""
        if self._stream and self._cancels:
            self._stream.cancel(DISCONNECTED)

    def close(self) -> None:
        """The server calls this when the response has ended, or a write has failed."""
        if self._stream:
            self.client_left()
            self.context.run(self._finish, self._stream)

    def _finish(self, stream: EventStream[Any]) -> None:
        runs_here = isinstance(stream, InlineStream)
        with closing(self._pieces), closing(self._events):
            if runs_here and self._has_begun and not self._cancels:
                for _ in self._events:  # no other thread would finish the run
                    pass
        if self._cancels or runs_here:
            stream.close()


def _watch(
    stream: EventStream[Any], heartbeat: float | None, client: CancellationToken | None
) -> Generator[Event | None, None, None]:
    """The stream's events. While they are being read, the `client` leaving cancels the run."""
    with ExitStack() as stack:
        if client:
            stack.callback(client.on_cancellation_requested(partial(stream.cancel, DISCONNECTED)))
            client.poll()  # a client that left while its request was queued costs no model call
        yield from stream.iter_events(heartbeat)


def _write(
    events: Iterator[Event | None], format: Format, heartbeat: float | None, run_id: bytes, seen: int
) -> Generator[bytes, None, None]:
    yield _HEARTBEAT  # servers hold the headers until the first bytes
    count, written_at = 0, monotonic()
    for event in events:
        if type(event) is AgentEnd and event.result.error:  # the browser is not told why, so the server's log must be
            log.error("Run %s failed", event.result.run_id, exc_info=event.result.error)
        piece = b""
        for frame in format.frames(event) if event else ():
            count += 1
            if count > seen:
                piece += b"%bid: %b:%d\n\n" % (frame, run_id, count)
        # Events that the browser is not told of, such as a long reasoning, must not put the heartbeat off.
        if piece or (heartbeat and (event is None or monotonic() - written_at >= heartbeat)):
            yield piece or _HEARTBEAT
            written_at = monotonic()


def _events_seen(last_event_id: str, run_id: str) -> int:
    """An id from another run counts for nothing, so a view that starts a new run sends all of it."""
    its_run, _, count = last_event_id.rpartition(":")
    return int(count) if its_run == run_id and count.isdecimal() and len(count) < 19 else 0
