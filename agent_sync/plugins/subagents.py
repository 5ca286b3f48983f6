"""An agent as another agent's tool."""

from __future__ import annotations

import itertools
import json
import re
import textwrap
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from agent_sync.decisions import Pause
from agent_sync.errors import AbortError, ToolError
from agent_sync.events import Event
from agent_sync.log import log
from agent_sync.loop.run import Run, current_run
from agent_sync.plugins.child_runs import drive_child
from agent_sync.result import RunResult
from agent_sync.tools.context import ToolContext
from agent_sync.tools.signature import signature_of
from agent_sync.tools.tool import Tool

if TYPE_CHECKING:
    from agent_sync.agent import Agent

_LONGEST_ROLE = 300


@dataclass(slots=True)
class SubAgentEvent(Event):
    """An event of a sub-agent at any depth. `call_id` is the call, in its parent's run, that started it."""

    type: ClassVar[str] = "subagent_event"
    run_id: str
    parent_run_id: str
    agent: str
    call_id: str
    event: Event


def _delegate(task: str) -> None:
    """The shape of a delegation.

    Args:
        task: What to do, with all that is needed to do it: the agent does not see this conversation.
    """


class SubAgentTool(Tool):
    """What `Agent.as_tool` returns. `options` are those of any tool: `parallel`, `timeout` and `needs_approval`."""

    def __init__(
        self, agent: Agent[Any], *, name: str | None = None, description: str | None = None, **options: Any
    ) -> None:
        self.agent = agent
        self._signature = signature_of(_delegate, "delegate")
        super().__init__(
            tool_name_for(agent) if name is None else name,
            description or f"Give a task to {introduce(agent)}",
            self._signature.schema,
            **options,
        )

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = self._signature.validate(arguments)
        if not arguments["task"].strip():
            raise ToolError("The task is blank; say what the agent should do.")
        return arguments

    def steps(self, arguments: dict[str, Any], ctx: ToolContext) -> Generator[None, None, Any]:
        parent = current_run.get()
        if parent is None:
            raise RuntimeError("A sub-agent tool runs only inside a run; call the agent's invoke() instead.")
        child = self._child_of(parent, arguments["task"], ctx)
        if parent.shows_deltas:  # not for nobody, and not past an output guardrail
            child.outbox = partial(_forward, ctx, child.id, parent.id, child.name)
        result = yield from drive_child(child, None if self.parallel else parent)
        with suppress(AbortError):
            child.check("tools")  # if its last call spent an ancestor's budget, its siblings stop now
        return self._answer(result, ctx)

    def _child_of(self, parent: Run, task: str, ctx: ToolContext) -> Run:
        if ctx.resumed and ctx.resumed.saved:
            decisions = {key.removeprefix(f"{ctx.call.id}."): value for key, value in ctx.resumed.decisions.items()}
            child = self.agent.resumed_run(json.dumps(ctx.resumed.saved), decisions, context=ctx.context)
        else:
            self._admit(parent.payers)
            child = self.agent.new_run(task, context=ctx.context)
        parent.adopt(child)
        return child

    def _admit(self, ancestors: tuple[Run, ...]) -> None:
        for depth, run in enumerate(ancestors, 1):
            if run.config is self.agent.config:
                raise ToolError(f"The agent {self.agent.name!r} cannot delegate to itself; do the task directly.")
            if (most := run.limits.max_subagent_depth) is not None and depth > most:
                raise ToolError(f"The limit max_subagent_depth={most} was reached; do the task directly.")
        for run in ancestors:
            # Children start on many threads: `setdefault` and `next` are each atomic.
            number = next(run.state.setdefault(SubAgentTool, itertools.count(1)))
            if (most := run.limits.max_subagents) is not None and number > most:
                raise ToolError(f"The limit max_subagents={most} was reached; do the task directly.")

    def _answer(self, result: RunResult[Any], ctx: ToolContext) -> Any:
        if result.status == "completed":
            return result.output
        if result.checkpoint:
            # Two children may use the same id; their parent's calls never do.
            pending = [
                call.replace(id=f"{ctx.call.id}.{call.id}", call_id=f"{ctx.call.id}.{call.call_id}")
                for call in result.pending
            ]
            raise Pause(pending, saved=json.loads(result.checkpoint))
        if result.error:
            log.error("Sub-agent %s failed", self.name, exc_info=result.error)
        said = "\n\n".join(m.text for m in result.new_messages if m.role == "assistant" and m.text)
        raise ToolError(f"The agent {_fate(result)}." + (f" It had said:\n{said}" if said else ""))


def _fate(result: RunResult[Any]) -> str:
    if result.error:
        return f"failed with {type(result.error).__name__}"  # the message may hold URLs and keys
    if result.limit:
        return f"met its {result.limit} limit"
    if result.blocked:
        return f"was blocked ({result.blocked.reason})"
    timed_out = result.cancelled and result.cancelled.reason == "timeout"
    return "timed out" if timed_out else "was stopped before it finished"


def _forward(ctx: ToolContext, run_id: str, parent_run_id: str, agent: str, event: Event) -> None:
    is_marked = type(event) is SubAgentEvent
    ctx.emit(event if is_marked else SubAgentEvent(run_id, parent_run_id, agent, ctx.call.id, event))


def tool_name_for(agent: Agent[Any]) -> str:
    """An agent's name, with underscores for its spaces."""
    return re.sub(r"\s+", "_", agent.name.strip())


def introduce(agent: Agent[Any]) -> str:
    """An agent as another's model is told of it: its name, and how its instructions begin."""
    role = textwrap.shorten((agent.instructions or "")[: 2 * _LONGEST_ROLE], _LONGEST_ROLE, placeholder=" ...")
    return f"the agent {agent.name!r}." + (f" Its instructions: {role}" if role else "")
