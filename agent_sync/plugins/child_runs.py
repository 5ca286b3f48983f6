"""A run inside another's step."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import Any

from agent_sync.loop.driver import drive, finish, raise_interruption
from agent_sync.loop.run import Run
from agent_sync.result import RunResult


def drive_child(child: Run, host: Run | None) -> Generator[None, None, RunResult[Any]]:
    """The child's steps. The heartbeat of a `host` on the same thread goes on while the child is silent."""
    with closing(drive(child)) as steps:
        try:
            for _ in steps:
                yield
                if host:
                    child.wake_at = host.wake_at
        except GeneratorExit:
            raise
        except BaseException as error:  # it landed between two steps
            child.interrupt(error)
        result = finish(child, steps)
    raise_interruption(child)
    return result
