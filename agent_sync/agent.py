"""The agent: a model with its instructions and tools, and the ways to run it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, overload

from agent_sync.checks import listed
from agent_sync.decisions import Decision
from agent_sync.history.reading import MessageLike, Prompt
from agent_sync.loop.background_stream import start
from agent_sync.loop.config import LoopConfig
from agent_sync.loop.driver import invoke
from agent_sync.loop.entry import RunOptions, new_run, run_on
from agent_sync.loop.inline_stream import InlineStream
from agent_sync.loop.limits import Limits
from agent_sync.loop.plugin import Plugin
from agent_sync.loop.run import Run
from agent_sync.loop.stream import EventStream
from agent_sync.providers.model import Model
from agent_sync.result import OutputT, RunResult
from agent_sync.tools.tool import Tool, ToolLike

if TYPE_CHECKING:
    from typing_extensions import TypeForm, Unpack

    from agent_sync.plugins.guardrails import Guardrail

History = Iterable[MessageLike] | None


class Agent(Generic[OutputT]):
    """Immutable, so one at module level serves every thread.

    `model` is a `Model` or a "provider:name" string. `output_type` makes `result.output` a validated value.
    An exception of a type in `propagate` ends a run as cancelled and reaches the caller, wherever it was raised.
    """

    config: LoopConfig
    output_type: Any

    @overload
    def __init__(
        self: Agent[str],
        model: Model | str,
        *,
        name: str = "agent",
        instructions: str | None = None,
        tools: Iterable[ToolLike] = (),
        output_type: None = None,
        limits: Limits | None = None,
        guardrails: Iterable[Guardrail] = (),
        plugins: Iterable[Plugin] = (),
        propagate: Iterable[type[BaseException]] = (),
    ) -> None: ...

    @overload
    def __init__(
        self,
        model: Model | str,
        *,
        name: str = "agent",
        instructions: str | None = None,
        tools: Iterable[ToolLike] = (),
        output_type: TypeForm[OutputT],
        limits: Limits | None = None,
        guardrails: Iterable[Guardrail] = (),
        plugins: Iterable[Plugin] = (),
        propagate: Iterable[type[BaseException]] = (),
    ) -> None: ...

    def __init__(
        self,
        model: Model | str,
        *,
        name: str = "agent",
        instructions: str | None = None,
        tools: Iterable[ToolLike] = (),
        output_type: Any = None,
        limits: Limits | None = None,
        guardrails: Iterable[Guardrail] = (),
        plugins: Iterable[Plugin] = (),
        propagate: Iterable[type[BaseException]] = (),
        **misplaced: object,
    ) -> None:
        if misplaced:
            raise TypeError(
                f"Agent has no option {min(misplaced)}. The system prompt is instructions=, and addresses, keys and"
                " settings go to create_provider(name, base_url=, api_key=).model(name, temperature=)."
            )
        # Guardrails come last, so that they check what is really committed.
        plugins = [*listed("plugins", plugins), *_typed_output(output_type), *_guardrails(guardrails)]
        config = LoopConfig(
            model,
            name=name,
            instructions=instructions,
            tools=tools,
            limits=limits,
            plugins=plugins,
            propagate=propagate,
        )
        vars(self).update(config=config, output_type=output_type)

    @property
    def name(self) -> str:
        """What traces and other agents call it."""
        return self.config.name

    @property
    def model(self) -> Model:
        """The model that its runs begin with."""
        return self.config.model

    @property
    def instructions(self) -> str | None:
        """Its system prompt."""
        return self.config.instructions

    @property
    def tools(self) -> tuple[Tool, ...]:
        """Its tools."""
        return self.config.tools

    def invoke(
        self, prompt: Prompt | None = None, *, history: History = None, **options: Unpack[RunOptions]
    ) -> RunResult[OutputT]:
        """Run on this thread, and return the result. A failure raises `RunError`; a cancel is not a failure.

        With no prompt, the run continues `history`.
        """
        return invoke(self.new_run(prompt, history=history, **options))

    def stream(
        self, prompt: Prompt | None = None, *, history: History = None, **options: Unpack[RunOptions]
    ) -> EventStream[OutputT]:
        """Run on the thread that iterates, from its first use. Leaving the loop hangs up."""
        return InlineStream(self.new_run(prompt, history=history, **options))

    def start(
        self, prompt: Prompt | None = None, *, history: History = None, **options: Unpack[RunOptions]
    ) -> EventStream[OutputT]:
        """Run on a worker, at once, with this thread's context variables. It never waits for its consumer."""
        return start(self.new_run(prompt, history=history, **options))

    def resume(
        self, checkpoint: str, decisions: Mapping[str, Decision], **options: Unpack[RunOptions]
    ) -> RunResult[OutputT]:
        """Go on with a paused run, in any process, as `invoke` does. Each pending call needs a decision."""
        return invoke(self.resumed_run(checkpoint, decisions, **options))

    def resume_stream(
        self, checkpoint: str, decisions: Mapping[str, Decision], **options: Unpack[RunOptions]
    ) -> EventStream[OutputT]:
        """Go on with a paused run, as `stream` does."""
        return InlineStream(self.resumed_run(checkpoint, decisions, **options))

    def as_tool(self, *, name: str | None = None, description: str | None = None, parallel: bool = False) -> Tool:
        """This agent as a tool with one argument, `task`. It shares its caller's token, context and budgets."""
        from agent_sync.plugins.subagents import SubAgentTool

        return SubAgentTool(self, name=name, description=description, parallel=parallel)

    def new_run(self, prompt: Prompt | None = None, *, history: History = None, **options: Unpack[RunOptions]) -> Run:
        """A run that has not begun, for code that drives the loop itself."""
        return new_run(self.config, prompt, history, options)

    def resumed_run(self, checkpoint: str, decisions: Mapping[str, Decision], **options: Unpack[RunOptions]) -> Run:
        """As `new_run`, from a checkpoint."""
        from agent_sync.loop.checkpoint import Checkpoint

        saved = Checkpoint(checkpoint)
        run = run_on(self.config, [], saved.messages, options)
        saved.restore(run, decisions)
        return run

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("An Agent is immutable; make another, or change run.model and the like in a plugin.")

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} on {self.model.provider}:{self.model.name}>"


def _typed_output(output_type: Any) -> list[Plugin]:
    if output_type is None or output_type is str:
        return []
    from agent_sync.plugins.output import TypedOutput

    return [TypedOutput(output_type)]


def _guardrails(guardrails: Iterable[Guardrail]) -> list[Plugin]:
    plugins: list[Plugin] = [*listed("guardrails", guardrails)]
    if not all(isinstance(guardrail, Plugin) for guardrail in plugins):
        raise TypeError("guardrails must be wrapped, as input_guardrail(check) or output_guardrail(check).")
    return plugins
