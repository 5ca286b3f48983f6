"""Runs in Django: streaming views, conversations on the ORM, and tools that share a transaction."""

from agent_sync.errors import missing_extra

try:
    import django  # noqa: F401
except ImportError as error:
    raise missing_extra("django", "agent_sync.integrations.django") from error

from agent_sync.integrations.django.plugin import DatabasePlugin
from agent_sync.integrations.django.responses import disconnect_token, sse_response
from agent_sync.integrations.django.store import DjangoStore

__all__ = ["DatabasePlugin", "DjangoStore", "disconnect_token", "sse_response"]
