"""The Celery task that runs an order, and what Celery's own signals mean for its run."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery, signals
from celery.exceptions import SoftTimeLimitExceeded

from agent_sync.agent import Agent
from agent_sync.conversation import Conversation
from agent_sync.errors import describe
from agent_sync.integrations.celery.channel import Channel, Hub
from agent_sync.integrations.celery.errors import error_to_dict
from agent_sync.integrations.celery.order import Order
from agent_sync.integrations.celery.publisher import Publisher
from agent_sync.log import log
from agent_sync.stores.store import Store

_agents: WeakKeyDictionary[Celery, dict[str, Agent[Any]]] = WeakKeyDictionary()


def register(app: Celery, agent: Agent[Any], store: Store | None, hub: Hub, options: Mapping[str, Any]) -> Any:
    """The task. Its one argument is the run's id, which is also its own."""
    options = {"name": f"agent_sync.{agent.name}", "ignore_result": True, **options}
    # Celery would keep the first task of that name without a word, and so run the wrong agent.
    if _agents.setdefault(app, {}).setdefault(options["name"], agent) is not agent:
        raise ValueError(f"This Celery app already runs an agent called {agent.name!r}; give each Agent its own name=.")

    def run_agent(run_id: str) -> None:
        _work(agent, store, Channel(hub, run_id))

    return app.task(run_agent, **options, shared=False, agent_sync_hub=hub)


def _work(agent: Agent[Any], store: Store | None, channel: Channel) -> None:
    worker = os.urandom(8).hex()
    # Only one delivery wins the claim, and it is never given back: that is why no tool runs twice.
    if (claimed := channel.hub.patiently(channel.claim, worker)) is None:
        return log.info("Run %s is skipped: it has ended, or another worker took it", channel.run_id)
    text, timeout = claimed
    try:
        order = Order.load(text)
        if order.conversation is None:
            run = order.to_run(agent, timeout=timeout)
        else:
            run = order.to_stored_run(Conversation(agent, store=store, id=order.conversation), timeout)
    except Exception as error:
        channel.abandon("error", json.dumps(error_to_dict(error)))
        raise
    run.propagate += (SoftTimeLimitExceeded,)
    Publisher(Channel(channel.hub, channel.run_id, order.conversation), worker, run).run()
    if run.interruption is not None:
        raise run.interruption


# These only end a stream sooner than its timeouts would. Celery logs a handler that raises, and goes on.


def _on_failure(sender: Any, task_id: str, exception: BaseException, **_: Any) -> None:
    if hub := getattr(sender, "agent_sync_hub", None):
        cause = f"its task failed with {type(exception).__name__} ({describe(exception).rstrip('.')})"
        Channel(hub, task_id).abandon("lost", cause)


def _on_revoked(sender: Any, request: Any, terminated: bool, expired: bool, **_: Any) -> None:
    if hub := getattr(sender, "agent_sync_hub", None):
        # A second delivery may expire while the first is running well.
        reason = "expired" if expired else "revoked"
        Channel(hub, request.id).abandon("cancelled", reason, only_queued=not terminated)


signals.task_failure.connect(_on_failure)
signals.task_revoked.connect(_on_revoked)
