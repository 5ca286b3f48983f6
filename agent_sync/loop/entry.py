"""From a caller's arguments to a `Run`. Whatever is wrong with them is raised here, before anything starts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypedDict

from agent_sync.cancellation.token import TokenLike
from agent_sync.checks import check_function
from agent_sync.events import (
    Cancelled,
    Event,
    MessageUpdate,
    Progress,
    Retrying,
    ToolExecutionStart,
    ToolExecutionUpdate,
)
from agent_sync.history.reading import MessageLike, Prompt, read_messages, read_prompt
from agent_sync.history.repair import without_unfinished_answer
from agent_sync.loop.background_stream import start
from agent_sync.loop.config import LoopConfig
from agent_sync.loop.emitter import needs_no_deltas
from agent_sync.loop.run import Run
from agent_sync.loop.stream import EventStream
from agent_sync.messages import Message


class RunOptions(TypedDict, total=False):
    """The keywords that every way to run takes."""

    context: Any
    """Yours, for tools as `ctx.context` and plugins as `run.context`."""
    cancellation_token: TokenLike | None
    timeout: float | None
    """A hard deadline in seconds: it hangs up like a cancel."""
    on_stream: Callable[[MessageUpdate], object] | None
    """Gets each piece of text, as `chunk.text`."""
    on_event: Callable[[Event], object] | None
    on_progress: Callable[[Progress], object] | None


def new_run(
    config: LoopConfig, prompt: Prompt | None, history: Iterable[MessageLike] | None, options: RunOptions
) -> Run:
    """A run that answers `prompt` or, with none, continues `history`."""
    prompts, messages = read_prompt(prompt), read_messages(history)
    if not prompts:
        messages = without_unfinished_answer(messages)
    elif any(m.role == "tool" or (m.role == "assistant" and m.tool_calls) for m in prompts):
        raise ValueError("A prompt cannot hold tool calls or results; pass those as history.")
    return run_on(config, prompts, messages, options)


def run_on(config: LoopConfig, prompts: list[Message], history: list[Message], options: RunOptions) -> Run:
    """A run on messages that have been read."""
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"{min(unknown)} is not an option of a run; use {', '.join(RunOptions.__annotations__)}.")
    run = Run(
        config,
        prompts,
        history,
        context=options.get("context"),
        cancellation_token=options.get("cancellation_token"),
        timeout=options.get("timeout"),
    )
    for name, adapt in (("on_event", None), ("on_stream", _pass_text), ("on_progress", _pass_progress)):
        callback: Any = options.get(name)
        if callback is not None:
            check_function(name, callback)
            run.listeners.append(partial(adapt, callback) if adapt else callback)
    return run


def _pass_text(callback: Callable[[Any], object], event: Event) -> None:
    if type(event) is MessageUpdate and event.text:
        callback(event)


@needs_no_deltas
def _pass_progress(callback: Callable[[Any], object], event: Event) -> None:
    match event:
        case Retrying(attempt, delay):
            callback(Progress("agent", f"Retrying in {delay:.1f} s", {"attempt": attempt, "delay": delay}))
        case ToolExecutionStart(call):
            callback(Progress("tools", f"Running {call.name}", {"tool": call.name}))
        case ToolExecutionUpdate(_, message, detail):
            callback(Progress("tools", message, detail))
        case Cancelled(stage, reason):
            callback(Progress(stage, "Cancelled", {"reason": reason}))


def agent_loop(
    prompts: Iterable[MessageLike],
    history: Iterable[MessageLike] | None,
    config: LoopConfig,
    cancellation_token: TokenLike | None = None,
) -> EventStream[str]:
    """What lies beneath `Agent.start`: answer `prompts` on a worker."""
    if not isinstance(config, LoopConfig):
        raise TypeError(f"config must be a LoopConfig, not {type(config).__name__}.")
    return start(
        new_run(config, read_messages(prompts, "prompts"), history, {"cancellation_token": cancellation_token})
    )


def agent_loop_continue(
    history: Iterable[MessageLike], config: LoopConfig, cancellation_token: TokenLike | None = None
) -> EventStream[str]:
    """As `agent_loop`, with no prompt: an unfinished last answer is dropped and generated again."""
    return agent_loop([], history, config, cancellation_token)
