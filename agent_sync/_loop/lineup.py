"""Which agent holds a run, and so which plugins and tools are in force."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from agent_sync.config import LoopConfig
from agent_sync.plugin import Plugin
from agent_sync.providers.model import Model
from agent_sync.tools.tool import Tool, as_tools


class Setup(NamedTuple):
    """What an agent is running with, which its plugins may have changed."""

    model: Model
    instructions: str | None
    tools: tuple[Tool, ...]


class Lineup:
    """A run begins with its `first` agent, and a handoff makes another the `holder`.

    In force are the first agent's plugins, the holder's, and those added to the run. An exclusive plugin of the holder
    takes the place of the first agent's. An agent that gets the run back goes on with the setup that it left.
    """

    def __init__(self, first: LoopConfig) -> None:
        self.first = self.holder = first
        self._added: list[Plugin] = []
        self._added_tools: list[Tool] = []
        self._left: dict[LoopConfig, Setup] = {}

    @property
    def has_handed_over(self) -> bool:
        return bool(self._left)

    def plugins(self) -> list[Plugin]:
        """The plugins in force."""
        if self.holder is self.first:
            return [*self.first.hooks.plugins, *self._added]
        return _distinct([*self._hosts(), *self.holder.hooks.plugins, *self._added])

    def every_plugin(self) -> list[Plugin]:
        """The plugins in force, and those that a handoff has set aside."""
        return _distinct([*self.plugins(), *(plugin for agent in self._left for plugin in agent.hooks.plugins)])

    def add(self, plugin: Plugin) -> tuple[Tool, ...]:
        """Keep a plugin for the rest of the run, and return its tools."""
        tools = as_tools(given) if (given := plugin.extra_tools()) else ()
        self._added.append(plugin)
        self._added_tools += tools
        return tools

    def forget_added(self) -> None:
        """Drop the added plugins, once the run is over."""
        self._added.clear()

    def hand_over(self, agent: LoopConfig, leaving: Setup) -> tuple[Setup | None, list[Tool]]:
        """Make `agent` the holder. Returns the setup that it left, if it has held the run before, and its tools."""
        self._left[self.holder], self.holder = leaving, agent
        earlier = self._left.get(agent)
        lent = [tool for host in self._hosts() for tool in self.first.plugin_tools.get(id(host), ())]
        tools = earlier.tools if earlier else (*lent, *agent.tools)
        return earlier, list({tool.name: tool for tool in (*self._added_tools, *tools)}.values())

    def _hosts(self) -> list[Plugin]:
        """Those of the first agent's plugins that stay in force."""
        own = self.first.hooks.plugins
        guests = () if self.holder is self.first else self.holder.hooks.plugins
        replaced = tuple(type(each) for each in guests if each.is_exclusive)
        return [plugin for plugin in own if not isinstance(plugin, replaced)]


def _distinct(plugins: Iterable[Plugin]) -> list[Plugin]:
    return list({id(plugin): plugin for plugin in plugins}.values())  # two plugins may be equal, as dataclasses are
