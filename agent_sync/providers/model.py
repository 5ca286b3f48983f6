"""What a model is, and what it is asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from agent_sync.cancellation.token import CancellationToken
from agent_sync.chunks import Chunk, RetryNotice
from agent_sync.messages import Message


class ToolSpec(Protocol):
    """What a model is told about a tool. `parameters` is a JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(slots=True)
class CallStatus:
    """What a model can report while it has no chunk to yield.

    `sent` starts true; a model that knows better clears it until its request is on the wire.
    """

    sent: bool = True
    first_output_at: float | None = None
    """When output began to arrive, by `time.perf_counter`. It is set for the model."""
    on_retry: Callable[[RetryNotice], object] = lambda notice: None

    def mark_sent(self) -> None:
        """Note that a request has gone out, and so may be billed."""
        self.sent = True


@dataclass(slots=True)
class ModelRequest:
    """One question to a model. `messages` is mended, with no custom or blank turns.

    Without `allow_tools`, the definitions are sent but their use is forbidden. `output_schema` is a JSON Schema
    of an object that the answer must match.
    """

    messages: Sequence[Message]
    instructions: str | None = None
    tools: Sequence[ToolSpec] = ()
    allow_tools: bool = True
    output_schema: dict[str, Any] | None = None
    status: CallStatus = field(default_factory=CallStatus, repr=False, compare=False)


@runtime_checkable
class Model(Protocol):
    """Anything that answers a request. `stream` runs on a worker, and may block."""

    @property
    def name(self) -> str:
        """The model, as requested."""

    @property
    def provider(self) -> str:
        """Who serves it."""

    @property
    def api(self) -> str:
        """The wire format."""

    def stream(self, request: ModelRequest, token: CancellationToken) -> Iterable[Chunk]:
        """Yield the answer, the simplest chunk being `TextDelta`. Stop early if `token` is cancelled."""
