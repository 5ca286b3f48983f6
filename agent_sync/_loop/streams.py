"""The handles on a run in progress: one whose loop runs on the thread that iterates, and one on a worker."""

from __future__ import annotations

import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from math import inf
from time import monotonic
from types import TracebackType
from typing import Any, Generic, NoReturn

from agent_sync._loop.driver import drive, finish, raise_interruption
from agent_sync._loop.state import RunState
from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.latch import Latch
from agent_sync.cancellation.workers import spawn
from agent_sync.checks import check_seconds
from agent_sync.events import AgentEnd, AnyEvent, MessageUpdate
from agent_sync.log import log
from agent_sync.result import OutputT, RunResult

_PATIENCE = 0.25  # after a cancel, another thread ends the run if the one that iterates stays away this long
_LOOK_SECONDS = 0.01
_ENDING_SECONDS = 2.0  # how long a consumer that has cancelled waits for a tool that is still running


class EventStream(ABC, Generic[OutputT]):
    """A run in progress, as `Agent.stream` and `Agent.start` return it.

    Iterate over it for the events, or over `iter_text()` for the text alone, and then ask for the result:

        with agent.stream("Tell me a story.") as stream:
            for text in stream.iter_text():
                print(text, end="")
        print(stream.result().status)

    Each event is delivered once. Iterating over the events never raises for a failed run, so check `result()`.
    """

    run_id: str
    _propagate: tuple[type[BaseException], ...] = ()

    @abstractmethod
    def iter_events(self, heartbeat: float | None = None) -> Generator[AnyEvent | None, None, None]:
        """The events, and None whenever `heartbeat` seconds pass without one."""

    @abstractmethod
    def result(self, timeout: float | None = None) -> RunResult[OutputT]:
        """Wait for the end. After `timeout` seconds, raise `TimeoutError` and leave the run alone."""

    @abstractmethod
    def cancel(self, reason: str = "cancelled") -> None:
        """Stop the run and hang up. Safe from any thread."""

    @abstractmethod
    def stop_after_turn(self) -> None:
        """Let the current answer and its tools finish, but make no further model call. Safe from any thread."""

    @abstractmethod
    def close(self) -> None:
        """Cancel the run if it is unfinished, and let it end."""

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether the run has ended, so that `result()` will not wait."""

    def __iter__(self) -> Iterator[AnyEvent]:
        return self.iter_events()  # type: ignore[return-value]  # None comes only with a heartbeat

    def iter_text(self) -> Iterator[str]:
        """Only the text. Raises `RunError` at its end if the run failed, so a cut answer is not taken for whole."""
        with closing(self.iter_events()) as events:
            for event in events:
                if type(event) is MessageUpdate and event.text:
                    yield event.text
        self.result().raise_if_failed()

    def __enter__(self) -> EventStream[OutputT]:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
        if error is not None and (not isinstance(error, Exception) or isinstance(error, self._propagate)) and self.done:
            vars(error).setdefault("agent_result", self.result())


class Stepper:
    """Takes a run's steps on demand. It is apart from the stream so that it can outlive a dropped one."""

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.events: deque[AnyEvent] = deque()
        self.consumer: threading.Thread | None = None
        self.steps_taken = 0
        self._steps = drive(run)
        self._lock = threading.RLock()
        run.outbox = self.events.append

    @property
    def is_stepping(self) -> bool:
        """Whether some thread is inside the loop now."""
        return bool(self._steps.gi_running)  # type: ignore[attr-defined]

    def step(self) -> None:
        """Run the loop to its next pause."""
        with self._lock:
            if self._steps.gi_running:  # type: ignore[attr-defined]
                raise RuntimeError("A run cannot be waited for from its own tool or callback; use cancel() there.")
            self.steps_taken += 1
            next(self._steps, None)

    def abort(self, reason: str = "closed") -> None:
        """Cancel, and end the run on this thread unless the loop is being run and will end it."""
        if self.run.result is None:
            self.run.token.cancel(reason)
            with self._lock:
                if not self.is_stepping:
                    finish(self.run, self._steps)


