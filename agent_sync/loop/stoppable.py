"""Why a run stops: a cancel, a failure, an interrupt or a verdict, whichever comes first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from agent_sync.cancellation.token import CancellationToken
from agent_sync.errors import AbortError, is_interrupt
from agent_sync.log import log
from agent_sync.result import RunResult, Status

T = TypeVar("T")


class Stoppable:
    """The part of a `Run` that decides its outcome.

    Invariant: whatever cuts a run short cancels its `token`, and the loop leaves with `AbortError` at its next check.
    """

    def __init__(self, token: CancellationToken, propagate: tuple[type[BaseException], ...]) -> None:
        self.token = token
        """Cancelled by a Stop, by the deadline, and when the run fails."""
        self.propagate = propagate
        self.error: BaseException | None = None
        self.interruption: BaseException | None = None
        self.result: RunResult[Any] | None = None
        self._outcome: dict[str, tuple[Status, dict[str, Any]]] = {}  # one key: `setdefault` lets the first win

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call user code. What it raises fails the run; anything else that reaches the loop came from outside."""
        try:
            return function(*args)
        except BaseException as error:
            self.fail(error)
        raise AbortError("failed")

    @property
    def outcome(self) -> tuple[Status, dict[str, Any]]:
        """The status and the fields of the result. A run that stopped for no other cause was cancelled."""
        return self._outcome.get("first", ("cancelled", {}))

    def settle(self, status: Status, **details: Any) -> None:
        """Record how the run ends. The first cause wins."""
        self._outcome.setdefault("first", (status, details))

    def overrule(self, error: BaseException) -> None:
        """End as failed after all, because the result could not be saved."""
        if self.outcome[0] == "error":
            return self.fail(error)
        self.error, self._outcome["first"] = error, ("error", {"error": error})

    def stop(self, status: Status, **details: Any) -> None:
        """End the run early, from any thread, and hang up all that it has in flight."""
        if not self.token.is_cancellation_requested:
            self.settle(status, **details)
        self.token.cancel(status)

    def fail(self, error: BaseException) -> None:
        """Stop because user code or the model raised."""
        if self.must_propagate(error):
            self.interrupt(error)
        elif isinstance(error, AbortError) and self.token.poll(slow_flags=False):
            pass
        else:
            if self.result is None:
                self.error = self.error or error
                self.token.poll(slow_flags=False)
                self.stop("error", error=error)
            if self.outcome[1].get("error") is not error:
                log.error("An error was raised in a run that had already stopped", exc_info=error)

    def interrupt(self, error: BaseException) -> None:
        """Stop as cancelled, and keep `error` to raise to the caller once the run has ended."""
        self.interruption = self.interruption or error
        if self.result is None:
            self.settle("cancelled")
            self.token.cancel("interrupted")

    def must_propagate(self, error: BaseException) -> bool:
        """Whether `error` is an interrupt rather than a failure."""
        return is_interrupt(error) or isinstance(error, self.propagate)
