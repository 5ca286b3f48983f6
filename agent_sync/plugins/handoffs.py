"""An agent passes the conversation to another, which keeps it on later turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from agent_sync.decisions import Deny
from agent_sync.events import Event
from agent_sync.loop.config import LoopConfig
from agent_sync.loop.plugin import Plugin
from agent_sync.loop.run import Run
from agent_sync.messages import Message, ToolCall, ToolResultMessage
from agent_sync.plugins.compaction import Compaction
from agent_sync.plugins.guardrails import Guardrail, OutputGuardrail
from agent_sync.plugins.output import TypedOutput
from agent_sync.plugins.past_calls import past_calls
from agent_sync.plugins.planning import Planning
from agent_sync.plugins.subagents import introduce, tool_name_for
from agent_sync.providers.model import Model
from agent_sync.result import RunResult
from agent_sync.tools.context import ToolContext
from agent_sync.tools.tool import Tool, as_tools

if TYPE_CHECKING:
    from agent_sync.agent import Agent

# Two of a kind would contradict each other, so a target's own stands in for the first agent's.
_ONE_AT_A_TIME = (TypedOutput, Compaction, Planning)


@dataclass(slots=True)
class Handoff(Event):
    """The conversation has passed from one agent to another."""

    type: ClassVar[str] = "handoff"
    from_agent: str
    to_agent: str


class _Transfer(Tool):
    """It does nothing itself: its last good call in the transcript says who holds the conversation."""

    def __init__(self, name: str, description: str, target: LoopConfig | None) -> None:
        super().__init__(name, description, {"type": "object", "properties": {}, "additionalProperties": False})
        self.target = target

    def execute(self, arguments: dict[str, Any], ctx: ToolContext) -> str:
        who = f"the agent {self.target.name!r}" if self.target else "the agent that had it first"
        return f"The conversation has been transferred. You are now {who}; go on with the user's request."


_BACK = _Transfer("transfer_back", "Give the conversation back to the first agent, if it is not your field.", None)


@dataclass
class _Custody:
    holder: LoopConfig
    first: tuple[Model, str | None, tuple[Tool, ...]]  # as the first agent's own plugins had set them
    plugins: list[Plugin]
    guests: list[Plugin] = field(default_factory=list)  # the targets' plugins that have had `session_start`
    transferred_in_turn: int | None = None


class Handoffs(Plugin):
    """Gives the model a tool `transfer_to_<name>` for each of `agents`. With `hand_back`, they get `transfer_back`.

    The holder's model, instructions, tools, guardrails, plugins and output type apply. The first agent's
    guardrails, plugins and limits stay in force too, since the run is its own.
    """

    def __init__(self, *agents: Agent[Any], hand_back: bool = True) -> None:
        for agent in agents:
            if not isinstance(getattr(agent, "config", None), LoopConfig):
                raise TypeError(f"A handoff needs an Agent, not {type(agent).__name__}; write Handoffs(first, second).")
        self._tools = [
            _Transfer(f"transfer_to_{tool_name_for(each)}", f"Hand the conversation to {introduce(each)}", each.config)
            for each in agents
        ]
        self._back = [_BACK] if hand_back else []
        self._transfers: dict[str, _Transfer] = {_BACK.name: _BACK}
        onward = [p for agent in agents for p in agent.config.plugins if isinstance(p, Handoffs)]
        for transfer in [*self._tools, *(each for plugin in onward for each in plugin._transfers.values())]:
            if self._transfers.setdefault(transfer.name, transfer).target is not transfer.target:
                raise ValueError(f"Two agents would be reached by {transfer.name}; give each its own name=.")
        for agent in agents:
            as_tools([*agent.tools, *self._back])

    @property
    def targets(self) -> list[LoopConfig]:
        """Every agent that can be reached, through other targets too."""
        return [transfer.target for transfer in self._transfers.values() if transfer.target]

    def extra_tools(self) -> Sequence[Tool]:
        return self._tools

    def session_start(self, run: Run) -> None:
        if sum(isinstance(plugin, Handoffs) for plugin in run.config.plugins) > 1:
            raise ValueError("An agent takes one Handoffs; list every target in it.")

    def check_prompt(self, run: Run, prompts: Sequence[Message]) -> Deny | None:
        # This is the first hook after every plugin's `session_start`, so it is where a run finds its holder.
        if self in run.state:
            return None
        run.state[self] = _Custody(run.config, (run.model, run.instructions, run.tools), list(run.config.plugins))
        run.extras["agent"] = run.name
        # Calls that were paused belong to the agent that made them, even if that turn also made a transfer.
        earlier = run.messages[: _last_answer(run)] if run.resumed else run.messages
        holder = self._holder_after(run, earlier) or run.config
        self._switch(run, holder)
        return _screen(run, holder, prompts)

    def before_tool_call(self, run: Run, call: ToolCall) -> Deny | None:
        transfer = run.find_tool(call.name)
        if not isinstance(transfer, _Transfer):
            return None
        if run.state[self].transferred_in_turn == run.budget.turns:
            return Deny("Only one transfer can be made at a time, and the first one stands.")
        asked = [m for m in run.new_messages if m.role == "user"] or [m for m in run.messages if m.role == "user"][-1:]
        if denial := _screen(run, transfer.target or run.config, asked):
            run.stop("blocked", blocked=denial)
        return denial

    def after_tool_call(self, run: Run, call: ToolCall, result: ToolResultMessage) -> None:
        if call.name in self._transfers:
            run.state[self].transferred_in_turn = run.budget.turns

    def prepare_next_turn(self, run: Run) -> None:
        holder, name = self._holder_after(run, run.messages[_last_answer(run) :]), run.name
        if holder and holder is not run.state[self].holder:
            self._switch(run, holder)
            run.emit(Handoff(name, run.name))

    def session_end(self, run: Run, result: RunResult[Any]) -> None:
        if state := run.state.get(self):
            with ExitStack() as owed:  # the loop ends only the plugins that are still in force
                for plugin in _without([*run.config.plugins, *state.guests], state.plugins):
                    owed.callback(plugin.session_end, run, result)

    def _holder_after(self, run: Run, messages: Sequence[Message]) -> LoopConfig | None:
        for call, result in past_calls(messages):
            if call.name in self._transfers and not result.is_error:
                return self._transfers[call.name].target or run.config
        return None

    def _switch(self, run: Run, holder: LoopConfig) -> None:
        state: _Custody = run.state[self]
        if holder is state.holder:
            return
        guests = _brought_by(holder, run)
        replaced = tuple(kind for kind in _ONE_AT_A_TIME if any(isinstance(guest, kind) for guest in guests))
        hosts = [plugin for plugin in run.config.plugins if not isinstance(plugin, replaced)]
        state.holder = holder
        run.propagate += holder.propagate
        run.name = run.extras["agent"] = holder.name
        if holder is run.config:
            run.model, run.instructions, run.tools = state.first
        else:
            lent = as_tools([tool for plugin in hosts if plugin is not self for tool in plugin.extra_tools()])
            run.model, run.instructions = holder.model, holder.instructions
            run.tools = {tool.name: tool for tool in (*lent, *holder.tools, *self._back)}.values()
        _use_plugins(run, state, hosts + guests)


def _use_plugins(run: Run, state: _Custody, plugins: list[Plugin]) -> None:
    for plugin in _without(state.plugins, plugins):
        run.remove_plugin(plugin)
        if isinstance(plugin, TypedOutput):
            run.output_schema = None
            run.extras.pop("output", None)
    joining, state.plugins = _without(plugins, state.plugins), plugins
    for plugin in joining:
        run.add_plugin(plugin)
    run.withholds_text = any(isinstance(plugin, OutputGuardrail) for plugin in plugins)
    run.hooks = {name: tuple(sorted(hooks, key=_rank)) for name, hooks in run.hooks.items()}
    for plugin in joining:
        is_new = _without([plugin], [*run.config.plugins, *state.guests])
        state.guests += is_new
        if is_new or isinstance(plugin, TypedOutput):
            plugin.session_start(run)


def _rank(hook: Callable[..., Any]) -> int:
    """Compaction must see the transcript as it is, and guardrails what is really committed."""
    plugin = getattr(hook, "__self__", None)
    return isinstance(plugin, TypedOutput) + 2 * isinstance(plugin, Guardrail) - isinstance(plugin, Compaction)


def _screen(run: Run, holder: LoopConfig, prompts: Sequence[Message]) -> Deny | None:
    verdicts = (run.ask(plugin.check_prompt, (Deny,), prompts) for plugin in _brought_by(holder, run))
    return next(filter(None, verdicts), None)


def _brought_by(holder: LoopConfig, run: Run) -> list[Plugin]:
    """The plugins that a target has and the first agent has not. The first agent's `Handoffs` serves them all."""
    return [plugin for plugin in _without(holder.plugins, run.config.plugins) if not isinstance(plugin, Handoffs)]


def _without(plugins: Sequence[Plugin], others: Sequence[Plugin]) -> list[Plugin]:
    return [plugin for plugin in plugins if not any(plugin is other for other in others)]


def _last_answer(run: Run) -> int:
    messages = run.messages
    return next((place for place in reversed(range(len(messages))) if messages[place].role == "assistant"), 0)
