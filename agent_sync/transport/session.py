"""A `requests.Session` for tools, which a cancel hangs up."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import requests

from agent_sync.cancellation.token import CancellationToken, TokenLike
from agent_sync.errors import is_interrupt, mark_interrupt
from agent_sync.transport.adapter import HangUpAdapter
from agent_sync.transport.line import Line


def cancellable_session(token: TokenLike) -> requests.Session:
    """A session whose requests are hung up, and raise `AbortError`, when `token` is cancelled."""
    session = requests.Session()
    adapter = _SessionAdapter(CancellationToken(token))
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session


@contextmanager
def _closing_on_failure(line: Line) -> Iterator[None]:
    """A hang-up looks like any network fault, or even a clean end, so the token is asked."""
    try:
        yield
        line.token.raise_if_cancelled()
    except GeneratorExit:  # the rest of the body may still be read
        raise
    except BaseException as error:
        line.close()
        if _came_while_waiting(error):
            mark_interrupt(error)
        if not is_interrupt(error):
            line.token.raise_if_cancelled()
        raise


def _came_while_waiting(error: BaseException) -> bool:
    """A socket raises only these two kinds, so any other that comes out of one is a signal handler's."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return not isinstance(error, (OSError, ValueError)) and not modules.isdisjoint({"socket", "ssl"})


class _Response(requests.Response):
    line: Line | None = None  # None in an unpickled copy

    def iter_content(self, *args: Any, **options: Any) -> Iterator[Any]:
        pieces = super().iter_content(*args, **options)
        return pieces if self.line is None else self._guard(pieces, self.line)

    def _guard(self, pieces: Iterator[Any], line: Line) -> Iterator[Any]:
        with _closing_on_failure(line):
            yield from pieces
        self.line = None
        line.close()

    def close(self) -> None:
        super().close()
        if self.line:
            self.line.close()


class _SessionAdapter(HangUpAdapter):
    def __init__(self, token: CancellationToken) -> None:
        super().__init__()
        self._token = token
        self._responses: weakref.WeakSet[_Response] = weakref.WeakSet()

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        self._token.raise_if_cancelled()
        line = Line(self._token)
        response = _Response()
        weakref.finalize(response, line.close).atexit = False
        with _closing_on_failure(line):
            vars(response).update(vars(self.send_on(line, request, **options)), line=line)
        self._responses.add(response)
        return response

    def close(self) -> None:
        for response in list(self._responses):
            response.close()
        super().close()
