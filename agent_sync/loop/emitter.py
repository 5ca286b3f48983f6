"""How a run's events go out: in one order for everybody, with every start matched by its end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from agent_sync.cancellation.token import CancellationToken
from agent_sync.events import Event, MessageEnd, MessageStart, TurnEnd, TurnStart
from agent_sync.loop.stoppable import Stoppable
from agent_sync.messages import Message

Listener = TypeVar("Listener", bound=Callable[..., object])


def needs_no_deltas(listener: Listener) -> Listener:
    """Mark a listener for whose sake alone no `message_update` need be made."""
    vars(listener)["needs_deltas"] = False
    return listener


class Emitter(Stoppable):
    """The part of a `Run` that talks. Listeners hear each event before the `outbox` of a stream gets it."""

    def __init__(self, token: CancellationToken, propagate: tuple[type[BaseException], ...]) -> None:
        super().__init__(token, propagate)
        self.listeners: list[Callable[[Event], object]] = []
        self.outbox: Callable[[Event], object] | None = None
        self.withholds_text = False
        """If set, no consumer gets the model's output until `after_model` has passed it."""
        self.turn_is_open = False
        self.message_is_open = False
        self._backlog: list[Event] | None = None

    @property
    def shows_deltas(self) -> bool:
        """Whether somebody wants the model's output as it comes, and may have it."""
        # A hook or a callback's adapter is a `partial` of the function that `needs_no_deltas` marks.
        wanted = (getattr(getattr(each, "func", None), "needs_deltas", True) for each in self.listeners)
        return not self.withholds_text and (self.outbox is not None or any(wanted))

    def emit(self, event: Event) -> None:
        """Hand an event to every listener and to the stream. A listener that raises stops the run, not the event."""
        if self._backlog is not None:  # from a listener: it waits its turn
            self._backlog.append(event)
        elif self.listeners:
            self._deliver([event])
        elif self.outbox:
            self.outbox(event)

    def open_turn(self) -> None:
        if not self.turn_is_open:
            self.turn_is_open = True
            self.emit(TurnStart())

    def close_turn(self) -> None:
        if self.turn_is_open:
            self.turn_is_open = False
            self.emit(TurnEnd())

    def open_message(self, role: str) -> None:
        if not self.message_is_open:
            self.message_is_open = True
            self.emit(MessageStart(role))

    def close_message(self, message: Message, *, committed: bool) -> None:
        self.open_message(message.role)
        self.message_is_open = False
        self.emit(MessageEnd(message, committed))

    def _deliver(self, backlog: list[Event]) -> None:
        try:
            self._backlog = backlog
            for event in backlog:
                for listener in self.listeners:
                    try:
                        listener(event)
                    except BaseException as error:
                        self.fail(error)
                if self.outbox:
                    self.outbox(event)
        finally:
            self._backlog = None
