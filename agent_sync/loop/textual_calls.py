"""The one plugin that every run has."""

from __future__ import annotations

import re
from typing import Any

from agent_sync.decisions import AskAgain
from agent_sync.jsontext import decode_json
from agent_sync.loop.plugin import Plugin
from agent_sync.loop.run import Run
from agent_sync.messages import AssistantMessage

_WRAPPERS = (
    ("<tool_call>", "</tool_call>"),
    ("```json", "```"),
    ("```", "```"),
    ("[TOOL_CALLS]", ""),
    ("<|python_tag|>", ""),
)
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input"}
_CALL_SYNTAX = r"<function=([\w-]+)>.*</function>|([\w-]+)\((?:\s*(?:\w+\s*=|[{\"'\d]).*)?\)"


class TextualToolCalls(Plugin):
    """Small models sometimes write a call out as their answer. Ask again, once in a run."""

    def after_model(self, run: Run, message: AssistantMessage) -> AskAgain | None:
        if message.stop_reason != "stop" or not run.tools or run.last_turn() or self in run.state:
            return None
        name = _name_called_in(message.text)
        if name is None or not run.find_tool(name):
            return None
        run.state[self] = True
        return AskAgain(
            f"You wrote a call to {name} as text, so it did not run. Make a real tool call, or answer in words."
        )


def _name_called_in(text: str) -> str | None:
    text = text.strip()
    for opening, closing in _WRAPPERS:
        if text.startswith(opening):
            text = text.removeprefix(opening).removesuffix(closing).strip()
    if not text.startswith(("{", "[")):
        match = re.fullmatch(_CALL_SYNTAX, text, re.DOTALL) if text.endswith((")", ">")) else None
        return match and (match[1] or match[2])
    try:
        data: Any = decode_json(text)
        data = data[0] if isinstance(data, list) else data
        data = data["function"] if isinstance(data.get("function"), dict) else data
        return str(data["name"]) if data.keys() & _ARGUMENT_KEYS else None
    except (ValueError, LookupError, AttributeError):
        return None
