"""The tool calls of one turn: started in order, on this thread unless they opt out, and answered in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from math import inf
from threading import get_ident
from time import monotonic

from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.token import CancellationToken
from agent_sync.cancellation.workers import spawn
from agent_sync.events import Event, ToolExecutionEnd, ToolExecutionStart
from agent_sync.loop.execution import INTERRUPTED, STILL_RUNNING, Execution
from agent_sync.loop.run import Run, Steps
from agent_sync.messages import ToolCall
from agent_sync.tools.tool import Tool


class ToolBatch:
    """Workers touch only their own `Execution` and the inbox; all else happens on the loop's thread."""

    def __init__(self, run: Run, calls: Sequence[ToolCall]) -> None:
        self._run = run
        self._executions = [Execution(run, call) for call in calls]
        self._unanswered = deque(self._executions)
        self._on_workers: set[Execution] = set()
        self._inbox: Inbox[tuple[Execution, Event | None] | None] = Inbox()
        self._thread = 0

    @property
    def paused(self) -> list[Execution]:
        """The calls that wait for a person."""
        return [execution for execution in self._executions if execution.pause]

    def steps(self) -> Steps:
        """Run every call, or leave with `AbortError`; `wind_down` then answers the rest."""
        run = self._run
        for execution in self._executions:
            yield from self._wait_for_workers(at_most=(run.limits.max_parallel_tools or inf) - 1)
            run.check("tools", budgets=not self._on_workers)  # a soft limit does not cut a running tool short
            execution.admit()
            if not execution.pause:
                execution.is_announced = True
                run.emit(ToolExecutionStart(execution.call))
                yield
            if execution.tool is None:
                self._finish(execution)
            else:
                run.check("tools", budgets=False)
                yield from self._start(execution, execution.tool)
            yield
        yield from self._wait_for_workers(at_most=0)
        run.check("tools", budgets=False)

    def wind_down(self, *, pausing: bool = False) -> None:
        """Give workers their grace, then answer every call that has no result yet."""
        run = self._run
        until = monotonic() + (0 if run.interruption else run.limits.cancel_grace)
        while self._on_workers and monotonic() < until:
            self._handle(self._inbox.get(until))
        self._handle_waiting()
        self._on_workers.clear()
        for execution in self._executions:
            if execution.pause:
                execution.leave_undone(waiting=pausing)
            self._finish(execution)
        # Stand-ins for paused calls come last, so that a resumed run replaces only the end of the transcript.
        for execution in self.paused:
            self._commit(execution)

    def _start(self, execution: Execution, tool: Tool) -> Steps:
        run = self._run
        token = CancellationToken(run.token, timeout=tool.timeout)
        steps = execution.steps(tool, token, partial(self._report, execution))
        if tool.parallel:
            if tool.timeout is not None:
                execution.gives_up_at = monotonic() + tool.timeout + run.limits.cancel_grace
            execution.assume(STILL_RUNNING)  # first, since Ctrl-C can land in `spawn` once the tool has begun
            run.call(spawn, partial(self._work, execution, steps))
            self._on_workers.add(execution)
            return
        execution.assume(INTERRUPTED)
        self._thread = get_ident()
        for _ in steps:
            self._handle_waiting()
            yield
            self._thread = get_ident()
        self._handle_waiting()
        execution.collect()
        self._finish(execution)

    def _work(self, execution: Execution, steps: Steps) -> None:
        try:
            if not self._run.token.is_cancellation_requested:
                for _ in steps:
                    pass
        finally:
            self._inbox.put((execution, None))

    def _report(self, execution: Execution, event: Event) -> None:
        if execution.is_finished:
            return
        if get_ident() == self._thread and not (execution.tool and execution.tool.parallel):
            self._run.emit(event)
        else:
            self._inbox.put((execution, event))

    def _wait_for_workers(self, at_most: float) -> Steps:
        if len(self._on_workers) <= at_most:
            return
        run = self._run
        unsubscribe = run.token.on_cancellation_requested(partial(self._inbox.put, None))
        try:
            while len(self._on_workers) > at_most:
                run.token.raise_if_cancelled()
                first = min(self._on_workers, key=lambda execution: execution.gives_up_at)
                if first.gives_up_at <= monotonic():
                    self._handle_waiting()
                    self._on_workers.discard(first)
                    self._finish(first)
                else:
                    self._handle(self._inbox.get(min(first.gives_up_at, run.wake_at)))
                yield
        finally:
            unsubscribe()

    def _handle_waiting(self) -> None:
        for _ in range(len(self._inbox.items)):
            self._handle(self._inbox.get())

    def _handle(self, item: tuple[Execution, Event | None] | None) -> None:
        if item is None or item[0].is_finished:
            return
        execution, event = item
        if event is None:
            self._on_workers.discard(execution)
            execution.collect()
            self._finish(execution)
        else:
            self._run.emit(event)

    def _finish(self, execution: Execution) -> None:
        if not execution.is_finished:
            execution.is_finished = True
            if execution.is_announced:
                self._run.emit(ToolExecutionEnd(execution.call, execution.result))
        while self._unanswered and self._unanswered[0].is_finished:
            if not (oldest := self._unanswered.popleft()).pause:
                self._commit(oldest)

    def _commit(self, execution: Execution) -> None:
        if not execution.is_committed:
            execution.is_committed = True
            self._run.commit(execution.result)
