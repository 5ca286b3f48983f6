"""The threads that tend a process's live runs and readers between the steps of those runs.

For each store, one thread reads the heads of all that are being watched, in one query, twenty times a second. A few
others do whatever writing that calls for, so a slow write never delays a Stop. All of them leave once they are idle.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Protocol

from agent_sync.cancellation.inbox import Inbox
from agent_sync.cancellation.workers import IDLE_SECONDS, after_fork
from agent_sync.log import log
from agent_sync.stores.store import FullStore

TICK_SECONDS = 0.05
_PAUSE_AFTER_FAILURE = 0.25
_MOST_HELPERS = 4
_NAME = "agent_sync keeper"


class Watcher(Protocol):
    conversation_id: str

    def look(self, head: str | None) -> bool:
        """Take note of the head, which may be out of date, without any I/O. Returns whether there is `work`."""

    def work(self) -> None:
        """Called with the context variables of whoever called `watch`, and never twice at once."""


@dataclass(eq=False)
class _Watch:
    watcher: Watcher
    store: FullStore
    context: Context
    is_working: bool = False
    has_failed: bool = False


class _Keeper:
    def __init__(self, place: Hashable) -> None:
        self.watches: dict[Watcher, _Watch] = {}
        self._place = place
        self._jobs: Inbox[_Watch] = Inbox()
        self._helpers: list[None] = []

    def poll(self) -> None:
        idle_since, leave_thread = time.monotonic(), None
        while True:
            time.sleep(TICK_SECONDS)
            if self.watches:
                leave_thread = self._look() or leave_thread
                idle_since = time.monotonic()
            elif time.monotonic() > idle_since + IDLE_SECONDS:
                with _lock:
                    if not self.watches:
                        del _keepers[self._place]
                        break
        if leave_thread:
            leave_thread()

    def _look(self) -> Callable[[], None] | None:
        if not (watches := list(self.watches.copy().values())):
            return None
        store = watches[0].store
        try:
            heads = store.heads(list({each.watcher.conversation_id for each in watches}))
        except Exception:  # each watcher will now ask for itself, and report what it finds
            heads = {}
            _recover_from_failure(store)
        for each in watches:
            try:
                has_work = each.watcher.look(heads.get(each.watcher.conversation_id))
            except Exception:  # a damaged head, which `work` reports
                has_work = True
            if has_work and not each.is_working:
                each.is_working = True
                self._jobs.put(each)
        if self._jobs.items and len(self._helpers) < min(sum(each.is_working for each in watches), _MOST_HELPERS):
            with suppress(RuntimeError):  # no thread can be had now
                _start(self._help)
        return store.leave_thread

    def _help(self) -> None:
        self._helpers.append(None)
        store = None
        while each := self._jobs.get(time.monotonic() + IDLE_SECONDS):
            store = each.store
            try:
                each.context.run(each.watcher.work)
                each.has_failed = False
            except Exception:
                if not each.has_failed:
                    log.exception("The store of %r failed, and will be tried again", each.watcher.conversation_id)
                each.has_failed = True
                _recover_from_failure(store)
            each.is_working = False
        self._helpers.pop()
        if store:
            store.leave_thread()


def _recover_from_failure(store: FullStore) -> None:
    with suppress(Exception):
        store.leave_thread()  # its connection may be broken
    time.sleep(_PAUSE_AFTER_FAILURE)


def _start(job: Callable[[], None]) -> None:
    # These are not workers, on which Django's connection would be closed after every query.
    threading.Thread(target=job, name=_NAME, daemon=True).start()


def on_keeper() -> bool:
    """Whether this thread tends other runs too, and so must not call the application's code."""
    return threading.current_thread().name == _NAME


_keepers: dict[Hashable, _Keeper] = {}
_lock = threading.RLock()


def watch(store: FullStore, watcher: Watcher) -> None:
    """Show `watcher` its conversation's head at every tick, until `unwatch`."""
    place = store.place
    with _lock:
        if (keeper := _keepers.get(place)) is None:
            keeper = _Keeper(place)
            _start(keeper.poll)
            _keepers[place] = keeper
        keeper.watches.setdefault(watcher, _Watch(watcher, store, copy_context()))


def unwatch(store: FullStore, watcher: Watcher) -> None:
    if keeper := _keepers.get(store.place):
        keeper.watches.pop(watcher, None)


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _keepers.clear()


after_fork(_forget_the_parents)
