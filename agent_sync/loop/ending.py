"""How a run ends: one function, for every entry point and every cause."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from agent_sync.events import AgentEnd, Cancelled
from agent_sync.history.mending import mend
from agent_sync.loop.model_turn import describe
from agent_sync.loop.run import Run
from agent_sync.messages import AssistantMessage, StopReason
from agent_sync.result import Cancellation, RunResult


def end_run(run: Run) -> RunResult[Any]:
    """Close all that is open, and announce the result. It may be called again after an interrupt."""
    if run.result is not None:
        return run.result
    if run.batch:
        run.batch.wind_down()
    status, details = run.outcome
    if status == "paused":
        from agent_sync.loop.checkpoint import save_pause

        details = save_pause(run)
    if status in ("cancelled", "error") or run.message_is_open:
        failure = _end_last_message(run, "error" if status == "error" else "aborted")
        details = details | {"failure": failure} if status in ("cancelled", "error") else details
    run.close_turn()
    if status == "cancelled":
        reason = run.token.reason or "cancelled"
        details = details | {"cancelled": Cancellation(run.stage, reason, datetime.now(timezone.utc))}
        run.emit(Cancelled(run.stage, reason))
    run.stop_watching()
    result: RunResult[Any] = RunResult(
        status=status,
        # An interrupt can land between any two statements, even between a call's commit and its batch.
        messages=mend(run.messages) if run.interruption else list(run.messages),
        new_messages=list(run.new_messages),
        usage=run.usage,
        run_id=run.id,
        extras=dict(run.extras),
        **details,
    )
    run.result, run.batch = result, None
    for hook in run.hooks["session_end"]:
        try:
            hook(run, result)
        except BaseException as error:
            run.fail(error)
    run.emit(AgentEnd(result))
    run.listeners.clear()  # they refer back to the run, which would then wait for the collector
    return result


def _end_last_message(run: Run, stop_reason: StopReason) -> AssistantMessage:
    """Commit the text of a cut call. With none to keep, announce a message that only says what happened."""
    cause = run.error or run.interruption
    error_message = describe(cause) if cause else run.token.reason
    answer, run.answer = run.answer, None
    source = answer.source if answer else run.model
    run.open_turn()
    if answer and not answer.is_spent:
        cut = answer.cut(stop_reason, error_message)
        run.spend(cut.usage, cut.provider, cut.model)
        if not cut.is_blank and not run.withholds_text:
            run.commit(cut)
            return cut
    synthetic = AssistantMessage.trusted(
        stop_reason=stop_reason,
        error_message=error_message,
        model=source.name,
        provider=source.provider,
        api=source.api,
    )
    run.close_message(synthetic, committed=False)
    return synthetic
