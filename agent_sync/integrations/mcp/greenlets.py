"""Under gevent our thread is a greenlet. Every other one would see its event loop as running, and Django would refuse
them all the database.
"""

from __future__ import annotations

import asyncio
import sys
from typing import Any
from weakref import WeakKeyDictionary

_loops: WeakKeyDictionary[Any, asyncio.AbstractEventLoop | None] = WeakKeyDictionary()


def hide_loop_from_other_greenlets() -> None:
    """Call it before this greenlet starts a loop. On a real thread it does nothing."""
    greenlet = sys.modules.get("greenlet")
    if greenlet is None or greenlet.getcurrent().parent is None:
        return
    _loops[greenlet.getcurrent()] = None
    if not isinstance(tracer := greenlet.gettrace(), _Switches):
        greenlet.settrace(_Switches(tracer))


class _Switches:
    def __init__(self, earlier_tracer: Any) -> None:
        self._earlier_tracer = earlier_tracer

    def __call__(self, event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if origin in _loops:
            _loops[origin] = asyncio._get_running_loop()
            asyncio._set_running_loop(None)
        if target in _loops:
            asyncio._set_running_loop(_loops[target])
        if self._earlier_tracer:
            self._earlier_tracer(event, greenlets)
