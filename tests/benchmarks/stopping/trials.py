"""Stops one client many times, in each phase."""

import random
from contextlib import ExitStack
from time import monotonic, sleep
from typing import NamedTuple

from tests.benchmarks.processes import Child, ChildError
from tests.benchmarks.stopping.caller import PATIENCE
from tests.benchmarks.stopping.phases import PHASES, RETRY_AFTER


class Trial(NamedTuple):
    """Times are seconds from the stop, or None if it did not happen within `PATIENCE`."""

    close: float | None
    control: float | None
    kept: bool
    raised: str | None
    retried: bool = False


def try_phases(client, way, phases, count):
    """The trials of each phase. The servers outlive the client, which may still be retrying."""
    with ExitStack() as servers, Child("stopping.caller", client, way) as caller:
        return {name: _try_phase(caller, PHASES[name], count, servers) for name in phases}


def _try_phase(caller, phase, count, servers):
    tried = []
    for _ in range(count):
        server = servers.enter_context(phase(caller.pid))
        tried.append((server, trial := _try_once(caller, server)))
        if trial.control is None or (trial.close is None and phase.has_connection):
            break
    if not phase.has_connection:
        sleep(RETRY_AFTER + 0.2)
    for server, _ in tried:
        server.over = True
    return [trial._replace(retried=server.retried) for server, trial in tried]


def _try_once(caller, server):
    caller.ask([server.url, server.proxy, server.prompt_chars])
    if not server.reached.wait(30):
        raise ChildError(f"it never reached the phase {type(server).__name__}")
    sleep(random.uniform(0.15, 0.25))  # anywhere in a poller's period, and in the gap between two deltas
    if server.closed.is_set():
        raise ChildError("it hung up before it was stopped")
    outcome = caller.ask()
    stopped_at = outcome.pop("stopped_at")
    closed = server.has_connection and server.closed.wait(stopped_at + PATIENCE - monotonic())
    return Trial(server.closed_at - stopped_at if closed else None, **outcome)
