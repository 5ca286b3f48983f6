"""What stays the same from one run to the next."""

from __future__ import annotations

from collections.abc import Iterable

from agent_sync.checks import check_function, check_text, listed
from agent_sync.loop.limits import Limits
from agent_sync.loop.plugin import Plugin, collect_hooks
from agent_sync.loop.textual_calls import TextualToolCalls
from agent_sync.providers.model import Model
from agent_sync.providers.registry import resolve_model
from agent_sync.tools.tool import ToolLike, as_tools


class LoopConfig:
    """A model, its instructions, tools, limits and plugins, checked once.

    An exception of a type in `propagate` ends a run as cancelled and reaches the caller, wherever it was raised.
    """

    def __init__(
        self,
        model: Model | str,
        *,
        name: str = "agent",
        instructions: str | None = None,
        tools: Iterable[ToolLike] = (),
        limits: Limits | None = None,
        plugins: Iterable[Plugin] = (),
        propagate: type[BaseException] | Iterable[type[BaseException]] = (),
    ) -> None:
        if instructions is not None:
            check_text("instructions", instructions)
        if not isinstance(limits, Limits | None):
            raise TypeError(f"limits must be a Limits, such as Limits(max_turns=10), not {type(limits).__name__}.")
        self.propagate = tuple(propagate) if isinstance(propagate, Iterable) else (propagate,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in self.propagate):
            raise TypeError(f"propagate must list exception classes, not {propagate!r}.")
        self.model = resolve_model(model)
        self.name = name
        self.instructions = instructions
        self.limits = limits or Limits()
        self.plugins = tuple(listed("plugins", plugins))
        self.hooks = collect_hooks([TextualToolCalls(), *self.plugins])
        for hook_name, hooks in self.hooks.items():
            for hook in hooks:
                check_function(hook_name, hook)
        self.tools = as_tools([*as_tools(tools), *(tool for hook in self.hooks["extra_tools"] for tool in hook())])
