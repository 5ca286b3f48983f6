"""Blocking waits for asyncio code. Each happens on a worker, and cancelling the task stops the work behind it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.workers import spawn

T = TypeVar("T")

_END: Any = object()


class Helper:
    """One worker that makes a task's blocking calls in order. A generator must stay on one thread."""

    def __init__(self) -> None:
        self._jobs: Inbox[tuple[Callable[[], Any], Future[Any]] | None] = Inbox()
        spawn(self._serve)

    async def call(self, function: Callable[[], T]) -> T:
        """Make the call. If the task is cancelled, the call is still made, and its outcome is dropped."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((function, future))
        return await asyncio.wrap_future(future)

    def leave(self, last: Callable[[], object] = lambda: None) -> None:
        """Let the worker go, after a last call that nobody waits for."""
        self._jobs.put((last, Future()))
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            function, future = job
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


async def wait_for(function: Callable[[], T], cancel: Callable[[], object]) -> T:
    """The value of a blocking function. `cancel` must make it return."""
    helper = Helper()
    try:
        return await helper.call(function)
    except asyncio.CancelledError:
        cancel()
        raise
    finally:
        helper.leave()


async def iterate(items: Iterator[T], cancel: Callable[[], object]) -> AsyncGenerator[T, None]:
    """The items of a blocking iterator, each read only when it is asked for. `cancel` must make it end."""
    helper, task = Helper(), asyncio.current_task()
    assert task

    def follow(task: asyncio.Task[Any]) -> None:  # a cancel that lands in the loop's body never passes through here
        if task.cancelled():
            cancel()

    task.add_done_callback(follow)
    try:
        while (item := await helper.call(lambda: next(items, _END))) is not _END:
            yield item
    except asyncio.CancelledError:
        cancel()
        raise
    finally:
        if not getattr(task, "cancelling", int)():
            task.remove_done_callback(follow)
        helper.leave(getattr(items, "close", lambda: None))
