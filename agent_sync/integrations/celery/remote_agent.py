"""An agent whose runs happen on Celery workers."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic

from celery import Celery
from redis import RedisError

from agent_sync.agent import Agent, History
from agent_sync.cancellation.token import TokenLike
from agent_sync.decisions import Decision
from agent_sync.history.reading import Prompt, read_messages, read_prompt
from agent_sync.integrations.celery.channel import Channel, Hub, Timing
from agent_sync.integrations.celery.errors import AlreadyResumedError
from agent_sync.integrations.celery.follower import Follower
from agent_sync.integrations.celery.order import Order
from agent_sync.integrations.celery.task import register
from agent_sync.loop.run import Run
from agent_sync.loop.stream import EventStream
from agent_sync.plugins.output import TypedOutput
from agent_sync.result import OutputT, RunResult


class RemoteAgent(Generic[OutputT]):
    """Registers a Celery task for `agent`. Make it in a module that both the web processes and the workers import.

    A run ends with status "error" if its worker, or Redis, is silent for `worker_timeout` seconds, or if no worker
    takes it within `queue_timeout`. Its keys expire `ttl` after its end. That a checkpoint has been resumed is
    remembered for `resume_ttl`. `task_options` go to `app.task`, such as `queue` and `soft_time_limit`.
    """

    def __init__(
        self,
        app: Celery,
        agent: Agent[OutputT],
        *,
        redis_url: str,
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
        self.agent = agent
        self._hub = Hub(redis_url, agent.name, Timing(worker_timeout, queue_timeout, ttl, resume_ttl))
        # It checks arguments and ends lost runs here, where none of the agent's plugins may run.
        self._bare = Agent(agent.model, name=agent.name, instructions=agent.instructions, tools=agent.tools)
        self.task = register(app, agent, self._hub, self._run_on_worker, task_options or {})
        """The Celery task. The id of each call is the run's."""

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
        prompts = read_prompt(prompt) if prompt not in ([], ()) else []
        order = Order(prompts=prompts, history=read_messages(history), context=context)
        return self._queue(order, cancellation_token, timeout)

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
        return self._queue(order, cancellation_token, timeout)

    def attach(self, run_id: str) -> EventStream[OutputT]:
        """In any process, the run's stream from its first event. Raises `UnknownRunError`."""
        if not isinstance(run_id, str):
            raise TypeError(f"run_id must be the text of a stream's run_id, not {type(run_id).__name__}.")
        channel = Channel(self._hub, run_id)
        run = Order.load(channel.order()).to_run(self._bare)
        run.id = run_id
        return Follower(channel, run, self._restore).start()

    def __repr__(self) -> str:
        return f"<RemoteAgent {self.agent.name!r}>"

    def _queue(self, order: Order, token: TokenLike | None, timeout: float | None) -> EventStream[OutputT]:
        run = order.to_run(self._bare, cancellation_token=token, timeout=timeout)
        text, channel = order.dump(), Channel(self._hub, run.id)
        pause = order.checkpoint and _fingerprint(order.checkpoint)
        channel.create(text, timeout)
        if run.token.poll():
            channel.stop(run.token.reason or "cancelled")
        elif pause and not self._hub.reserve(pause):
            raise AlreadyResumedError("This checkpoint has been resumed; attach() to the run that resume() returned.")
        else:
            try:
                self.task.apply_async((run.id,), task_id=run.id, serializer="json")
            except BaseException:
                # The message may have gone out all the same; only a run that is now closed to it frees its pause.
                with suppress(RedisError):
                    if channel.abandon("lost", "it could not be queued", only_queued=True) and pause:
                        self._hub.release(pause)
                raise
        watch = token is not None or timeout is not None or run.parent is not None
        return Follower(channel, run, self._restore).start(run.token if watch else None)

    def _run_on_worker(self, order: Order, timeout: float | None) -> Run:
        return order.to_run(self.agent, timeout=timeout)

    def _restore(self, result: RunResult[Any]) -> None:
        """Give back their types to the extras, which crossed as plain data."""
        for plugin in self.agent.config.plugins:
            if isinstance(plugin, TypedOutput) and result.status == "completed" and "output" in result.extras:
                result.extras["output"] = plugin.parse(result.content)


def _fingerprint(checkpoint: str) -> str:
    """The same for a checkpoint that a database or a browser has reformatted."""
    return hashlib.sha256(json.dumps(json.loads(checkpoint), sort_keys=True).encode()).hexdigest()
