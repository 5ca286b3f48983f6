"""One run's hold on its conversation."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from agent_sync._loop.state import RunState
from agent_sync._loop.streams import InlineStream, Stepper
from agent_sync.cancellation.latch import Latch
from agent_sync.conversation.remarks import Remarks
from agent_sync.conversation.state import State, pause_of, shared_length
from agent_sync.errors import ConversationBusyError, ConversationConflictError
from agent_sync.events import AgentEnd, AgentStart, Event, MessageEnd
from agent_sync.messages import Message
from agent_sync.plugin import Plugin, Run
from agent_sync.result import RunResult

Subscribers = dict[object, Callable[[Event], object]]

_LOOK_SECONDS = 0.05


class Hold(Plugin):
    """Saves each message before anyone hears of it, and ends a stream's run if its consumer will not."""

    hook_order = -1000

    def __init__(self, run: RunState, state: State, remarks: Remarks, subscribers: Subscribers) -> None:
        self.run = run
        self._state, self._remarks, self._subscribers = state, remarks, subscribers
        self._transcript, self._shared = run.messages, shared_length(state.messages, run.messages)
        self._conflict: ConversationConflictError | None = None
        # A stream takes hold at its first use, unless another run has begun by then. `setdefault` settles that race.
        self._race: dict[str, bool] = {}
        self._stream: Callable[[], InlineStream[Any] | None] = lambda: None
        self._stepper: Stepper | None = None
        self._thread: int | None = None
        self._announced = Latch()
        run.add_plugin(remarks)
        run.add_plugin(self)
        run.callbacks.append(self._announce)
        run.callbacks_need_deltas, run.on_resume = True, self._claim_pause

    @property
    def is_active(self) -> bool:
        """Whether the run has the conversation, and has not ended."""
        return self._has_won and self.run.result is None

    def take(self) -> bool:
        """Claim the conversation. Returns False if another run began first."""
        return self._race.setdefault("won", True)

    def give_way(self) -> None:
        """Let another run begin, or raise `ConversationBusyError`."""
        if self._race.setdefault("won", False) and self.run.result is None:
            raise ConversationBusyError("The conversation is running; steer() it, cancel() it, or wait_for_idle().")

    def stream(self) -> InlineStream[Any]:
        """The run as a stream, which is not kept alive from here, so that dropping it still hangs up."""
        stream: InlineStream[Any] = InlineStream(self.run)
        self._stream, self._stepper = weakref.ref(stream), stream.stepper
        return stream

    def end_if_dropped(self) -> None:
        """A stream that was collected on a foreign thread has hung up, but has not saved its text."""
        if self._stepper and self.is_active and self._stream() is None:
            self._stepper.abort()

    def end_if_cancelled(self) -> None:
        """A cancelled stream ends at its next use, which may never come."""
        self.end_if_dropped()
        if self.is_active and self.run.token.is_cancellation_requested and (stream := self._stream()):
            stream.close()

    def wait(self, timeout: float | None) -> bool:
        """Whether the run ended, and its listeners heard so, within `timeout`."""
        until = inf if timeout is None else monotonic() + timeout
        if not self._has_won:
            return True
        if self._thread == threading.get_ident() and not self._stepper and not self._announced.is_set():
            raise RuntimeError("A run cannot be waited for from its own tool or callback; use cancel() there.")
        if (
            self._stepper
            and self._stepper.consumer in (None, threading.current_thread())
            and (stream := self._stream())
        ):
            try:
                return bool(stream.result(timeout))  # nobody else will take its steps
            except TimeoutError:
                return False
        while True:
            self.end_if_cancelled()
            if self._announced.wait(min(_LOOK_SECONDS, until - monotonic())):
                return True
            if self._stepper and self.run.result is not None and not self._stepper.is_stepping:
                return True  # an interrupt took the place of its last event
            if monotonic() >= until:
                return False

    def release(self) -> None:
        """Wake those who wait."""
        self._announced.set()

    def _claim_pause(self, transcript: list[Message]) -> None:
        """Remove the pause and its placeholders in one write, just before any tool runs.

        So only one resume passes, and a crash from here on reads as "outcome unknown".
        """
        self._state.claim_pause(transcript, shared_length(self._state.messages, transcript))
        self._transcript, self._shared = transcript, len(transcript)

    def on_event(self, run: Run, event: Event) -> None:
        if type(event) is MessageEnd:
            if event.committed and self._has_won and not self._conflict:
                if run.messages is not self._transcript:  # it has been repaired, and not only added to
                    self._transcript, self._shared = run.messages, shared_length(self._state.messages, run.messages)
                try:
                    self._state.update(run.messages, self._shared, self._state.pause if self._pause_stands else None)
                except ConversationConflictError as conflict:
                    self._conflict = conflict
                    raise
                self._shared = len(run.messages)
        elif type(event) is AgentStart:
            self._thread = threading.get_ident()
            if not self.take() and not run.token.is_cancellation_requested:
                raise ConversationBusyError("The conversation moved on before this stream was first used; ask again.")

    def save_result(self, run: Run, result: RunResult[Any]) -> None:
        if not self._has_won:
            return
        if result.cancelled:
            self._remarks.clear()
        if self._conflict:
            if result.error is not self._conflict:  # it came when the run was already ending
                raise self._conflict
        elif (run.new_messages or self.run.has_resumed) and not self._pause_stands:
            pause = None if result.checkpoint is None else pause_of(result.checkpoint)
            self._state.update(result.messages, shared_length(self._state.messages, result.messages), pause)

    @property
    def _has_won(self) -> bool:
        return self._race.get("won", False)

    @property
    def _pause_stands(self) -> bool:
        """Whether the run is to resume a pause, and has not yet used it up."""
        return self.run.checkpoint is not None and not self.run.has_resumed

    def _announce(self, event: Event) -> None:
        if self._subscribers and self._has_won:
            for listener in self._subscribers.copy().values():
                try:
                    listener(event)
                except BaseException as error:
                    self.run.fail(error)
        if type(event) is AgentEnd:
            self.release()
