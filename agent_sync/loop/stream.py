"""The handle on a run in progress."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from types import TracebackType
from typing import Generic

from agent_sync.events import Event, MessageUpdate
from agent_sync.result import OutputT, RunResult


class EventStream(ABC, Generic[OutputT]):
    """A run's events, each delivered once. Iterating never raises for a failed run; ask `result()`."""

    run_id: str
    _propagate: tuple[type[BaseException], ...] = ()

    @abstractmethod
    def iter_events(self, heartbeat: float | None = None) -> Generator[Event | None, None, None]:
        """The events, and None whenever `heartbeat` seconds pass without one."""

    @abstractmethod
    def result(self, timeout: float | None = None) -> RunResult[OutputT]:
        """Wait for the end. After `timeout` seconds, raise `TimeoutError` and leave the run alone."""

    @abstractmethod
    def cancel(self, reason: str = "cancelled") -> None:
        """Stop the run and hang up. Safe from any thread."""

    @abstractmethod
    def close(self) -> None:
        """Cancel the run if it is unfinished, and let it end."""

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether the run has ended, so that `result()` will not wait."""

    def __iter__(self) -> Iterator[Event]:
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
