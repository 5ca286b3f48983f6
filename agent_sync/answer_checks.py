"""The plugins that every run has. Each asks the model again for an answer that is no answer."""

from __future__ import annotations

import re
from typing import Any

from agent_sync.decisions import AskAgain
from agent_sync.errors import EmptyAnswerError
from agent_sync.jsontext import decode_json
from agent_sync.messages import AssistantMessage, Message
from agent_sync.plugin import Plugin, Run

_WRAPPERS = (
    ("<tool_call>", "</tool_call>"),
    ("```json", "```"),
    ("```", "```"),
    ("[TOOL_CALLS]", ""),
    ("<|python_tag|>", ""),
)
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input"}
_CALL_SYNTAX = r"<function=([\w-]+)>.*</function>|([\w-]+)\((?:\s*(?:\w+\s*=|[{\"'\d]).*)?\)"


class EmptyAnswers(Plugin):
    """An empty answer is asked for again once. After that it fails a run that has not said or done anything."""

    hook_order = -100

    def after_model(self, run: Run, message: AssistantMessage) -> AskAgain | None:
        if not message.is_blank or message.stop_reason != "stop" or not message.model or run.is_last_turn:
            run.state.pop(self, None)
        elif not run.state.pop(self, False):
            run.state[self] = True
            return AskAgain("Your answer was empty. Answer the last message, in words or with a tool call.")
        elif not any(map(_is_work, run.new_messages)):
            raise EmptyAnswerError(
                f"{message.provider}:{message.model} gave an empty answer.", provider=message.provider
            )
        return None


def _is_work(message: Message) -> bool:
    if message.role == "tool":
        return message.status in ("finished", "unknown")
    return message.role == "assistant" and bool(message.text.strip())


class TextualToolCalls(Plugin):
    """Small models sometimes write a call out as their answer. Ask again, once in a run."""

    hook_order = -100

    def after_model(self, run: Run, message: AssistantMessage) -> AskAgain | None:
        if message.stop_reason != "stop" or not run.tools or not message.model or run.is_last_turn or self in run.state:
            return None
        name = _name_called_in(message.text)
        if name is None or not any(tool.name == name for tool in run.tools):
            return None
        run.state[self] = True
        return AskAgain(
            f"You wrote a call to {name} as text, so it did not run. Make a real tool call, or answer in words."
        )


ANSWER_CHECKS: tuple[Plugin, ...] = (EmptyAnswers(), TextualToolCalls())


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
