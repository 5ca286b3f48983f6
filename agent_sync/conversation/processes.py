"""Naming this process, so that another on the same machine can tell for certain that it has died."""

from __future__ import annotations

import os
from functools import cache
from hashlib import blake2b

from agent_sync.cancellation.workers import after_fork


@cache
def this_process() -> str:
    """The machine, the process's id and when it began. Outside Linux it is random, so only a lease's time tells."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            # Containers share a boot, but each numbers its own processes.
            machine = file.read(), os.uname().nodename, os.readlink("/proc/self/ns/pid")
        if os.readlink("/proc/self") == str(os.getpid()):
            return f"{blake2b(ascii(machine).encode(), digest_size=8).hexdigest()}-{os.getpid()}-{_stat('self')[1]}"
    except OSError:
        pass
    return f"{os.urandom(8).hex()}-0-0"


after_fork(this_process.cache_clear)


def has_died(process: str) -> bool:
    """True only if it is certain."""
    machine, pid, began = process.split("-")
    if not this_process().startswith(machine) or pid == "0":
        return False
    try:
        os.kill(int(pid), 0)  # signal 0 is not sent; this only asks whether the process exists
        state, started = _stat(pid)
    except ProcessLookupError:
        return True
    except OSError:  # it is another user's, or hidden
        return False
    return state in "ZX" or started != began


def _stat(pid: str) -> tuple[str, str]:
    """A process's state and the tick at which it began, which tells it from a later one with the same id."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
