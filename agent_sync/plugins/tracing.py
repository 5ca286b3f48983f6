"""A record of each model call, each tool call and each run."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from agent_sync.checks import check_function
from agent_sync.events import Event
from agent_sync.loop.emitter import needs_no_deltas
from agent_sync.loop.plugin import Plugin
from agent_sync.loop.run import Run
from agent_sync.messages import AssistantMessage, ToolCall
from agent_sync.plugins.run_trace import HANDLERS, RunTrace, Sink, trace_of
from agent_sync.result import RunResult


class Tracing(Plugin):
    """Gives `sink` a record as each call ends, and the run's own last. A sink that raises is logged and ignored.

    Records hold no prompt, answer, argument or result unless `include_content` is set.
    """

    def __init__(self, sink: Sink, include_content: bool = False) -> None:
        check_function("sink (for a file, JsonLinesSink(path))", sink)
        if not isinstance(include_content, bool):  # a setting of "false" must not publish prompts
            raise TypeError(f"include_content must be True or False, not {include_content!r}.")
        self.sink = sink
        self.include_content = include_content

    def child_start(self, run: Run, child: Run) -> None:
        if not any(isinstance(plugin, Tracing) for plugin in child.config.plugins):
            child.add_plugin(self)

    @needs_no_deltas
    def on_event(self, run: Run, event: Event) -> None:
        trace = run.state[self] if self in run.state else self._join(run)
        if trace and (handle := HANDLERS.get(type(event))):
            handle(trace, event)

    def on_model_error(self, run: Run, error: Exception) -> None:
        if (trace := run.state.get(self)) and trace.model_call:
            trace.model_call.stop(error)

    def after_model(self, run: Run, message: AssistantMessage) -> None:
        if (trace := run.state.get(self)) and trace.model_call:
            trace.model_call.stop(message)

    def around_tool(self, run: Run, call: ToolCall) -> AbstractContextManager[object]:
        trace = run.state.get(self)
        return trace.around_tool(call) if trace else super().around_tool(run, call)

    def session_end(self, run: Run, result: RunResult[Any]) -> None:
        if trace := run.state.pop(self, None):
            run.state[RunTrace].remove(trace)  # it refers back to the run, which would then wait for the collector
            trace.end_session(result)
        run.state[self] = None

    def _join(self, run: Run) -> RunTrace | None:
        """A handoff can bring a second `Tracing` to a run, and one sink must not hear everything twice."""
        run.state[self] = None
        if not trace_of(self.sink, run):
            run.state[self] = RunTrace(run, self.sink, self.include_content)
            run.state.setdefault(RunTrace, []).append(run.state[self])
        return run.state[self]  # type: ignore[no-any-return]
