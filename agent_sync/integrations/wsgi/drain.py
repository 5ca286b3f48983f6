"""Ending a process's streams in good order when it is told to stop.

A server that gets SIGTERM waits a while for its requests and then kills them, which cuts each response in the middle
and saves nothing more. It does not wait at all for a run that has outlived its request. So from the signal on, runs
get some time to finish, and the rest are cancelled, which stores their text and sends `done` as any Stop does.
"""

from __future__ import annotations

import atexit
import os
import signal
import time
from math import inf
from time import monotonic
from types import FrameType
from typing import Any
from weakref import ref

from agent_sync._loop.streams import EventStream
from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.workers import spawn
from agent_sync.checks import check_given, check_seconds
from agent_sync.integrations.wsgi.formats import SHUTDOWN
from agent_sync.log import log

_LOOK_SECONDS = 0.05
_READER_SECONDS = 1.0  # for the `done` of a run that another process is draining at the same time
_ENDING_SECONDS = 5.0  # for a tool that was running


def drain_on_sigterm(grace: float = 20) -> None:
    """When this process gets SIGTERM, let the runs that it is streaming finish, and stop those that take too long.

    Call it once in each worker, on the main thread, after the server has set its own handlers. In gunicorn.conf.py:

        def post_worker_init(worker):
            from agent_sync.integrations.wsgi import drain_on_sigterm  # here, so that gevent can patch first

            drain_on_sigterm()

    Args:
        grace: How many seconds runs may go on. Keep it at least 5 below the time after which the process is killed,
            which is 30 seconds for both gunicorn and Kubernetes unless you have changed it.

    A run that is stopped keeps its text, and its browser gets `done` with the reason "shutdown". A response that only
    follows another process's run ends without `done`, so that its browser can attach again. The same happens when the
    process exits for another reason, such as gunicorn's `max_requests`.
    """
    global _drain
    check_given(grace=grace)
    check_seconds("grace", grace)
    if _drain is None or _drain.pid != os.getpid():
        _drain = _Drain()
    _drain.grace = grace


def track(stream: EventStream[Any]) -> None:
    """Include a response's stream in the drain, if there is one."""
    if _drain:
        _drain.add(stream)


def untrack(stream: EventStream[Any]) -> None:
    """The response has ended. A run that outlives it is still drained."""
    if _drain:
        _drain.responses.pop(id(stream), None)


class _Drain:
    """It takes no lock, since the signal handler can interrupt a request on the same thread."""

    def __init__(self) -> None:
        self.pid, self.grace = os.getpid(), 0.0
        self.responses: dict[int, ref[EventStream[Any]]] = {}  # weak, because dropping a stream must still hang up
        self._background: set[EventStream[Any]] = set()
        self._stops_at = inf
        self._is_finished = False
        self._signals: Inbox[bool] = Inbox()
        self._servers_handler = signal.signal(signal.SIGTERM, self._on_signal)
        spawn(self._wait_for_signal)  # now, since under gevent a signal handler may not start a thread
        atexit.register(self._drain)

    def add(self, stream: EventStream[Any]) -> None:
        key = id(stream)
        self.responses[key] = ref(stream, lambda dropped: self.responses.pop(key, None))
        if stream.owns_run and not stream.runs_here:
            self._background -= {each for each in self._background.copy() if each.done}
            self._background.add(stream)
        if stream.owns_run and monotonic() >= self._stops_at:
            stream.cancel(SHUTDOWN)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals.put(True)
        if callable(self._servers_handler):
            self._servers_handler(number, frame)
        elif self._servers_handler == signal.SIG_DFL and (self._is_finished or self.pid != os.getpid()):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _wait_for_signal(self) -> None:
        self._signals.get()
        self._drain()
        self._is_finished = True
        if self._servers_handler == signal.SIG_DFL:  # the signal was to end the process, and only the handler can
            time.sleep(_LOOK_SECONDS)  # for a server that writes from a buffer
            os.kill(self.pid, signal.SIGTERM)

    def _drain(self) -> None:
        if self.pid != os.getpid():  # a forked child has these streams, but none of their runs
            return
        self._stops_at = min(self._stops_at, monotonic() + self.grace)
        while streams := self._unfinished():
            late = monotonic() - self._stops_at
            if late > _ENDING_SECONDS:
                return log.warning("%d streams had not ended when the time to drain them ran out", len(streams))
            for stream in streams:
                if stream.owns_run and late >= 0:
                    stream.cancel(SHUTDOWN)
                elif late >= _READER_SECONDS:
                    stream.leave(None)
            time.sleep(_LOOK_SECONDS)  # looked up now, so that gevent's patch applies

    def _unfinished(self) -> set[EventStream[Any]]:
        being_sent = {stream for each in self.responses.copy().values() if (stream := each())}
        return being_sent | {stream for stream in self._background.copy() if not stream.done}


_drain: _Drain | None = None
