"""Runs as server-sent events, for any WSGI framework."""

from agent_sync.integrations.wsgi.body import SSEBody, SSEOptions, sse
from agent_sync.integrations.wsgi.disconnect import disconnect_token
from agent_sync.integrations.wsgi.drain import drain_on_sigterm

__all__ = ["SSEBody", "SSEOptions", "disconnect_token", "drain_on_sigterm", "sse"]
