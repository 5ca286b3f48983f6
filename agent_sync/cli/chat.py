"""The terminal chat."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from agent_sync._loop.streams import EventStream
from agent_sync.agent import Agent
from agent_sync.events import MessageUpdate, Retrying, ToolExecutionEnd
from agent_sync.messages import Message
from agent_sync.result import RunResult

# A model's text must not be able to drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160), *range(0xD800, 0xE000)} - {9, 10})


def chat(agent: Agent[Any]) -> int:
    """Answer each line of input until its end, or until Ctrl-C at the prompt."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` line editing
    print(f"{agent.model.provider}:{agent.model.name}. Ctrl-C stops an answer; Ctrl-D leaves.")
    history: list[Message] = []
    failed = False
    while True:
        try:
            prompt = input("\nyou> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return int(failed)
        if prompt.strip():
            result = show(agent.stream(prompt, history=history))
            failed = result.status == "error"
            if not failed or len(result.new_messages) > 1:  # a prompt that was refused would be refused with the next
                history = result.messages


def show(run: EventStream[Any]) -> RunResult[Any]:
    """Print a run as it goes. Ctrl-C stops it."""
    with suppress(KeyboardInterrupt), run:
        _write("agent> ")
        for event in run:
            if isinstance(event, MessageUpdate):
                _write(event.text)
            elif isinstance(event, ToolExecutionEnd):
                _write(f"[{event.call.name}({event.call.arguments}) -> {event.result.text}]\nagent> ")
            elif isinstance(event, Retrying):
                _write(f"[retry {event.attempt} in {event.delay:.1f} s] ")
    result = run.result()
    endings = {"completed": "", "cancelled": " [stopped]", "error": f" [error: {result.error}]"}
    _write(endings.get(result.status, f" [{result.status}: {result.limit}]") + "\n")
    return result


def _write(text: str) -> None:
    print(text.translate(_CONTROLS), end="", flush=True)
