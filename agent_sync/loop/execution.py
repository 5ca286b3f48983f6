"""One tool call, from the model's request to its result."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import ExitStack
from math import inf
from typing import Any

from agent_sync.cancellation.token import CancellationToken, ambient_token
from agent_sync.decisions import Deny, Pause
from agent_sync.errors import AbortError, ToolError
from agent_sync.events import Event
from agent_sync.history.repair import PLACEHOLDERS
from agent_sync.log import log
from agent_sync.loop.admission import judge, validate
from agent_sync.loop.run import Run, Steps, current_run
from agent_sync.messages import ResultStatus, ToolCall, ToolResultMessage
from agent_sync.tools.context import ToolContext
from agent_sync.tools.results import result_of
from agent_sync.tools.tool import Tool

NOT_RUN = "The tool did not run, because the run stopped first."
STILL_RUNNING = (
    "Outcome unknown: the tool was still running when the run went on without it, and may still take effect."
)
INTERRUPTED = "Outcome unknown: the tool was interrupted, and may or may not have taken effect."
WITHHELD = "The tool ran, but its output was withheld."


class Execution:
    """`result` always holds what would be true if the run ended now."""

    result: ToolResultMessage

    def __init__(self, run: Run, call: ToolCall) -> None:
        self.run, self.call = run, call
        resumed = run.resumed.get(call.id)
        self._has_begun = resumed is not None and resumed.saved is not None  # before the pause
        self.leave_undone(waiting=False)
        self.tool: Tool | None = None
        self.pause: Pause | None = None
        self.gives_up_at = inf
        self.is_announced = False
        self.is_finished = False
        self.is_committed = False
        self._arguments: dict[str, Any] = {}
        self._output: ToolResultMessage | None = None  # what the tool gave, before `after_tool_call` has passed it
        self._failures: list[BaseException] = []

    def assume(self, text: str) -> None:
        """Make `result` an error that says where the call stands."""
        self.result = self._error(text)

    def leave_undone(self, *, waiting: bool) -> None:
        """Make `result` say that the call has not finished. One that paused itself may have acted first."""
        if waiting:
            status: ResultStatus = "suspended" if self._has_begun else "waiting"
            self.result = ToolResultMessage.error(self.call, PLACEHOLDERS[status], status)
        else:
            self.assume(INTERRUPTED if self._has_begun else NOT_RUN)

    def admit(self) -> None:
        """Set `tool` if the call may run; otherwise set `pause`, or a `result` that says why not."""
        try:
            tool, self._arguments = validate(self.run, self.call)
        except Exception as error:
            if self.run.must_propagate(error):
                raise
            self.result = self._explain(error)
            return
        verdict = judge(self.run, tool, self.call, self._arguments)
        if isinstance(verdict, Deny):
            self.assume(verdict.reason)
        else:
            self.tool, self.pause = None if verdict else tool, verdict

    def steps(self, tool: Tool, token: CancellationToken, emit: Callable[[Event], object]) -> Steps:
        """Run the tool on the current thread. Nothing is raised: `collect` reports, on the loop's thread."""
        run = self.run
        ctx = ToolContext(self.call, token, run.context, emit, run.resumed.get(self.call.id))
        raised: BaseException | None = None
        try:
            with ExitStack() as stack:
                stack.callback(ctx.close)
                for hook in run.hooks["around_tool"]:
                    if (manager := hook(run, self.call)) is not None:
                        stack.enter_context(manager)
                try:
                    value = yield from _within(run, token, tool.steps(self._arguments, ctx))
                    self._output = self._render(value)
                except BaseException as error:
                    raised = error
                    raise
        except GeneratorExit:
            raise
        except BaseException as error:
            if error is not raised:
                self._failures.append(error)
        if raised is not None and run.must_propagate(raised):
            self._failures.insert(0, raised)
            self._output = self._error(INTERRUPTED)
        elif pause := ctx.unanswered or (raised if isinstance(raised, Pause) else None):
            self.pause, self._output, self._has_begun = pause, None, True
        elif raised is not None:
            self._output = self._explain(raised, token)
        del raised  # its traceback holds this frame, and the cycle would keep a child's whole run alive

    def collect(self) -> None:
        """On the loop's thread, once `steps` has ended: report failures and let plugins see the output."""
        run, output, failures = self.run, self._output, self._failures
        self._output, self._failures = None, []
        for failure in failures:
            run.fail(failure)
        if output is None:
            return self.leave_undone(waiting=self.pause is not None)
        self.assume(INTERRUPTED if output.text is INTERRUPTED else WITHHELD)
        if failures:
            return
        try:
            for hook in run.hooks["after_tool_call"]:
                changed = run.ask(hook, (ToolResultMessage, str), self.call, output)
                if isinstance(changed, str):
                    output = output.replace(text=changed)
                elif changed is not None:
                    output = changed.replace(tool_call_id=self.call.id, tool_name=self.call.name)
        except AbortError:
            return
        self.result = output

    def _render(self, value: Any) -> ToolResultMessage:
        try:
            return result_of(self.call, value)
        except Exception as error:
            if self.run.must_propagate(error):
                raise
            log.exception("Tool %s returned a value that cannot be written as JSON", self.call.name)
            return self._error(f"The tool ran, but the {type(value).__name__} that it returned cannot be shown.")

    def _explain(self, error: BaseException, token: CancellationToken | None = None) -> ToolResultMessage:
        if isinstance(error, ToolError):
            return self._error(str(error) or "The tool failed.")
        if isinstance(error, AbortError):
            timed_out = token is not None and token.reason == "timeout"
            return self._error(f"The tool was stopped before it finished{': it timed out' * timed_out}.")
        # Only the class name goes to the model: messages hold URLs, SQL and keys.
        log.error("Tool %s raised", self.call.name, exc_info=error)
        return self._error(f"The tool failed with {type(error).__name__}.")

    def _error(self, text: str) -> ToolResultMessage:
        return ToolResultMessage.error(self.call, text)


def _within(run: Run, token: CancellationToken, steps: Generator[None, None, Any]) -> Generator[None, None, Any]:
    """Make the run and the token ambient for the tool, but not for the consumer that runs between its steps."""
    while True:
        outer_run, outer_token = current_run.get(), ambient_token.get()
        try:
            current_run.set(run)
            ambient_token.set(token)
            next(steps)
        except StopIteration as end:
            return end.value
        finally:
            # Ctrl-C can land after any call, and a cancelled token left here would stop this thread's later runs.
            try:
                ambient_token.set(outer_token)
            finally:
                current_run.set(outer_run)
        yield
