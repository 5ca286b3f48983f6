"""How a run ends: one function, for every entry point and every cause."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from agent_sync.errors import describe
from agent_sync.events import AgentEnd, Cancelled
from agent_sync.history.repair import repair
from agent_sync.loop.run import Run
from agent_sync.messages import AssistantMessage, Message, StopReason
from agent_sync.result import Cancellation, RunResult


def end_run(run: Run) -> RunResult[Any]:
    """Close all that is open, and announce the result. It may be called again after an interrupt."""
    if run.result is not None:
        return run.result
    result = _conclude(run)
    try:
        for hook in run.hooks["save_result"]:
            hook(run, result)
    except BaseException as error:
        if run.must_propagate(error):
            raise
        run.overrule(error)
        result = _conclude(run)
    return _announce(run, result)


def give_up(run: Run, error: BaseException) -> RunResult[Any]:
    """The last resort, for a run whose state is too damaged to conclude: it still ends."""
    messages = repair(message for message in run.messages if isinstance(message, Message))
    return _announce(run, RunResult(status="error", error=error, messages=messages, new_messages=run.new_messages))


def _announce(run: Run, result: RunResult[Any]) -> RunResult[Any]:
    run.result, run.batch = result, None
    run.stop_watching()
    if result.cancelled:
        run.emit(Cancelled(result.cancelled.stage, result.cancelled.reason))
    for hook in run.hooks["session_end"]:
        try:
            hook(run, result)
        except BaseException as error:
            run.fail(error)
    run.emit(AgentEnd(result))
    run.listeners.clear()  # they refer back to the run, which would then wait for the collector
    return result


def _conclude(run: Run) -> RunResult[Any]:
    if run.batch:
        run.batch.wind_down()
    status, details = run.outcome
    if status in ("cancelled", "error"):
        stop_reason: StopReason = "error" if status == "error" else "aborted"
        if run.failure is None or run.failure.stop_reason != stop_reason:
            run.failure = _end_last_message(run, stop_reason)
        details = details | {"failure": run.failure}
    elif run.message_is_open:
        _end_last_message(run, "aborted")
    run.close_turn()
    if status == "cancelled":
        details["cancelled"] = Cancellation(run.stage, run.token.reason or "cancelled", datetime.now(timezone.utc))
    return RunResult(
        status=status,
        # An interrupt can land between a call's commit and its batch, and resumed calls are answered out of order.
        messages=repair(run.messages) if run.interruption or run.resumed else list(run.messages),
        new_messages=list(run.new_messages),
        usage=run.usage,
        run_id=run.id,
        extras=dict(run.extras),
        **details,
    )


def _end_last_message(run: Run, stop_reason: StopReason) -> AssistantMessage:
    """Commit the text of a cut call. With none to keep, announce a message that only says what happened."""
    cause = run.error or run.interruption
    error_message = describe(cause) if cause else run.token.reason
    answer, run.answer = run.answer, None
    source = answer.source if answer else run.model
    run.open_turn()
    # A whole answer that a hook crashed on or denied is not kept; one whose hook was only cancelled is.
    if answer and not (answer.is_spent and (cause or run.outcome[0] != "cancelled")):
        cut = answer.cut(stop_reason, error_message)
        if not answer.is_spent:
            run.spend(cut.usage, cut.provider, cut.model)
        if not cut.is_blank and not run.withholds_text:
            run.commit(cut)
            return cut
    synthetic = AssistantMessage(
        stop_reason=stop_reason,
        error_message=error_message,
        model=source.name,
        provider=source.provider,
        api=source.api,
    )
    run.close_message(synthetic, committed=False)
    return synthetic