class InlineStream(EventStream[OutputT]):
    """Leaving its loop, closing it or dropping it cancels the run."""

    def __init__(self, run: RunState) -> None:
        self.run_id, self._propagate = run.id, run.propagate
        self._run = run
        self._iterating: threading.Thread | None = None
        self.stepper = Stepper(run)

    @property
    def done(self) -> bool:
        return self._run.result is not None and not self.stepper.is_stepping

    def iter_events(self, heartbeat: float | None = None) -> Generator[AnyEvent | None, None, None]:
        check_seconds("heartbeat", heartbeat)
        run, stepper, events = self._run, self.stepper, self.stepper.events
        stepper.consumer = self._iterating = threading.current_thread()
        try:
            run.wake_at = inf if heartbeat is None else monotonic() + heartbeat
            while True:
                if events:
                    yield events.popleft()
                elif run.result is not None and self.done and not events:
                    return
                else:
                    stepper.step()
                    if run.interruption is not None:
                        self._interrupted(run.interruption)
                    if heartbeat is None or events or monotonic() < run.wake_at:
                        continue
                    yield None
                run.wake_at = inf if heartbeat is None else monotonic() + heartbeat
        except GeneratorExit:
            self._leave()
            raise
        except BaseException as error:
            if stepper.is_stepping or run.result is not None:
                raise
            self._interrupted(error)
        finally:
            self._iterating = None

    def __next__(self) -> AnyEvent:
        self._step_until(lambda: bool(self.stepper.events), inf)
        if not self.stepper.events:
            raise StopIteration
        return self.stepper.events.popleft()

    def result(self, timeout: float | None = None) -> RunResult[OutputT]:
        check_seconds("timeout", timeout)
        until = inf if timeout is None else monotonic() + timeout
        self._step_until(lambda: monotonic() >= until, until)
        if self._run.result is None:
            raise TimeoutError(f"The run has not ended within {timeout} seconds.")
        return self._run.result

    def cancel(self, reason: str = "cancelled") -> None:
        self._run.cancel(reason)

    def stop_after_turn(self) -> None:
        self._run.stop_after_turn()

    def close(self) -> None:
        self.cancel("closed")
        if not self.stepper.is_stepping and self._is_ours(inf):
            self.stepper.abort()
            raise_interruption(self._run)

    def __del__(self) -> None:
        self._leave()

    def _step_until(self, satisfied: Callable[[], bool], wake_at: float) -> None:
        run = self._run
        try:
            while run.result is None and run.interruption is None and not satisfied():
                if not self._is_ours(wake_at):
                    return
                self.stepper.consumer, run.wake_at = threading.current_thread(), wake_at
                self.stepper.step()
        except BaseException as error:
            if self.stepper.is_stepping:
                raise
            run.interrupt(error)
        if run.interruption is not None and not self.stepper.is_stepping:
            self._interrupted(run.interruption)

    def _interrupted(self, error: BaseException) -> None:
        self._run.interrupt(error)
        self.stepper.abort()
        raise_interruption(self._run)

    def _leave(self) -> None:
        """The collector may call this on any thread, where no user code may run."""
        if self._run.result is None:
            self.cancel("closed")
            if not sys.is_finalizing() and self.stepper.consumer is threading.current_thread():
                self.stepper.abort()

    def _is_ours(self, until: float) -> bool:
        """Wait while another thread is iterating, so that user code stays there. False if the time ran out."""
        stepper, run = self.stepper, self._run
        steps, since = stepper.steps_taken, monotonic()
        while (thread := self._iterating) and thread is not threading.current_thread() and thread.is_alive():
            if stepper.is_stepping or stepper.steps_taken != steps or not run.token.is_cancellation_requested:
                steps, since = stepper.steps_taken, monotonic()
            if self.done or monotonic() >= until:
                return False
            if monotonic() >= since + _PATIENCE:
                self._iterating = None
            time.sleep(_LOOK_SECONDS)
        return True


class BackgroundStream(EventStream[OutputT]):
    """Events that another thread `publish`es. Leaving its loop, or dropping it, leaves the run going."""

    def __init__(
        self,
        run_id: str,
        cancel: Callable[[str], object],
        stop_after_turn: Callable[[], object],
        propagate: tuple[type[BaseException], ...] = (),
    ) -> None:
        self.run_id, self._propagate = run_id, propagate
        self.publisher: int | None = None
        self._cancel, self._stop_after_turn = cancel, stop_after_turn
        self._events: Inbox[AnyEvent | bool] = Inbox()
        self._ended = Latch()
        self._result: RunResult[OutputT] | None = None

    def publish(self, event: AnyEvent) -> None:
        """Add the next event; `agent_end` is the last."""
        if type(event) is not AgentEnd:
            return self._events.put(event)
        self._result = event.result
        self._events.put(event)
        self._events.put(False)
        self._ended.set()

    @property
    def done(self) -> bool:
        return self._result is not None

    def iter_events(self, heartbeat: float | None = None) -> Generator[AnyEvent | None, None, None]:
        check_seconds("heartbeat", heartbeat)
        while (event := self._next(heartbeat)) is not False:
            yield event  # type: ignore[misc]

    def __next__(self) -> AnyEvent:
        if (event := self._next(None)) is None or isinstance(event, bool):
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

    def stop_after_turn(self) -> None:
        if self._result is None:
            self._stop_after_turn()

    def close(self) -> None:
        self._stop("closed")

    def _next(self, heartbeat: float | None) -> AnyEvent | bool | None:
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


def start(run: RunState) -> BackgroundStream[Any]:
    """Begin the run on a worker."""
    stream: BackgroundStream[Any] = BackgroundStream(run.id, run.token.cancel, run.stop_after_turn, run.propagate)
    run.outbox = stream.publish

    def work() -> None:
        stream.publisher = threading.get_ident()
        result = finish(run, drive(run))
        if not stream.done:
            stream.publish(AgentEnd(result))
        stream.publisher = run.outbox = None
        if run.interruption is not None:  # there is no caller on this thread to raise it to
            log.error("A background run was interrupted", exc_info=run.interruption)

    spawn(work)
    return stream
