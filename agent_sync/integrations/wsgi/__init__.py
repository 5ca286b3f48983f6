"""Runs as server-sent events, for any WSGI framework."""

from agent_sync.integrations.wsgi.body import SSEBody, SSEOptions, sse
from agent_sync.integrations.wsgi.disconnect import disconnect_token

__all__ = ["SSEBody", "SSEOptions", "disconnect_token", "sse"]
