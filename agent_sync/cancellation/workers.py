"""Reused daemon threads, and how a caller waits for them. An executor would hold the exit for a stuck job."""

from __future__ import annotations

import contextvars
import logging
import os
import queue
import threading
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import TypeVar

T = TypeVar("T")
_Job = tuple[contextvars.Context, Callable[[], object]]

IDLE_SECONDS = 2.0
_SIGNAL_SLICE = 0.1
_LONGEST_WAIT = 3600.0

log = logging.getLogger("agent_sync")
_idle: dict[queue.SimpleQueue[_Job], bool] = {}


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in each forked child, which has its parent's state but none of its threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


after_fork(_idle.clear)


def spawn(job: Callable[[], object]) -> None:
    """Run `job` on a worker, with a copy of the caller's context variables."""
    work = (contextvars.copy_context(), job)
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = queue.SimpleQueue()  # looked up now, so that gevent's patch applies
        inbox.put(work)
        threading.Thread(target=_serve, args=(inbox,), name="agent_sync worker", daemon=True).start()
    else:
        inbox.put(work)


def _serve(inbox: queue.SimpleQueue[_Job]) -> None:
    while True:
        try:
            context, job = inbox.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            if _idle.pop(inbox, False):  # otherwise `spawn` has claimed this worker, and a job is on its way
                return
            continue
        try:
            context.run(job)
        except BaseException:
            log.exception("A background job failed")
        del context, job
        _idle[inbox] = True


def receive(inbox: queue.SimpleQueue[T], until: float = inf) -> T | None:
    """The next item, or None once the monotonic clock reaches `until`."""
    # A signal that lands just before a wait is handled only after it, so the main thread waits in slices.
    longest = _SIGNAL_SLICE if threading.get_ident() == threading.main_thread().ident else _LONGEST_WAIT
    try:
        while True:
            left = until - monotonic()
            try:
                return inbox.get(True, longest if left > longest else max(left, 0))
            except queue.Empty:
                if left <= longest:
                    return None
    except BaseException as error:
        mark_interrupt(error)
        raise


def mark_interrupt(error: BaseException) -> None:
    """Note that `error` came from outside, so that no run above this one takes it for a tool's failure."""
    vars(error).setdefault("agent_result", None)


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` must reach the caller unchanged."""
    return not isinstance(error, Exception) or "agent_result" in vars(error)
