"""Runs in Flask views."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from agent_sync._loop.streams import EventStream
from agent_sync.cancellation.token import CancellationToken
from agent_sync.errors import missing_extra
from agent_sync.integrations import wsgi

try:
    from flask import Response, request, stream_with_context
except ImportError as error:
    raise missing_extra("flask", "agent_sync.integrations.flask") from error

if TYPE_CHECKING:
    from typing_extensions import Unpack


def sse_response(stream: EventStream[Any] | None, **options: Unpack[wsgi.SSEOptions]) -> Response:
    """The run as server-sent events, with the options of `wsgi.sse`. Tools see this request's context.

    With None, which `chat.attach()` gives when no run is live, the answer is 204.
    """
    options.setdefault("environ", request.environ)
    body = wsgi.sse(stream, **options)
    response = Response(stream_with_context(body), body.status, headers=body.headers)
    response.call_on_close(body.close)  # Flask does not close a body that it never began, as for HEAD
    return response


def disconnect_token() -> CancellationToken:
    """A token that is cancelled when this request's client leaves, for a view that does not stream."""
    return wsgi.disconnect_token(request.environ)
