"""The state of one run, and the few ways in which it changes."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextvars import ContextVar
from datetime import datetime, timezone
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from agent_sync.cancellation.token import CancellationToken, TokenLike, ambient_token
from agent_sync.decisions import Deny, Resumption
from agent_sync.errors import AbortError
from agent_sync.history.repair import CallIds, repair
from agent_sync.loop.budget import Budget
from agent_sync.loop.emitter import Emitter
from agent_sync.loop.plugin import Plugin, collect_hooks
from agent_sync.messages import EMPTY_USAGE, AssistantMessage, Frozen, Message, Usage
from agent_sync.providers.model import CallStatus, Model
from agent_sync.providers.registry import resolve_model
from agent_sync.result import Stage
from agent_sync.tools.tool import Tool, ToolLike, as_tools

if TYPE_CHECKING:
    from agent_sync.loop.config import LoopConfig
    from agent_sync.loop.tool_batch import ToolBatch
    from agent_sync.providers.accumulator import Accumulator

# Work that pauses wherever a consumer may want the events so far.
Steps = Generator[None, None, None]

# The run whose tool is running on this thread.
current_run: ContextVar[Run | None] = ContextVar("agent_sync_run", default=None)


class Run(Emitter):
    """What a plugin's hooks are given.

    All that is left open is recorded here and not in the loop's frames, so `end_run` can close it from anywhere.
    """

    def __init__(
        self,
        config: LoopConfig,
        prompts: Sequence[Message],
        history: Iterable[Message],
        *,
        context: Any = None,
        cancellation_token: TokenLike | None = None,
        timeout: float | None = None,
    ) -> None:
        self.parent = current_run.get()
        """The run in whose tool this one was started."""
        super().__init__(
            CancellationToken(cancellation_token, ambient_token.get(), timeout=timeout),
            propagate=config.propagate + (self.parent.propagate if self.parent else ()),
        )
        self.id = os.urandom(16).hex()
        self.name = config.name
        self.context = context
        self.conversation_id: str | None = None
        self.purpose: str | None = None
        """Set for a chore of the parent's, such as a summary, which traces show as one of the parent's calls."""
        self.call_ids = CallIds()
        self.messages = repair(history, self.call_ids)
        """The transcript. Add to it with `commit`."""
        self.new_messages: list[Message] = []
        self.instructions = config.instructions
        self.state: dict[Any, Any] = {}
        """For plugins' per-run data."""
        self.extras: dict[str, Any] = {}
        """Becomes `result.extras`."""
        self.output_schema: dict[str, Any] | None = None
        self.limits = config.limits
        self.budget = Budget(config.limits)
        self.sponsors: tuple[Run, ...] = ()
        """The runs whose budgets this one also spends."""

        self._model, self._tools = config.model, config.tools
        self.config, self.hooks = config, config.hooks
        self.prompts = prompts
        self.listeners += [partial(hook, self) for hook in self.hooks["on_event"]]
        self.wake_at = inf
        self.resumed: dict[str, Resumption] = {}

        self.stage: Stage = "loop"
        self.call_status = CallStatus()
        self.answer: Accumulator | None = None
        self.batch: ToolBatch | None = None
        self.feedback: list[Message] = []
        self.failure: AssistantMessage | None = None
        self.stop_watching: Callable[[], object] = lambda: None

    @property
    def model(self) -> Model:
        """The model in force. A model or a "provider:name" string may be assigned."""
        return self._model

    @model.setter
    def model(self, model: Model | str) -> None:
        self._model = resolve_model(model)

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The tools in force. Tools or plain functions may be assigned."""
        return self._tools

    @tools.setter
    def tools(self, tools: Iterable[ToolLike]) -> None:
        self._tools = as_tools(tools)

    @property
    def usage(self) -> Usage:
        """What this run and its sub-agents have used so far."""
        return self.budget.usage

    @property
    def payers(self) -> tuple[Run, ...]:
        """This run and its sponsors."""
        return (self, *self.sponsors)

    def find_tool(self, name: str) -> Tool | None:
        """The tool in force with that name."""
        return next((tool for tool in self._tools if tool.name == name), None)

    def add_plugin(self, plugin: Plugin) -> None:
        """Before the run or between turns, add a plugin, which is the first to hear each event."""
        own = collect_hooks([plugin])
        self.hooks = {name: hooks + own[name] for name, hooks in self.hooks.items()}
        self.listeners[:0] = [partial(hook, self) for hook in own["on_event"]]

    def remove_plugin(self, plugin: Plugin) -> None:
        """Between turns, stop calling a plugin's hooks."""
        own = collect_hooks([plugin])
        self.hooks = {name: tuple(h for h in hooks if h not in own[name]) for name, hooks in self.hooks.items()}
        self.listeners = [each for each in self.listeners if getattr(each, "func", None) not in own["on_event"]]

    def adopt(self, child: Run) -> None:
        """Make a run that has not begun spend this one's budgets, and let the same exceptions through."""
        child.parent, child.sponsors = self, self.payers
        child.propagate = child.config.propagate + self.propagate

    def commit(self, message: Message) -> None:
        """Add a message to the transcript, and only then announce it."""
        if message.id is None:
            message = message.replace(id=os.urandom(12).hex(), created_at=datetime.now(timezone.utc))
        self.messages.append(message)
        self.new_messages.append(message)
        self.close_message(message, committed=True)

    def spend(self, usage: Usage, provider: str, model: str) -> None:
        """Count a model call, in this run's budget and its sponsors'."""
        for run in self.payers:
            try:
                run.budget.spend(usage, provider, model)
            except Exception as error:
                run.fail(error)

    def require_price(self, model: Model) -> None:
        """Under a `max_cost`, fail before a model with no known price is called."""
        for run in self.payers:
            self.call(run.budget.price, EMPTY_USAGE, model.provider, model.name)

    def may_call_tools(self) -> bool:
        """Whether this run and its sponsors all have tool calls left."""
        return all(run.budget.has_tool_calls() for run in self.payers)

    def last_turn(self) -> str | None:
        """The limit that makes the current turn the last, if any."""
        if not self.may_call_tools():
            return "max_tool_calls"
        return None if self.budget.has_turns() else "max_turns"

    def check(self, stage: Stage, *, budgets: bool = True) -> None:
        """Enter a stage, or raise `AbortError` if the run must stop."""
        self.stage = stage
        # A slow flag is left to the poller, except where a tool would act on an old reading.
        if self.token.poll(slow_flags=stage == "tools", propagate=self.propagate):
            self.token.raise_if_cancelled()
        for run in self.payers if budgets else ():
            if limit := run.budget.exhausted():
                run.stop("limited", limit=limit)
                self.token.raise_if_cancelled()

    def ask(self, hook: Callable[..., Any], expected: tuple[type, ...], *args: Any) -> Any:
        """Call a hook that must return None or one of the `expected` types."""
        answer = self.call(hook, self, *args)
        if answer is not None and not isinstance(answer, expected):
            allowed = " or ".join(kind.__name__ for kind in expected)
            name = getattr(hook, "__qualname__", "A hook")
            self.fail(TypeError(f"{name} returned {type(answer).__name__}; it must return None or {allowed}."))
            raise AbortError("failed")
        return self.call(answer.validated) if isinstance(answer, Frozen) else answer

    def screen(self, prompts: Sequence[Message]) -> None:
        """Pass the user's messages by the input guardrails. Raises `AbortError` if they are blocked."""
        for hook in self.hooks["check_prompt"]:
            if denial := self.ask(hook, (Deny,), prompts):
                self.stop("blocked", blocked=denial)
            self.token.raise_if_cancelled()
