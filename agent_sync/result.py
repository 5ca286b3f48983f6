"""How a run ended, and what it leaves."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Literal

from agent_sync.decisions import Deny, PendingCall
from agent_sync.errors import RunError
from agent_sync.messages import EMPTY_USAGE, AssistantMessage, Message, Usage

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    OutputT = TypeVar("OutputT", default=str)
else:
    from typing import TypeVar

    OutputT = TypeVar("OutputT")

Status = Literal["completed", "cancelled", "error", "limited", "blocked", "paused"]
Stage = Literal["loop", "before_guardrails", "before_agent", "agent", "before_tools", "tools"]


@dataclass(frozen=True)
class Cancellation:
    """Which stage noticed a cancel, its reason, and when, in UTC."""

    stage: Stage
    reason: str
    timestamp: datetime


@dataclass(frozen=True, kw_only=True, repr=False)
class RunResult(Generic[OutputT]):
    """The end of a run. Whatever its `status`, `messages` can be sent again."""

    status: Status
    messages: list[Message]
    """The whole transcript."""
    new_messages: list[Message]
    """What this run committed, its prompt included."""
    usage: Usage = EMPTY_USAGE
    run_id: str = ""
    cancelled: Cancellation | None = None
    error: BaseException | None = None
    """The exception, if the status is "error"."""
    failure: AssistantMessage | None = None
    """The last message of a run that failed or was cancelled. It is in `messages` only if it holds text."""
    limit: str | None = None
    """The field of `Limits` that was met, or "max_tokens"."""
    blocked: Deny | None = None
    pending: tuple[PendingCall, ...] = ()
    """What a paused run waits for."""
    checkpoint: str | None = None
    """What `Agent.resume` takes."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What plugins put in `run.extras`."""

    @property
    def content(self) -> str:
        """The last assistant text that this run committed, else ""."""
        return next((m.text for m in reversed(self.new_messages) if m.role == "assistant" and m.text), "")

    @property
    def output(self) -> OutputT:
        """The answer as the agent's `output_type`, else its text. Raises `RunError` unless the run completed."""
        self.raise_for_status()
        output: OutputT = self.extras.get("output", self.content)
        return output

    @property
    def plan(self) -> Any:
        """The to-do list of an agent that plans, else None."""
        return self.extras.get("plan")

    def raise_for_status(self) -> None:
        """Raise `RunError` unless the run completed."""
        if self.status != "completed":
            raise RunError(self._explain(), self) from self.error

    def raise_if_failed(self) -> None:
        """Raise `RunError` only if the status is "error", as `invoke` does."""
        if self.status == "error":
            self.raise_for_status()

    def _explain(self) -> str:
        if self.cancelled:
            return f"The run was cancelled ({self.cancelled.reason})."
        if self.limit:
            return f"The run met its {self.limit} limit."
        if self.blocked:
            return f"The run was blocked: {self.blocked.reason}"
        if self.pending:
            return f"The run is paused for a decision on {', '.join(call.name for call in self.pending)}."
        return f"The run failed: {self.failure.error_message if self.failure else self.error}"

    def _repr_html_(self) -> str:
        from agent_sync.display import transcript_html

        return transcript_html(self.new_messages, self.status)

    def __repr__(self) -> str:
        return f"<RunResult {self.status}, {len(self.messages)} messages, content={self.content[:200]!r}>"
