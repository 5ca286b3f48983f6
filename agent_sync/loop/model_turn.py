"""The model's half of a turn: what is sent, and what the consumer is given."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing

from agent_sync.chunks import Chunk, ReasoningDelta, RetryNotice, TextDelta, ToolCallDelta
from agent_sync.errors import AbortError, describe
from agent_sync.events import MessageUpdate, Retrying
from agent_sync.history.reading import read_messages
from agent_sync.history.repair import outgoing, repair
from agent_sync.loop.run import Run
from agent_sync.messages import AssistantMessage, Message
from agent_sync.providers.accumulator import Accumulator
from agent_sync.providers.call import ModelCall
from agent_sync.providers.model import ModelRequest


def prepare_request(run: Run, *, allow_tools: bool) -> ModelRequest:
    """What the model is asked in this turn."""
    messages = outgoing(shape_context(run, run.messages), run.limits.max_tool_result_chars) + run.feedback
    return ModelRequest(messages, run.instructions, run.tools, allow_tools, run.output_schema)


def shape_context(run: Run, messages: list[Message]) -> list[Message]:
    """Messages as the plugins want a model to see them."""
    for name in ("transform_context", "convert_to_llm"):
        for hook in run.hooks[name]:
            changed = run.ask(hook, (list, tuple), list(messages))
            if changed is not None:
                messages = run.call(read_messages, changed, f"{name}()")
            run.token.raise_if_cancelled()
    # A plugin may have cut between a call and its result, and resumed calls are answered out of order.
    return repair(messages) if messages is not run.messages or run.resumed else messages


def call_model(run: Run, request: ModelRequest) -> Generator[None, None, AssistantMessage | None]:
    """Stream one answer. Returns None if it failed and a plugin wants another turn."""
    model = run.model
    run.require_price(model)
    run.stage, run.call_status = "agent", request.status
    run.open_message("assistant")
    yield
    run.check("agent")

    answer = run.answer = Accumulator(model, request)
    call = ModelCall(model, request, run.token, collect=None if run.shows_deltas else answer.add)
    keep_text, emit = answer.texts.append, run.emit
    with closing(call.chunks(run)) as chunks:
        for chunk in chunks:
            if type(chunk) is TextDelta:
                keep_text(chunk.text)
                emit(MessageUpdate(chunk.text))
            elif chunk is not None:
                run.call(answer.add, chunk)
                _announce(run, chunk)
            yield
    if call.error is not None:
        _recover(run, answer, call.error)
        return None
    message = run.call(answer.whole)
    answer.is_spent = True
    run.spend(message.usage, message.provider, message.model)
    return message


def discard(run: Run, message: AssistantMessage) -> None:
    """End the open message without committing it."""
    if run.withholds_text:
        message = message.replace(text="", reasoning="", tool_calls=(), replay=None)
    run.answer = None
    run.close_message(message, committed=False)


def _announce(run: Run, chunk: Chunk) -> None:
    if isinstance(chunk, RetryNotice):
        run.emit(Retrying(chunk.attempt, chunk.delay, chunk.error_message))
    elif isinstance(chunk, ToolCallDelta):
        run.emit(MessageUpdate(arguments=chunk.arguments))
    elif isinstance(chunk, ReasoningDelta):
        run.emit(MessageUpdate(reasoning=chunk.reasoning))
    elif chunk.text:
        run.emit(MessageUpdate(chunk.text))


def _recover(run: Run, answer: Accumulator, error: BaseException) -> None:
    if not answer.has_output and not run.must_propagate(error):
        wishes = [run.call(hook, run, error) for hook in run.hooks["on_model_error"]]  # every hook hears of it
        if any(wishes):
            return discard(run, answer.cut("error", describe(error)))
    run.fail(error)
    raise AbortError("failed")
