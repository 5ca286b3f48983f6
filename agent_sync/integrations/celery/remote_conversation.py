"""A stored conversation whose runs happen on Celery workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypedDict

from agent_sync._loop.streams import EventStream
from agent_sync.cancellation.token import TokenLike
from agent_sync.conversation.conversation import Conversation, NotPausedError
from agent_sync.decisions import Decision, PendingCall
from agent_sync.errors import ConversationBusyError
from agent_sync.history.reading import Prompt, read_prompt
from agent_sync.integrations.celery.channel import Channel
from agent_sync.integrations.celery.dispatch import BUSY, Dispatcher
from agent_sync.integrations.celery.order import Order
from agent_sync.messages import Message
from agent_sync.result import OutputT, RunResult

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RemoteOptions(TypedDict, total=False):
    """The keywords of a remote run. Callbacks cannot cross to a worker; read the stream instead."""

    context: Any
    cancellation_token: TokenLike | None
    timeout: float | None


class RemoteConversation(Generic[OutputT]):
    """What `RemoteAgent.conversation` returns: `Conversation`'s methods, from any process.

    The worker saves each message, so a run outlives the process that asked for it. Nothing is kept here.
    """

    def __init__(self, dispatcher: Dispatcher, id: str, read: Callable[[], Conversation[OutputT]]) -> None:
        self.id = id
        self._dispatcher, self._read = dispatcher, read

    @property
    def messages(self) -> list[Message]:
        """The transcript, as the store has it now."""
        return self._read().messages

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that wait for `resume`."""
        return self._read().pending

    @property
    def is_running(self) -> bool:
        """Whether a run is queued or running, whichever process asked for it."""
        return (latest := self._latest()) is not None and latest.is_live()

    def start(self, prompt: Prompt | None = None, **options: Unpack[RemoteOptions]) -> EventStream[OutputT]:
        """Queue a run. Raises `ConversationBusyError` if the last one has not ended."""
        after = self._vacant()
        return self._submit(after, options, prompts=read_prompt(prompt), history=self.messages)

    stream = start

    def prompt(self, prompt: Prompt | None, **options: Unpack[RemoteOptions]) -> RunResult[OutputT]:
        """Queue a run and wait for it. A failure raises `RunError`."""
        return _wait_for(self.start(prompt, **options))

    def retry(self, **options: Unpack[RemoteOptions]) -> RunResult[OutputT]:
        """Go on with no prompt."""
        return self.prompt(None, **options)

    def resume_stream(
        self, decisions: Mapping[str, Decision], **options: Unpack[RemoteOptions]
    ) -> EventStream[OutputT]:
        """Queue the rest of the paused run. The pause is used up when a worker takes it."""
        after = self._vacant()
        if (checkpoint := self._read().checkpoint) is None:
            raise NotPausedError
        return self._submit(after, options, checkpoint=checkpoint, decisions=decisions)

    def resume(self, decisions: Mapping[str, Decision], **options: Unpack[RemoteOptions]) -> RunResult[OutputT]:
        """As `resume_stream`, and wait for it. A failure raises `RunError`."""
        return _wait_for(self.resume_stream(decisions, **options))

    def attach(self) -> EventStream[OutputT] | None:
        """The stream of the latest run from its first event, or None if Redis has none."""
        latest = self._latest()
        return self._dispatcher.attach(latest.run_id) if latest else None

    def cancel(self, reason: str = "cancelled") -> None:
        """Stop the current run, if there is one."""
        if latest := self._latest():
            latest.stop(reason)

    def wait_for_idle(self, timeout: float | None = None) -> bool:
        """Wait for the current run to end. Returns False if `timeout` passed first."""
        try:
            if self.is_running and (stream := self.attach()):
                stream.result(timeout)
        except TimeoutError:
            return False
        return True

    def __repr__(self) -> str:
        return f"<RemoteConversation {self.id!r}>"

    def _latest(self) -> Channel | None:
        return self._dispatcher.hub.latest_run(self.id)

    def _vacant(self) -> str | None:
        """The id of the last run. The store is read only after this, when that run has saved all that it will."""
        if (latest := self._latest()) and latest.is_live():
            raise ConversationBusyError(BUSY)
        return latest.run_id if latest else None

    def _submit(self, after: str | None, options: RemoteOptions, **parts: Any) -> EventStream[OutputT]:
        if unknown := options.keys() - RemoteOptions.__annotations__.keys():
            known = ", ".join(RemoteOptions.__annotations__)
            raise TypeError(f"{min(unknown)} is not an option of a remote run; use {known}, and read its stream.")
        order = Order(conversation=self.id, context=options.get("context"), **parts)
        return self._dispatcher.submit(order, options.get("cancellation_token"), options.get("timeout"), after)


def _wait_for(stream: EventStream[OutputT]) -> RunResult[OutputT]:
    result = stream.result()
    result.raise_if_failed()
    return result
