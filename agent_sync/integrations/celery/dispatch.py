"""From an order to its stream: the run is recorded in Redis, then sent to Celery, then followed."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from typing import Any, NoReturn

from redis import RedisError

from agent_sync._loop.streams import EventStream
from agent_sync.agent import Agent
from agent_sync.cancellation.token import TokenLike
from agent_sync.config import is_function
from agent_sync.errors import ConversationBusyError
from agent_sync.integrations.celery.channel import Channel, Hub
from agent_sync.integrations.celery.errors import AlreadyResumedError
from agent_sync.integrations.celery.follower import Follower
from agent_sync.integrations.celery.order import Order

BUSY = "The conversation is running; attach() to it, cancel() it, or wait_for_idle()."


class _OnWorker:
    """Stands for a model that only the worker can choose."""

    name = provider = api = ""

    def stream(self, request: object, token: object) -> NoReturn:
        raise NotImplementedError("This model is on the worker.")


class Dispatcher:
    """What `RemoteAgent` and `RemoteConversation` share."""

    def __init__(self, agent: Agent[Any], hub: Hub, task: Any) -> None:
        self.agent, self.hub, self._task = agent, hub, task
        # It checks arguments and ends lost runs here, where none of the agent's plugins may run.
        self._bare = Agent(_OnWorker() if is_function(agent.model) else agent.model, name=agent.name, tools=agent.tools)

    def submit(
        self, order: Order, token: TokenLike | None, timeout: float | None, after: str | None = None
    ) -> EventStream[Any]:
        """Queue a run. One in a conversation must come straight `after` the run with that id."""
        run = order.to_run(self._bare, cancellation_token=token, timeout=timeout)
        text, channel = order.dump(), Channel(self.hub, run.id, order.conversation)
        # A conversation's pause is used up in its store instead, by the worker.
        pause = _fingerprint(order.checkpoint) if order.checkpoint and order.conversation is None else None
        if pause and not self.hub.reserve(pause):
            raise AlreadyResumedError("This checkpoint has been resumed; attach() to the run that resume() returned.")
        is_recorded = False
        try:
            if not (is_recorded := channel.create(text, timeout, after)):
                raise ConversationBusyError(BUSY)
            if run.token.poll():
                channel.stop(run.token.reason or "cancelled")
            else:
                self._task.apply_async((run.id,), task_id=run.id, serializer="json")
        except BaseException:
            # The message may have gone out all the same, so the pause is freed only once no worker can take the run.
            with suppress(RedisError):
                if (channel.abandon("lost", "unsent", only_queued=True) or not is_recorded) and pause:
                    self.hub.release(pause)
            raise
        can_be_stopped = token is not None or timeout is not None or run.parent is not None
        return Follower(channel, run, self.agent).start(run.token if can_be_stopped else None)

    def attach(self, run_id: str) -> EventStream[Any]:
        """Follow a run that any process queued."""
        order = Order.load(Channel(self.hub, run_id).order())
        run = order.to_run(self._bare)
        run.id = run_id
        return Follower(Channel(self.hub, run_id, order.conversation), run, self.agent).start()


def _fingerprint(checkpoint: str) -> str:
    """The same for a checkpoint that a database or a browser has reformatted."""
    return hashlib.sha256(json.dumps(json.loads(checkpoint), sort_keys=True).encode()).hexdigest()
