"""The reader's side of a run in Redis: a thread that copies its log into this process, and always ends it."""

from __future__ import annotations

import json
import os
import threading
import weakref
from contextlib import suppress
from time import monotonic
from typing import Any

from redis import RedisError

from agent_sync._loop.log import DistantLog
from agent_sync.agent import Agent
from agent_sync.cancellation.workers import spawn
from agent_sync.integrations.celery.channel import Channel
from agent_sync.integrations.celery.job import Job
from agent_sync.runlog.ending import last_events
from agent_sync.runlog.errors import RunLostError, error_from_dict
from agent_sync.runlog.wire import Decoder


class RedisLog(DistantLog):
    """The log of a run, copied from Redis for as long as a stream or a token refers to it."""

    def __init__(self, channel: Channel, job: Job, agent: Agent[Any]) -> None:
        super().__init__(channel.run_id, agent.propagate)
        self._follower = _Follower(self, channel, job, agent)
        spawn(self._follower.follow)

    def cancel(self, reason: str) -> None:
        self._follower.stop = reason if self._follower.stop is None else self._follower.stop
        self._follower.try_to_tell()

    def stop_after_turn(self) -> None:
        self._follower.stops_after_turn = True
        self._follower.try_to_tell()

    def join(self, reader: object) -> None:
        is_first = not self.presence.readers
        super().join(reader)
        if is_first:
            spawn(self._follower.try_to_tell)

    def leave(self, reader: object, grace: float | None, reason: str) -> None:
        super().leave(reader, grace, reason)
        if grace is not None and self.result is None:
            spawn(self._follower.try_to_tell)


class _Follower:
    """It leaves once its log has been dropped, unless it has something left to tell the run."""

    def __init__(self, log: RedisLog, channel: Channel, job: Job, agent: Agent[Any]) -> None:
        self.stop: str | None = None
        self.stops_after_turn = False
        self._log, self._presence = weakref.ref(log), log.presence
        self._channel, self._job, self._decoder = channel, job, Decoder(job.transcript, agent)
        self._name, self._lock = os.urandom(8).hex(), threading.Lock()
        self._counted_at: float | None = None  # when Redis last heard that this process has readers
        self._seen = 0

    def follow(self) -> None:
        try:
            while self._take(self._channel.hub.patiently(self._read)):
                pass
        except Exception as error:
            self._end(error)

    def try_to_tell(self) -> None:
        with suppress(RedisError):  # `_read` tries again
            self._tell()

    def _tell(self) -> None:
        if self.stop is not None:
            self._channel.stop(self.stop)
        elif self.stops_after_turn:
            self._channel.stop_after_turn()
        with self._lock:
            is_reading, terms = bool(self._presence.readers), self._presence.terms
            is_counted = self._counted_at is not None
            is_stale = monotonic() > (self._counted_at or monotonic()) + self._channel.hub.timing.worker_timeout / 3
            if terms or is_stale or is_reading != is_counted:
                self._channel.report(self._name, is_reading, terms)
                self._counted_at = monotonic() if is_reading else None
                if self._presence.terms is terms:
                    self._presence.terms = None

    def _read(self) -> list[tuple[str, str]] | None:
        is_dropped = self._log() is None
        self._tell()
        return None if is_dropped else self._channel.read(self._seen)

    def _take(self, entries: list[tuple[str, str]] | None) -> bool:
        """Returns whether there may be more to do."""
        if (log := self._log()) is None:
            return entries is not None
        for kind, text in entries or ():
            self._seen += 1
            if kind == "event":
                log.append(self._decoder.load(text))
            elif kind == "error":
                self._end(error_from_dict(json.loads(text)))
            else:
                self._end(text if kind == "cancelled" else RunLostError.because(text))
        return log.result is None

    def _end(self, cause: str | Exception) -> None:
        if (log := self._log()) and log.result is None:
            for event in last_events(log.run_id, self._job.transcript(), log.events, cause):
                log.append(event)
