"""The hooks that every feature is built on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from agent_sync.decisions import AskAgain, Deny, Pause
from agent_sync.events import Event
from agent_sync.history.reading import MessageLike
from agent_sync.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from agent_sync.result import RunResult
from agent_sync.tools.tool import ToolLike

if TYPE_CHECKING:
    from agent_sync.loop.run import Run


class Plugin:
    """Override what you need. One plugin serves many runs at once, so keep per-run data in `run.state`.

    Hooks run on the loop's thread, in the order of `plugins=`. One that raises fails the run.
    """

    def extra_tools(self) -> Iterable[ToolLike]:
        """Tools that come with the plugin. Called once, when the agent is made."""
        return ()

    def session_start(self, run: Run) -> None:
        """Before anything else."""

    def child_start(self, run: Run, child: Run) -> None:
        """A run started inside this one is about to begin, on the child's thread. It may `child.add_plugin`."""

    def check_prompt(self, run: Run, prompts: Sequence[Message]) -> Deny | None:
        """Before the user's messages are committed. `Deny` ends the run as blocked."""
        return None

    def before_model(self, run: Run) -> Generator[None, None, None] | None:
        """Before each model call. It may `run.commit`. A slow one can yield, so that a stream's heartbeat goes on."""
        return None

    def transform_context(self, run: Run, messages: list[Message]) -> Sequence[MessageLike]:
        """The messages for this model call only; the transcript is untouched."""
        return messages

    def convert_to_llm(self, run: Run, messages: list[Message]) -> Sequence[MessageLike]:
        """After `transform_context`: turn custom messages into ones that a model sees."""
        return messages

    def on_model_error(self, run: Run, error: Exception) -> bool | None:
        """A model call failed before any output. Return True, having changed something, to take another turn."""
        return None

    def after_model(self, run: Run, message: AssistantMessage) -> AssistantMessage | AskAgain | Deny | None:
        """Before the message is committed: keep it, replace it, ask again, or end the run as blocked."""
        return None

    def before_tool_call(self, run: Run, call: ToolCall) -> Deny | Pause | None:
        """Before a call with valid arguments runs. `Deny` becomes its error result."""
        return None

    def around_tool(self, run: Run, call: ToolCall) -> AbstractContextManager[object]:
        """Entered on the thread that runs the tool, and sees what the tool raises."""
        return nullcontext()

    def after_tool_call(self, run: Run, call: ToolCall, result: ToolResultMessage) -> ToolResultMessage | str | None:
        """After a tool has run, even in a cancelled run: keep its result, or replace it or its text."""
        return None

    def prepare_next_turn(self, run: Run) -> None:
        """After each turn that another will follow. It may assign `run.model`, `run.instructions` or `run.tools`."""

    def before_end(self, run: Run) -> bool | None:
        """The run is about to complete. Return True, having committed a user message, to take another turn."""
        return None

    def on_event(self, run: Run, event: Event) -> None:
        """Every event, before any consumer gets it."""

    def save_result(self, run: Run, result: RunResult[Any]) -> None:
        """Just before `session_end`, for a store. If it raises, the status is "error" whatever it was to be."""

    def session_end(self, run: Run, result: RunResult[Any]) -> None:
        """Once, however the run ends. It cannot change the result."""


_HOOKS = [name for name in vars(Plugin) if not name.startswith("_")]

Hooks = dict[str, tuple[Callable[..., Any], ...]]


def collect_hooks(plugins: Iterable[Plugin]) -> Hooks:
    """Each hook's overrides. A hook that nobody overrides then costs nothing."""
    hooks: Hooks = dict.fromkeys(_HOOKS, ())
    for plugin in plugins:
        if not isinstance(plugin, Plugin):
            raise TypeError(f"{plugin!r} is not a plugin; pass an instance of a Plugin subclass.")
        for name in _HOOKS:
            hook = getattr(plugin, name)
            if getattr(hook, "__func__", None) is not getattr(Plugin, name):
                hooks[name] += (hook,)
    return hooks
