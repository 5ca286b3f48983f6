"""One client doing one `Work`, in a process of its own. Each line on its input asks for a sample.

It imports next to nothing itself, since its start is measured.
"""

import json
import sys
import time

from tests.benchmarks import clients
from tests.benchmarks.work import Work

SAMPLE_SECONDS = 0.1
_CO_COROUTINE = 0x80


def prepare(client, url, work):
    """A function that does the work once, and checks every answer."""
    ask = clients.load(client).build(url, work)
    ask_all = (_on_tasks if ask.__code__.co_flags & _CO_COROUTINE else _on_threads)(ask, work.streams)
    expected = work.answer()

    def once():
        for answer in ask_all():
            if answer != expected:
                raise AssertionError(f"{client} gave a wrong answer: {answer[:200]!r}")

    return once


def _on_threads(ask, count):
    if count == 1:
        return lambda: [ask()]
    from concurrent.futures import ThreadPoolExecutor, as_completed

    pool = ThreadPoolExecutor(count)
    return lambda: (future.result() for future in as_completed([pool.submit(ask) for _ in range(count)]))


def _on_tasks(ask, count):
    import asyncio

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    if count == 1:
        return lambda: [loop.run_until_complete(ask())]
    return lambda: loop.run_until_complete(asyncio.gather(*(ask() for _ in range(count))))


def repeat(once, seconds):
    """Do the work until `seconds` have passed, and return how often."""
    count, until = 0, time.monotonic() + seconds
    while not count or time.monotonic() < until:
        once()
        count += 1
    return count


def _peak_bytes():
    """Not `ru_maxrss`, which on Linux starts at the parent's size."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))


def main(client, url, work):
    once = prepare(client, url, work)
    for _ in sys.stdin:
        began = 0 if work.cold else time.process_time()
        count = repeat(once, 0 if work.cold else SAMPLE_SECONDS)
        cpu = (time.process_time() - began) / count
        print(json.dumps({"cpu": cpu, "memory": _peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Work.load(sys.argv[3]))
