"""`Agent.stream`: the loop runs on the thread that iterates."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from math import inf
from time import monotonic

from agent_sync.checks import check_seconds
from agent_sync.events import Event
from agent_sync.loop.driver import drive, finish, raise_interruption
from agent_sync.loop.run import Run
from agent_sync.loop.stream import EventStream
from agent_sync.result import OutputT, RunResult

_PATIENCE = 0.25  # after a cancel, another thread ends the run if the one that iterates stays away this long
_LOOK_SECONDS = 0.01


class Stepper:
    """Takes a run's steps on demand. It is apart from the stream so that it can outlive a dropped one."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.events: deque[Event] = deque()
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

    def __init__(self, run: Run) -> None:
        self.run_id, self._propagate = run.id, run.propagate
        self._run = run
        self._iterating: threading.Thread | None = None
        self.stepper = Stepper(run)

    @property
    def done(self) -> bool:
        return self._run.result is not None and not self.stepper.is_stepping

    def iter_events(self, heartbeat: float | None = None) -> Generator[Event | None, None, None]:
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

    def __next__(self) -> Event:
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
        if self._run.result is None:
            self._run.token.cancel(reason)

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
