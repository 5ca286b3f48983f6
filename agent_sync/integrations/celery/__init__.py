"""Runs on Celery workers, with the same stream and the same Stop. Celery queues; Redis Streams carry the events."""

from agent_sync.errors import missing_extra

try:
    import celery  # noqa: F401
    import redis  # noqa: F401
except ImportError as error:
    raise missing_extra("celery", "RemoteAgent") from error

from agent_sync.integrations.celery.channel import AlreadyResumedError, UnknownRunError
from agent_sync.integrations.celery.remote_agent import RemoteAgent
from agent_sync.integrations.celery.remote_conversation import RemoteConversation
from agent_sync.runlog.errors import RemoteError, RunLostError
from agent_sync.runlog.wire import RemoteEvent

__all__ = [
    "AlreadyResumedError",
    "RemoteAgent",
    "RemoteConversation",
    "RemoteError",
    "RemoteEvent",
    "RunLostError",
    "UnknownRunError",
]
