"""The worker's side of a run: its events go out, and Stop comes in."""

from __future__ import annotations

from collections.abc import Callable

from agent_sync._loop.driver import drive, finish
from agent_sync._loop.state import RunState
from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.token import CancellationToken
from agent_sync.cancellation.workers import spawn
from agent_sync.events import AgentEnd, Event, ToolExecutionStart
from agent_sync.integrations.celery.channel import AFTER_TURN, BATCH, Channel
from agent_sync.integrations.celery.wire import dump_event
from agent_sync.log import log
from agent_sync.plugin import Plugin, Run


class Publisher(Plugin):
    """Two threads serve the run, so that neither Redis slows the loop nor a slow tool stops the heartbeat."""

    needs_deltas = False

    def __init__(self, channel: Channel, worker: str, run: RunState) -> None:
        self._channel, self._worker, self._run = channel, worker, run
        self._waiting: Inbox[Event | CancellationToken] = Inbox()  # a token is cancelled once its turn is past
        self._written = 0
        self._over = CancellationToken()  # as a latch, because its wait lets a time limit through

    def run(self) -> None:
        """Run on this thread, until Redis has the last event or has been given up."""
        run = self._run
        run.id, run.outbox = self._channel.run_id, self._publish
        run.add_plugin(self)
        try:
            spawn(lambda: self._repeat(self._write))
            spawn(lambda: self._repeat(self._beat))
            # The writer leaves at the first `agent_end`, so this one counts only if an interrupt ate the loop's.
            self._publish(AgentEnd(finish(run, drive(run))))
            self._over.wait()
        finally:
            self._over.cancel()
            run.outbox = None  # or the pair would wait for the collector

    def child_start(self, run: Run, child: Run) -> None:
        child.add_plugin(self)

    def on_event(self, run: Run, event: Event) -> None:
        if type(event) is ToolExecutionStart and run is not self._run:  # a child's events may never be published
            self._wait_for_redis(run)

    def _publish(self, event: Event) -> None:
        self._waiting.put(event)
        if type(event) is ToolExecutionStart:
            self._wait_for_redis(self._run)

    def _wait_for_redis(self, run: Run) -> None:
        """No tool runs until Redis has the events so far, and has said that the run is still ours and not stopped."""
        written = CancellationToken(run.token, self._over)
        self._waiting.put(written)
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
        while type(batch[-1]) is not AgentEnd and len(batch) < BATCH and self._waiting.items:
            batch.append(self._waiting.items.popleft())
        last = type(batch[-1]) is AgentEnd
        texts = [text for event in batch if isinstance(event, Event) and (text := self._dump(event))]
        self._obey(self._channel.hub.patiently(self._channel.append, self._worker, self._written, texts, last))
        self._written += len(texts)
        for written in batch:
            if isinstance(written, CancellationToken):
                written.cancel()
        if last:
            self._over.cancel()

    def _beat(self) -> None:
        self._obey(self._channel.hub.patiently(self._channel.renew, self._worker))

    def _obey(self, stop_reason: str | None) -> None:
        if stop_reason == AFTER_TURN:
            self._run.stop_after_turn()
        elif stop_reason is not None:
            self._run.cancel(stop_reason)

    def _dump(self, event: Event) -> str | None:
        try:
            return dump_event(event)
        except Exception:
            log.exception("A %s cannot be written as JSON, and is left out", type(event).__name__)
            if type(event) is AgentEnd:
                self._channel.abandon("lost", "its result cannot be written as JSON; see the worker's log")
            return None
