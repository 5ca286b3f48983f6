"""An agent with a transcript that it keeps."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from agent_sync._loop.driver import RunOptions, invoke
from agent_sync._loop.state import RunState
from agent_sync._loop.streams import EventStream, start
from agent_sync.agent import Agent, History
from agent_sync.checks import check_function, check_seconds
from agent_sync.conversation.hold import Hold, Subscribers
from agent_sync.conversation.remarks import Remarks, read_remark
from agent_sync.conversation.state import State
from agent_sync.decisions import Decision, PendingCall
from agent_sync.errors import ConversationConflictError
from agent_sync.events import Event
from agent_sync.history.reading import Prompt, read_messages
from agent_sync.history.repair import repair
from agent_sync.history.stored import upgrade
from agent_sync.messages import Message
from agent_sync.result import OutputT, RunResult
from agent_sync.stores.store import Store
from agent_sync.stores.transcript import StoredTranscript, check_id

if TYPE_CHECKING:
    from typing_extensions import Unpack


class NotPausedError(ConversationConflictError, ValueError):
    """There is no pause to resume. As a conflict, it gives the slower of two Approves one error, however late."""

    def __init__(self, message: str = "No call is pending: there was no pause, or someone has resumed it.") -> None:
        super().__init__(message)


class Conversation(Generic[OutputT]):
    """Runs one prompt at a time, and keeps what was committed however a run ends. Any thread may use it.

    With a `store`, it opens the conversation `id`, and saves each message as it is committed.
    `messages` are what a new conversation begins with.
    """

    def __init__(
        self, agent: Agent[OutputT], *, messages: History = None, store: Store | None = None, id: str | None = None
    ) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(f"A conversation needs an Agent, not {type(agent).__name__}; pass Agent(model).")
        self.agent = agent
        self.id = os.urandom(16).hex() if id is None else id
        check_id(self.id)
        opening = upgrade(repair(read_messages(messages, "messages")), self.id)
        self._state = State(None if store is None else StoredTranscript(store, self.id))
        self._remarks = Remarks()
        self._subscribers: Subscribers = {}
        self._hold: Hold | None = None
        self._lock = threading.RLock()  # held only while a run is being set up
        self._state.load()
        if opening and not self._state.messages:
            try:
                self._state.update(opening, keep=0)
            except ConversationConflictError:  # another request has just begun it
                self._state.load()
        if opening != self._state.messages[: len(opening)]:
            raise ValueError(f"The conversation {self.id!r} exists with other messages; pass a new id, or no messages.")

    @property
    def messages(self) -> list[Message]:
        """A copy of the transcript, with what a run has committed so far."""
        return list(self._settled().messages)

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that wait for `resume`. A new prompt abandons them."""
        from agent_sync._loop.pause import Checkpoint

        checkpoint = self.checkpoint
        return Checkpoint(checkpoint).pending if checkpoint else ()

    @property
    def checkpoint(self) -> str | None:
        """The pause, as `Agent.resume` takes it. Only this conversation's `resume` sees that it is used once."""
        return self._settled().checkpoint()

    @property
    def queued(self) -> list[Message]:
        """Steering, then follow-ups, not yet delivered. A cancelled run drops them; any other leaves them here."""
        return [message for remark in self._remarks.steering + self._remarks.follow_ups for message in remark]

    @property
    def is_running(self) -> bool:
        """Whether this object has a run that has begun and not ended."""
        self._settled()
        return self._hold is not None and self._hold.is_active

    def prompt(self, prompt: Prompt | None, **options: Unpack[RunOptions]) -> RunResult[OutputT]:
        """Run on this thread, as `Agent.invoke` does."""
        return self._invoke(partial(self._prompted, prompt, options))

    def retry(self, **options: Unpack[RunOptions]) -> RunResult[OutputT]:
        """Go on with no prompt. A cut answer stays until a new one is committed in its place."""
        return self.prompt(None, **options)

    def stream(self, prompt: Prompt | None = None, **options: Unpack[RunOptions]) -> EventStream[OutputT]:
        """Run on the thread that iterates, as `Agent.stream` does. The conversation is busy from its first use."""
        with self._setting_up():
            return self._prompted(prompt, options).stream()

    def start(self, prompt: Prompt | None = None, **options: Unpack[RunOptions]) -> EventStream[OutputT]:
        """Run on a worker, at once, as `Agent.start` does."""
        with self._setting_up():
            hold = self._prompted(prompt, options)
            stream = start(hold.run)
            hold.take()
            return stream

    def resume(self, decisions: Mapping[str, Decision], **options: Unpack[RunOptions]) -> RunResult[OutputT]:
        """Go on from the pause, with a decision on each pending call. All but the first to try get a conflict."""
        return self._invoke(partial(self._resumed, decisions, options))

    def resume_stream(self, decisions: Mapping[str, Decision], **options: Unpack[RunOptions]) -> EventStream[OutputT]:
        """As `resume`, on the thread that iterates. The pause is used up only once the run really goes on."""
        with self._setting_up():
            hold = self._resumed(decisions, options)
            stream = hold.stream()
            hold.take()
            return stream

    def new_run(self, prompt: Prompt | None = None, **options: Unpack[RunOptions]) -> RunState:
        """A run that has not begun, for code that drives the loop itself. The conversation is busy once it has."""
        with self._setting_up():
            return self._prompted(prompt, options).run

    def resumed_run(self, decisions: Mapping[str, Decision], **options: Unpack[RunOptions]) -> RunState:
        """As `new_run`, from the pause. The conversation is busy until the run has ended."""
        with self._setting_up():
            hold = self._resumed(decisions, options)
            hold.take()
            return hold.run

    def cancel(self, reason: str = "cancelled") -> None:
        """Stop the current run, if there is one. Safe from any thread, and in a signal handler."""
        if (hold := self._hold) and hold.run.result is None:
            hold.run.token.cancel(reason)

    def steer(self, prompt: Prompt) -> None:
        """Say something that the model gets before its next call."""
        self._remarks.steering.append(read_remark(prompt))

    def follow_up(self, prompt: Prompt) -> None:
        """Say something that the model gets when the run would end."""
        self._remarks.follow_ups.append(read_remark(prompt))

    def subscribe(self, listener: Callable[[Event], object]) -> Callable[[], object]:
        """Give `listener` every event of every run, on the run's thread. Returns the function that unsubscribes."""
        check_function("listener", listener)
        key = object()
        self._subscribers[key] = listener
        return partial(self._subscribers.pop, key, None)

    def wait_for_idle(self, timeout: float | None = None) -> bool:
        """Wait for the current run to end. Returns False if `timeout` passed first."""
        check_seconds("timeout", timeout)
        return self._hold is None or self._hold.wait(timeout)

    def reload(self) -> None:
        """Read the store again, to see what other writers have done."""
        with self._setting_up():
            self._vacate()
            self._state.load()

    def _repr_html_(self) -> str:
        from agent_sync.display import transcript_html

        return transcript_html(self.messages)

    def __repr__(self) -> str:
        return f"<Conversation {self.id!r}, {len(self._state.messages)} messages>"

    def _settled(self) -> State:
        if self._hold:
            self._hold.end_if_dropped()
        return self._state

    def _setting_up(self) -> threading.RLock:
        if self._hold:
            self._hold.end_if_cancelled()  # outside the lock, since it runs listeners
        return self._lock

    def _vacate(self) -> None:
        if self._hold:
            self._hold.give_way()

    def _prompted(self, prompt: Prompt | None, options: RunOptions) -> Hold:
        if "history" in options:
            raise TypeError("A conversation keeps its own history; pass messages= when you make it.")
        self._vacate()
        self._state.check()
        run = self.agent.new_run(prompt, history=self._state.messages, **options)
        self._hold = self._hold_for(run)
        return self._hold

    def _resumed(self, decisions: Mapping[str, Decision], options: RunOptions) -> Hold:
        self._vacate()
        self._state.check()
        if (checkpoint := self._state.checkpoint()) is None:
            raise NotPausedError
        run = self.agent.resumed_run(checkpoint, decisions, **options)
        hold = self._hold_for(run)
        self._state.touch()  # so that the slower of two resumes gets its conflict from the call
        self._hold = hold
        return hold

    def _hold_for(self, run: RunState) -> Hold:
        run.conversation_id = self.id
        return Hold(run, self._state, self._remarks, self._subscribers)

    def _invoke(self, prepare: Callable[[], Hold]) -> RunResult[Any]:
        hold = None
        try:
            with self._setting_up():
                hold = prepare()
                hold.take()
            return invoke(hold.run)
        finally:
            if hold:
                hold.release()
            if hold is None or hold.run.result is None:
                self._clear_up(hold)

    def _clear_up(self, hold: Hold | None) -> None:
        """The loop never began. An interrupt may have come just after a pause was claimed."""
        with self._lock:
            if self._hold is hold:
                self._hold = None
            if not (self._hold and self._hold.is_active):
                self._state.repair()
