"""One run's place in Redis. Nothing else in the package talks to Redis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from time import monotonic
from typing import Any, Literal, TypeVar

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random

from agent_sync.checks import check_seconds
from agent_sync.integrations.celery import scripts
from agent_sync.integrations.celery.errors import RunLostError, UnknownRunError
from agent_sync.jsontext import well_formed

T = TypeVar("T")
Ending = Literal["cancelled", "lost", "error"]

BATCH = 500  # entries in one command, so that no run holds Redis for long
AFTER_TURN = "\0after turn"  # the reason of a soft stop, which a later Stop replaces
_LONGEST_TICK = 2.5
_ANSWER_SECONDS = 2.0
_FOREVER = 10 * 365 * 86400.0

_CAUSES = {
    "silent": "its worker has not been heard from within worker_timeout",
    "unclaimed": "no worker took it within queue_timeout; check that one serves its queue and imports the RemoteAgent",
    "restarted": "Redis restarted while it was queued, so a worker may or may not have begun it",
    "forgotten": "Redis no longer has its events, after a restart, an eviction or their expiry",
    "unreachable": "Redis has not answered within worker_timeout",
    "unsent": "it could not be sent to the broker",
    "disowned": "it was ended without this worker",
}


def lost(cause: str) -> RunLostError:
    """The error for a named cause, or for one in words."""
    return RunLostError(f"The run was lost: {_CAUSES.get(cause, cause)}.")


@dataclass(frozen=True)
class Timing:
    """The spans, in seconds, that `RemoteAgent` documents."""

    worker_timeout: float
    queue_timeout: float
    ttl: float
    resume_ttl: float

    def __post_init__(self) -> None:
        for name, span in vars(self).items():
            check_seconds(name, span)
            if not span:
                raise ValueError(f"{name} must be more than 0 seconds, not {span!r}.")

    @property
    def tick(self) -> float:
        """The longest that a worker or a reader blocks before it looks at the run's state."""
        return min(self.worker_timeout / 4, _LONGEST_TICK)


class Hub:
    """The connections to the Redis that holds one agent's runs. It connects at first use, and again after a fork."""

    def __init__(self, url: str, name: str, timing: Timing) -> None:
        if not isinstance(url, str) or not url.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("redis_url must be text that begins with redis://, rediss:// or unix://.")
        self.prefix, self.timing = f"agent_sync:{name}", timing
        self.redis: Any = Redis.from_url(
            url,
            protocol=2,
            max_connections=2**31,  # each run blocks on one, so any cap would be a cap on runs
            socket_connect_timeout=_ANSWER_SECONDS,
            socket_timeout=timing.tick + _ANSWER_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        self.scripts = {name: self.redis.register_script(getattr(scripts, name)) for name in scripts.__all__}

    def patiently(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` until Redis answers. Raises `RunLostError` after `worker_timeout`."""
        began = monotonic()
        with suppress(RedisError):  # this is on the path of every delta, so tenacity waits for a failure
            return function(*args)
        retrying = Retrying(
            retry=retry_if_exception_type(RedisError),
            stop=stop_after_delay(began + self.timing.worker_timeout - monotonic()),
            wait=wait_random(0, self.timing.tick / 4),
            reraise=True,
        )
        try:
            return retrying(function, *args)
        except RedisError as error:
            raise lost("unreachable") from error

    def latest_run(self, conversation: str) -> Channel | None:
        """A conversation's newest run."""
        run_id = self.redis.get(f"{self.prefix}:latest:{conversation}")
        return None if run_id is None else Channel(self, run_id.decode(), conversation)

    def reserve(self, pause: str) -> bool:
        """Whether this is the first attempt to resume `pause`."""
        return bool(self.redis.set(f"{self.prefix}:resumed:{pause}", 1, nx=True, px=_ms(self.timing.resume_ttl)))

    def release(self, pause: str) -> None:
        """Undo `reserve`."""
        self.redis.delete(f"{self.prefix}:resumed:{pause}")


class Channel:
    """The steps of `scripts`, for one run."""

    def __init__(self, hub: Hub, run_id: str, conversation: str | None = None) -> None:
        self.hub, self.run_id = hub, run_id
        self._keys = [f"{hub.prefix}:{{{run_id}}}:{part}" for part in ("run", "events", "bell")]
        if conversation is not None:
            self._keys.append(f"{hub.prefix}:latest:{conversation}")
        self._patience = _ms(hub.timing.worker_timeout)

    def create(self, order: str, timeout: float | None, after: str | None) -> bool:
        """Record the run as queued. Returns False if its conversation has had another run `after` that one."""
        patience, limit = _ms(self.hub.timing.queue_timeout), "" if timeout is None else _ms(timeout)
        return bool(self._call("CREATE", order, patience, limit, self.run_id, after or ""))

    def is_live(self) -> bool:
        """Whether it is queued or running."""
        _, is_live = self._call("REVIEW") or (0, False)
        return bool(is_live)

    def order(self) -> bytes:
        """What the run was asked to do. Raises `UnknownRunError`."""
        order: bytes | None = self.hub.redis.hget(self._keys[0], "order")
        if order is None:
            raise UnknownRunError(
                f"This agent has no run {self.run_id[:64]!r}: the id is wrong, or the run has expired;"
                " use the run_id of a stream from start(), within ttl of its end."
            )
        return order

    def claim(self, worker: str) -> tuple[bytes, float | None] | None:
        """Take the run, and return its order and the seconds left of its timeout; None if it is not to be had."""
        taken = self._call("CLAIM", worker, self._patience)
        return taken and (taken[0], None if taken[1] is None else taken[1] / 1000)

    def append(self, worker: str, before: int, events: Sequence[str], last: bool) -> str | None:
        """Add `events` after the first `before`. Returns the reason of a Stop; raises if the run is not `worker`'s."""
        return _stop_reason(self._call("APPEND", worker, self._patience, before, int(last), *events))

    def renew(self, worker: str) -> str | None:
        """Wait for the bell or one tick, then say that `worker` is alive. It answers as `append` does."""
        self.hub.redis.blpop([self._keys[2]], self.hub.timing.tick)
        return _stop_reason(self._call("RENEW", worker, self._patience))

    def read(self, seen: int) -> list[tuple[str, str]]:
        """The kind and text of the entries after the first `seen`; none if a tick passes without any."""
        if found := self.hub.redis.xread({self._keys[1]: f"0-{seen}"}, BATCH, _ms(self.hub.timing.tick)):
            return [(kind.decode(), text.decode()) for _, entry in found[0][1] for kind, text in entry.items()]
        length, is_live = self._call("REVIEW") or (0, False)
        if length > seen or (length == seen and is_live):
            return []
        raise lost("forgotten")

    def stop(self, reason: str) -> None:
        """End a queued run, or tell the worker of a running one."""
        self._call("STOP", well_formed(reason))

    def stop_after_turn(self) -> None:
        """Tell the worker to make no further model call."""
        self.stop(AFTER_TURN)

    def abandon(self, kind: Ending, cause: str, *, only_queued: bool = False) -> bool:
        """End the run without its worker. Returns whether this call did so."""
        return bool(self._call("ABANDON", kind, well_formed(cause), int(only_queued)))

    def _call(self, script: str, *args: str | int) -> Any:
        return self.hub.scripts[script](self._keys, (_ms(self.hub.timing.ttl), *args))


def _stop_reason(answer: list[bytes | None] | None) -> str | None:
    if answer is None:
        raise lost("disowned")
    return None if answer[0] is None else answer[0].decode()


def _ms(seconds: float) -> int:
    return ceil(min(seconds, _FOREVER) * 1000)
