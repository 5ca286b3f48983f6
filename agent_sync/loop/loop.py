"""The loop: a generator that pauses wherever a consumer may want the events so far."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing

from agent_sync.decisions import AskAgain, Deny
from agent_sync.events import AgentStart, MessageUpdate
from agent_sync.loop.model_turn import call_model, discard, prepare_request
from agent_sync.loop.run import Run, Steps
from agent_sync.loop.tool_batch import ToolBatch
from agent_sync.messages import AssistantMessage, UserMessage

_DONE = object()


def run_loop(run: Run) -> Steps:
    """Take turns until the run has settled, or leave with `AbortError`. `end_run` follows either way."""
    _begin(run)
    yield
    run.check("loop", budgets=False)  # a budget never loses the prompt
    run.check("before_guardrails", budgets=False)
    run.screen([*run.prompts, *_answers(run)])
    run.open_turn()
    for prompt in run.prompts:
        run.commit(prompt)
    while (yield from _take_turn(run)):
        if not run.budget.has_turns():
            return run.settle("limited", limit="max_turns")
        run.check("loop")
        for hook in run.hooks["prepare_next_turn"]:
            run.call(hook, run)


def _begin(run: Run) -> None:
    run.stop_watching = run.token.on_cancellation_requested(lambda: None)  # a listener keeps flags polled
    if run.resumed:
        run.batch = ToolBatch(run, [each.call for each in run.resumed.values()])
    try:
        for hook in run.parent.hooks["child_start"] if run.parent else ():
            run.call(hook, run.parent, run)
    finally:
        run.emit(AgentStart(run.id))
    for hook in run.hooks["session_start"]:
        run.call(hook, run)


def _answers(run: Run) -> list[UserMessage]:
    """What a person typed in answer to `ctx.ask`."""
    decisions = (decision for each in run.resumed.values() for decision in each.decisions.values())
    return [UserMessage(text=decision) for decision in decisions if isinstance(decision, str)]


def _take_turn(run: Run) -> Generator[None, None, bool]:
    """One model call and its tools. Returns whether another turn must follow."""
    run.open_turn()
    yield
    message, limit = None, None
    if run.batch is None:  # a resumed run begins with the calls that were waiting
        run.check("before_agent")
        yield from _before_model(run)
        run.budget.turns += 1
        limit = run.last_turn() if run.tools else None
        message = yield from call_model(run, prepare_request(run, allow_tools=not limit))
        if message is not None:
            limit = "max_tokens" if message.stop_reason == "length" else limit
            message = _commit_answer(run, message, limit)
        yield

    if batch := run.batch:
        run.check("before_tools")
        yield from batch.steps()
        if batch.paused:
            _pause(run, batch)
            return False
        run.batch = None
    run.close_turn()
    yield
    if batch or message is None:
        return True
    if limit:
        run.settle("limited", limit=limit)
    elif not run.token.is_cancellation_requested and any(run.call(hook, run) for hook in run.hooks["before_end"]):
        return True
    run.settle("completed")
    return False


def _before_model(run: Run) -> Steps:
    for hook in run.hooks["before_model"]:
        if isinstance(steps := run.call(hook, run), Generator):
            with closing(steps):
                while run.call(next, steps, _DONE) is not _DONE:
                    yield


def _pause(run: Run, batch: ToolBatch) -> None:
    from agent_sync.loop.checkpoint import save_pause

    batch.wind_down(pausing=True)
    run.token.raise_if_cancelled()
    run.settle("paused", **run.call(save_pause, run))


def _commit_answer(run: Run, message: AssistantMessage, limit: str | None) -> AssistantMessage | None:
    """Pass the message by `after_model` and commit it. Returns None if the model is to be asked again."""
    if limit and message.tool_calls:
        message = message.replace(tool_calls=(), stop_reason="stop", replay=None)
    for hook in run.hooks["after_model"]:
        verdict = run.ask(hook, (AssistantMessage, AskAgain, Deny), message)
        if isinstance(verdict, AskAgain):
            run.feedback = [UserMessage(text=verdict.feedback.strip() or "Answer again.")]
            discard(run, message)
            return None
        if isinstance(verdict, Deny):
            run.stop("blocked", blocked=verdict)
            run.token.raise_if_cancelled()
        message = verdict or message
    run.feedback.clear()
    if limit and message.is_blank:
        discard(run, message)
        return message
    if run.withholds_text:
        run.token.raise_if_cancelled()
        if message.text:
            run.emit(MessageUpdate(message.text))
    message = run.call_ids.make_unique(message)
    run.answer = None
    run.commit(message)
    if message.tool_calls:
        run.batch = ToolBatch(run, message.tool_calls)
    return message
