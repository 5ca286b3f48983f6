"""`Agent.start`: the loop runs elsewhere, and never waits for its consumer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from math import inf
from time import monotonic
from typing import Any, NoReturn

from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.token import CancellationToken
from agent_sync.cancellation.workers import spawn
from agent_sync.checks import check_seconds
from agent_sync.events import AgentEnd, Event
from agent_sync.log import log
from agent_sync.loop.driver import drive, finish
from agent_sync.loop.run import Run
from agent_sync.loop.stream import EventStream
from agent_sync.result import OutputT, RunResult

_ENDING_SECONDS = 2.0  # how long a consumer that has cancelled waits for a tool that is still running


class BackgroundStream(EventStream[OutputT]):
    """Events that another thread `publish`es. Leaving its loop, or dropping it, leaves the run going."""

    def __init__(
        self, run_id: str, cancel: Callable[[str], object], propagate: tuple[type[BaseException], ...] = ()
    ) -> None:
        self.run_id, self._propagate = run_id, propagate
        self.publisher: int | None = None
        self._cancel = cancel
        self._events: Inbox[Event | bool] = Inbox()
        self._ended = CancellationToken()  # as a latch, because its wait lets Ctrl-C through
        self._result: RunResult[OutputT] | None = None

    def publish(self, event: Event) -> None:
        """Add the next event; `agent_end` is the last."""
        if type(event) is not AgentEnd:
            return self._events.put(event)
        self._result = event.result
        self._events.put(event)
        self._events.put(False)
        self._ended.cancel()

    @property
    def done(self) -> bool:
        return self._result is not None

    def iter_events(self, heartbeat: float | None = None) -> Generator[Event | None, None, None]:
        check_seconds("heartbeat", heartbeat)
        while (event := self._next(heartbeat)) is not False:
            yield event  # type: ignore[misc]

    def __next__(self) -> Event:
        if not isinstance(event := self._next(None), Event):
            raise StopIteration
        return event

    def result(self, timeout: float | None = None) -> RunResult[OutputT]:
        check_seconds("timeout", timeout)
        if self._result is None:
            if self.publisher == threading.get_ident():
                raise RuntimeError("A run cannot be waited for from its own tool or callback; use cancel() there.")
            try:
                self._ended.wait(timeout)
            except BaseException as error:
                self._interrupted(error)
        if self._result is None:
            raise TimeoutError(f"The run has not ended within {timeout} seconds.")
        return self._result

    def cancel(self, reason: str = "cancelled") -> None:
        if self._result is None:
            self._cancel(reason)

    def close(self) -> None:
        self._stop("closed")

    def _next(self, heartbeat: float | None) -> Event | bool | None:
        try:
            event = self._events.get(inf if heartbeat is None else monotonic() + heartbeat)
        except BaseException as error:
            self._interrupted(error)
        if event is False:
            self._events.put(False)  # for the next consumer
        return event

    def _stop(self, reason: str) -> None:
        self.cancel(reason)
        if self.publisher != threading.get_ident():
            self._ended.wait(_ENDING_SECONDS)

    def _interrupted(self, error: BaseException) -> NoReturn:
        self._stop("interrupted")
        vars(error)["agent_result"] = self._result
        raise error


def start(run: Run) -> BackgroundStream[Any]:
    """Begin the run on a worker."""
    stream: BackgroundStream[Any] = BackgroundStream(run.id, run.token.cancel, run.propagate)
    run.outbox = stream.publish

    def work() -> None:
        stream.publisher = threading.get_ident()
        result = finish(run, drive(run))
        if not stream.done:
            stream.publish(AgentEnd(result))
        stream.publisher = None
        if run.interruption is not None:  # there is no caller on this thread to raise it to
            log.error("A background run was interrupted", exc_info=run.interruption)

    spawn(work)
    return stream
