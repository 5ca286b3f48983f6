"""An agent whose runs happen on Celery workers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Generic

from celery import Celery

from agent_sync._loop.streams import EventStream
from agent_sync.agent import Agent, History
from agent_sync.cancellation.token import TokenLike
from agent_sync.checks import check_text
from agent_sync.conversation import Conversation
from agent_sync.decisions import Decision
from agent_sync.history.reading import Prompt, read_messages, read_prompt
from agent_sync.integrations.celery.channel import Hub, Timing
from agent_sync.integrations.celery.dispatch import Dispatcher
from agent_sync.integrations.celery.order import Order
from agent_sync.integrations.celery.remote_conversation import RemoteConversation
from agent_sync.integrations.celery.task import register
from agent_sync.result import OutputT
from agent_sync.stores.store import Store
from agent_sync.stores.transcript import check_id


class RemoteAgent(Generic[OutputT]):
    """Registers a Celery task for `agent`. Make it in a module that both the web processes and the workers import.

    A run ends with status "error" if its worker, or Redis, is silent for `worker_timeout` seconds, or if no worker
    takes it within `queue_timeout`. Its keys expire `ttl` after its end. That a checkpoint has been resumed is
    remembered for `resume_ttl`. `task_options` go to `app.task`, such as `queue` and `soft_time_limit`.
    `store` is where `conversation` keeps its transcripts.
    """

    def __init__(
        self,
        app: Celery,
        agent: Agent[OutputT],
        *,
        redis_url: str,
        store: Store | None = None,
        worker_timeout: float = 30,
        queue_timeout: float = 600,
        ttl: float = 3600,
        resume_ttl: float = 30 * 86400,
        task_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(app, Celery) or not isinstance(agent, Agent):
            raise TypeError(
                f"RemoteAgent takes a Celery app and an Agent, not {type(app).__name__} and {type(agent).__name__}."
            )
        hub = Hub(redis_url, agent.name, Timing(worker_timeout, queue_timeout, ttl, resume_ttl))
        self.agent, self._store = agent, store
        self.task = register(app, agent, store, hub, task_options or {})
        """The Celery task. The id of each call is the run's."""
        self._dispatcher = Dispatcher(agent, hub, self.task)

    def start(
        self,
        prompt: Prompt | None = None,
        *,
        history: History = None,
        context: Any = None,
        cancellation_token: TokenLike | None = None,
        timeout: float | None = None,
    ) -> EventStream[OutputT]:
        """Queue a run, as `Agent.start` begins one. `context` must be JSON, and `timeout` includes the wait."""
        order = Order(prompts=read_prompt(prompt), history=read_messages(history), context=context)
        return self._dispatcher.submit(order, cancellation_token, timeout)

    def resume(
        self,
        checkpoint: str,
        decisions: Mapping[str, Decision],
        *,
        context: Any = None,
        cancellation_token: TokenLike | None = None,
        timeout: float | None = None,
    ) -> EventStream[OutputT]:
        """Queue the rest of a paused run, under a new `run_id`. A second attempt raises `AlreadyResumedError`."""
        order = Order(checkpoint=checkpoint, decisions=decisions, context=context)
        return self._dispatcher.submit(order, cancellation_token, timeout)

    def attach(self, run_id: str) -> EventStream[OutputT]:
        """In any process, the run's stream from its first event. Raises `UnknownRunError`."""
        check_text("run_id", run_id)
        return self._dispatcher.attach(run_id)

    def conversation(self, id: str) -> RemoteConversation[OutputT]:
        """What takes the place of `Conversation(agent, store=store, id=id)`."""
        check_id(id)
        if self._store is None:
            raise ValueError("Workers must be able to save a conversation; pass store= to the RemoteAgent.")
        return RemoteConversation(self._dispatcher, id, partial(Conversation, self.agent, store=self._store, id=id))

    def __repr__(self) -> str:
        return f"<RemoteAgent {self.agent.name!r}>"
