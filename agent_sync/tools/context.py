"""What a running tool can reach."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from agent_sync.cancellation.token import CancellationToken
from agent_sync.decisions import Pause, PendingCall, Resumption
from agent_sync.events import Event, ToolExecutionUpdate
from agent_sync.messages import ToolCall

if TYPE_CHECKING:
    import requests


class ToolContext:
    """Annotate a tool's parameter with this type to get one. The model does not see that parameter."""

    def __init__(
        self,
        call: ToolCall,
        token: CancellationToken,
        context: Any = None,
        emit: Callable[[Event], object] = lambda event: None,
        resumed: Resumption | None = None,
    ) -> None:
        self.call = call
        self.token = token
        """Cancelled with the run, or by the tool's own timeout."""
        self.context = context
        """The run's `context=`."""
        self.emit = emit
        """Adds an event to the run's stream, from any thread."""
        self.resumed = resumed
        """Set if this call had paused the run."""
        self.unanswered: Pause | None = None
        """Set by `ask`, so that the run pauses even if the tool catches every exception."""
        self._questions_asked = 0

    def progress(self, message: str = "", **detail: Any) -> None:
        """Report progress, as a `tool_execution_update` event and to `on_progress`."""
        self.emit(ToolExecutionUpdate(self.call, message, detail))

    def ask(self, question: str) -> str:
        """Pause the run until a person answers. On resume the tool starts again from its top, so ask before acting."""
        answers = list(self.resumed.saved or ()) if self.resumed else []
        decision = self.resumed.decisions.get(self.call.id) if self.resumed else None
        if isinstance(decision, str):
            answers.append(decision)
        self._questions_asked += 1
        if self._questions_asked > len(answers):
            self.unanswered = Pause([PendingCall(**vars(self.call), question=question, call_id=self.call.id)], answers)
            raise Pause(self.unanswered.pending, answers)
        return str(answers[self._questions_asked - 1])

    @cached_property
    def http(self) -> requests.Session:
        """A session that a cancel hangs up with `AbortError`. It is closed when the tool returns."""
        from agent_sync.transport.session import cancellable_session

        return cancellable_session(self.token)

    def close(self) -> None:
        """Release what the call used."""
        if "http" in vars(self):
            self.http.close()
