"""The worker's side of a run: its events go out, and Stop comes in."""

from __future__ import annotations

from collections.abc import Callable

from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.token import CancellationToken
from agent_sync.cancellation.workers import log, spawn
from agent_sync.events import AgentEnd, Event, ToolExecutionStart
from agent_sync.integrations.celery.channel import BATCH, Channel
from agent_sync.integrations.celery.wire import dump_event
from agent_sync.loop.driver import drive, finish
from agent_sync.loop.run import Run
from agent_sync.plugins.subagents import SubAgentEvent


class Publisher:
    """Two threads serve the run, so that neither Redis slows the loop nor a slow tool stops the heartbeat."""

    def __init__(self, channel: Channel, worker: str, run: Run) -> None:
        self._channel, self._worker, self._run = channel, worker, run
        self._waiting: Inbox[tuple[Event, CancellationToken | None]] = Inbox()
        self._written = 0
        self._over = CancellationToken()  # as a latch, because its wait lets a time limit through

    def run(self) -> None:
        """Run on this thread, until Redis has the last event or has been given up."""
        run = self._run
        run.id, run.outbox = self._channel.run_id, self._publish
        try:
            spawn(lambda: self._repeat(self._write))
            spawn(lambda: self._repeat(self._beat))
            # The writer leaves at the first `agent_end`, so this one counts only if an interrupt ate the loop's.
            self._publish(AgentEnd(finish(run, drive(run))))
            self._over.wait()
        finally:
            self._over.cancel()

    def _publish(self, event: Event) -> None:
        if not _starts_a_tool(event):
            return self._waiting.put((event, None))
        # No tool runs until Redis has its call, and has said that the run is still ours and has not been stopped.
        written = CancellationToken(self._run.token)
        self._waiting.put((event, written))
        written.wait()

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self._over.is_cancellation_requested:
                step()
        except Exception as error:
            if self._run.result is None:
                self._run.fail(error)
                log.warning("Run %s is stopping. %s", self._run.id, error)
        finally:
            self._over.cancel()

    def _write(self) -> None:
        """Send what has gathered during the last round trip, as one command."""
        batch = [self._waiting.get()]
        while type(batch[-1][0]) is not AgentEnd and len(batch) < BATCH and self._waiting.items:
            batch.append(self._waiting.items.popleft())
        last = type(batch[-1][0]) is AgentEnd
        texts = [text for event, _ in batch if (text := self._dump(event))]
        self._obey(self._channel.hub.patiently(self._channel.append, self._worker, self._written, texts, last))
        self._written += len(texts)
        for _, written in batch:
            if written is not None:
                written.cancel()
        if last:
            self._over.cancel()

    def _beat(self) -> None:
        self._obey(self._channel.hub.patiently(self._channel.renew, self._worker))

    def _obey(self, stop_reason: str | None) -> None:
        if stop_reason is not None and self._run.result is None:
            self._run.token.cancel(stop_reason)

    def _dump(self, event: Event) -> str | None:
        try:
            return dump_event(event)
        except Exception:
            log.exception("A %s cannot be written as JSON, and is left out", type(event).__name__)
            if type(event) is AgentEnd:
                self._channel.abandon("lost", "its result cannot be written as JSON; see the worker's log")
            return None


def _starts_a_tool(event: Event) -> bool:
    return type(event.event if isinstance(event, SubAgentEvent) else event) is ToolExecutionStart
