"""Steps the loop, and sees to it that the run ends whatever raises."""

from __future__ import annotations

from typing import Any

from agent_sync.errors import AbortError
from agent_sync.loop.ending import end_run, give_up
from agent_sync.loop.loop import run_loop
from agent_sync.loop.run import Run, Steps
from agent_sync.result import RunResult

_MOST_INTERRUPTS = 10  # while ending; more than that is a fault that will not pass


def drive(run: Run) -> Steps:
    """The whole run, as steps. When they are exhausted, `run.result` is set."""
    try:
        yield from run_loop(run)
    except GeneratorExit:  # abandoned, perhaps on a foreign thread: hang up, and run nobody's code
        run.token.cancel("closed")
        raise
    except BaseException as error:
        if not (isinstance(error, AbortError) and run.token.is_cancellation_requested):
            run.interrupt(error)
    _end(run)


def finish(run: Run, steps: Steps) -> RunResult[Any]:
    """Take the remaining steps on this thread."""
    for _ in range(_MOST_INTERRUPTS):
        try:
            for _step in steps:
                pass
            break
        except BaseException as error:  # it landed between two steps
            run.interrupt(error)
    return _end(run)


def _end(run: Run) -> RunResult[Any]:
    for _ in range(_MOST_INTERRUPTS):
        try:
            return end_run(run)
        except BaseException as error:
            run.interrupt(error)
    return run.result or give_up(run, run.interruption or RuntimeError("The run could not be ended."))


def raise_interruption(run: Run) -> None:
    """Let an interrupt go on to the caller, once, with the result attached."""
    error, run.interruption = run.interruption, None
    if error is not None:
        vars(error)["agent_result"] = run.result
        raise error


def invoke(run: Run) -> RunResult[Any]:
    """Run to the end on this thread. A failure raises `RunError`."""
    result = finish(run, drive(run))
    raise_interruption(run)
    result.raise_if_failed()
    return result
