"""Whether a tool call may run: its limit, its arguments, the plugins' verdicts, and a person's approval."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from agent_sync.decisions import Deny, Pause
from agent_sync.errors import ToolError
from agent_sync.loop.run import Run
from agent_sync.messages import ToolCall
from agent_sync.tools.tool import Tool

_LONGEST_ECHO = 200


def validate(run: Run, call: ToolCall) -> tuple[Tool, dict[str, Any]]:
    """Count the call, and return its tool and typed arguments. Raises `ToolError` with what the model must fix."""
    if call.id not in run.resumed:
        if not run.may_call_tools():
            raise ToolError("The tool did not run, because the limit on tool calls was reached.")
        for payer in run.payers:
            payer.budget.count_tool_call()
    tool = run.find_tool(call.name)
    if tool is None:
        raise ToolError(f"There is no tool {call.name!r}. The tools are: {', '.join(t.name for t in run.tools)}.")
    if call.invalid_arguments is not None:
        echo = call.invalid_arguments[:_LONGEST_ECHO]
        raise ToolError(f"The arguments are not a valid JSON object, so the tool did not run: {echo}")
    return tool, tool.validate(call.arguments)


def judge(run: Run, tool: Tool, call: ToolCall, arguments: dict[str, Any]) -> Deny | Pause | None:
    """Any denial wins, so that nobody is asked about a call that is refused anyway. Nobody is asked twice."""
    pause = None
    for hook in run.hooks["before_tool_call"]:
        verdict: Deny | Pause | None = run.ask(hook, (Deny, Pause), _as_read(call, arguments, with_defaults=False))
        if isinstance(verdict, Deny):
            return verdict
        pause = pause or verdict
    if resumed := run.resumed.get(call.id):
        decision = resumed.decisions.get(call.id)
        return decision if isinstance(decision, Deny) else None
    rule = tool.needs_approval
    needs_approval = run.call(rule, _as_read(call, arguments, with_defaults=True)) if callable(rule) else rule
    return pause or (Pause() if needs_approval else None)


def _as_read(call: ToolCall, validated: dict[str, Any], *, with_defaults: bool) -> ToolCall:
    """A copy, as the tool reads it: a model that writes "500", or nothing, must not slip past a rule about 500."""
    arguments = deepcopy(call.arguments)
    for name, value in validated.items():
        if name in arguments and type(value) in (bool, int, float):
            arguments[name] = value
        elif with_defaults:
            arguments.setdefault(name, value)
    return call.replace(arguments=arguments)
