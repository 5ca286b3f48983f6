"""The reader's side of a run: a thread that turns its entries in Redis into a local stream, and always ends it."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from redis import RedisError

from agent_sync._loop.state import RunState
from agent_sync._loop.streams import BackgroundStream
from agent_sync.agent import Agent
from agent_sync.cancellation.token import CancellationToken
from agent_sync.cancellation.workers import spawn
from agent_sync.errors import StoredDataError
from agent_sync.events import AgentEnd, Event
from agent_sync.integrations.celery.channel import Channel, lost
from agent_sync.integrations.celery.errors import error_from_dict
from agent_sync.integrations.celery.mirror import Mirror
from agent_sync.integrations.celery.wire import load_event, restore_output


class Follower:
    """It holds its stream weakly, and leaves once that has been dropped, unless it has a Stop to see to."""

    def __init__(self, channel: Channel, run: RunState, agent: Agent[Any]) -> None:
        self._channel, self._mirror, self._agent = channel, Mirror(run), agent
        self._seen = 0
        self._has_ended = False
        self._stop = CancellationToken()
        self._unwatch: Callable[[], None] | None = None

    def start(self, token: CancellationToken | None = None) -> BackgroundStream[Any]:
        """The run's stream, from its first event. `token` stops the run for as long as that lasts."""
        stream: BackgroundStream[Any] = BackgroundStream(
            self._channel.run_id, self._cancel, self._channel.stop_after_turn, self._agent.propagate
        )
        self._stream = weakref.ref(stream)
        if token is not None:
            # On a worker, because a token may be cancelled in a signal handler, and must not wait for Redis.
            self._unwatch = token.on_cancellation_requested(lambda: spawn(partial(self._cancel, token.reason or "")))
        spawn(self._follow)
        return stream

    def _cancel(self, reason: str) -> None:
        self._stop.cancel(reason)
        with suppress(RedisError):  # `_read` sends it again
            self._send_stop()

    def _send_stop(self) -> None:
        if (reason := self._stop.reason) is not None:
            self._channel.stop(reason)

    def _follow(self) -> None:
        try:
            while not self._has_ended and (self._stream() or self._unwatch or self._stop.reason is not None):
                for kind, text in self._channel.hub.patiently(self._read):
                    self._seen += 1
                    self._take(kind, text)
        except Exception as error:
            self._end(error)

    def _read(self) -> list[tuple[str, str]]:
        self._send_stop()
        return self._channel.read(self._seen)

    def _take(self, kind: str, text: str) -> None:
        match kind:
            case "cancelled":
                return self._end(text)
            case "lost":
                return self._end(lost(text))
            case "error":
                return self._end(error_from_dict(json.loads(text)))
        try:
            event = load_event(text)
            if type(event) is AgentEnd:
                event = AgentEnd(restore_output(event.result, self._agent))
        except Exception as error:
            cure = "run the same code on the workers as here, with output validators that pass on both"
            raise StoredDataError(f"Cannot read what the worker sent; {cure}.") from error
        self._mirror.note(event)
        self._deliver(event)

    def _end(self, cause: str | Exception) -> None:
        for event in self._mirror.end(cause):
            self._deliver(event)

    def _deliver(self, event: Event) -> None:
        if type(event) is AgentEnd:
            self._has_ended = True
            if self._unwatch:
                self._unwatch()
        if stream := self._stream():
            stream.publish(event)  # type: ignore[arg-type]  # or a plugin's own
