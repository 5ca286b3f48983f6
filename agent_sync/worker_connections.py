"""Django opens a database connection for each thread, and closes only those of threads that serve requests."""

from __future__ import annotations

import sys

from agent_sync.cancellation.workers import on_worker


def close_worker_connections() -> None:
    """On one of our workers, close the connections that Django opened. Any other thread keeps its own."""
    if "django.db" not in sys.modules or not on_worker():
        return
    from django.conf import settings
    from django.db import connections

    for connection in connections.all(initialized_only=True) if settings.configured else ():
        if not connection.in_atomic_block:  # the code that began the transaction is still running
            connection.close()
