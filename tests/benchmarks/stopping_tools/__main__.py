"""What Stop does to a tool that is blocked in ordinary code: `python -m tests.benchmarks.stopping_tools`.

It needs Linux, PostgreSQL and Redis.

Method
- Each SDK runs in a process of its own, with the same plain function as its tool; ours has `interruptible=True`. The
  other end, which this process runs or watches, never answers. At a random moment 50 to 100 ms after it is busy,
  another thread stops the run in the SDK's own way (see caller.py). No trial is discarded as a warm-up.
- "Control" is when the call that ran the agent has returned or raised.
- "Other end" is when the HTTP server sees the close, Redis has no blocked client (by polling), PostgreSQL has released
  the query's lock, or the command's grandchild has died. We wait one second for each.
"""

import argparse
import contextlib
import inspect
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from statistics import median

from agent_sync.testing import ScriptedServer, call
from tests.benchmarks.clients import OURS
from tests.benchmarks.processes import Child
from tests.benchmarks.report import heading, line, number, setting
from tests.benchmarks.stopping_tools import ends
from tests.benchmarks.stopping_tools.caller import WAYS
from tests.benchmarks.stopping_tools.work import WORK
from tests.postgres import postgres_server
from tests.redis_server import RedisServer


def trial(child, url, work, make_end):
    """Seconds until control, and until the other end has stopped."""
    with make_end() as end, ThreadPoolExecutor(1) as watcher:
        child.ask({"url": url, "work": work, "address": end.address})
        end.wait_until_busy()
        time.sleep(random.uniform(0.05, 0.1))
        watching = watcher.submit(lambda: time.monotonic() if end.has_stopped() else inf)
        time.sleep(0.002)
        times = child.ask("stop")
        return (times["control_at"] or inf) - times["stopped_at"], watching.result() - times["stopped_at"]


def cell(work, trials):
    medians = [median(times) for times in zip(*trials, strict=True)][: 1 if work == "sleep" else 2]
    return " / ".join("no" if seconds == inf else number(seconds * 1000) for seconds in medians)


def main():
    parser = argparse.ArgumentParser(
        f"python -m {__package__}", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clients", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--trials", type=int, default=21, help="of ours for each tool (default: 21)")
    parser.add_argument("--peer-trials", type=int, default=3, help="of each peer's (default: 3)")
    options = parser.parse_args()
    print(setting([client for client in options.clients if client != OURS]), flush=True)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(contextlib.contextmanager(inspect.unwrap(postgres_server))()).port
        model = ScriptedServer(lambda request: "Done." if "tool_call_id" in str(request.body) else call("work"))
        url = f"{stack.enter_context(model).url}/v1"
        makers = dict.fromkeys(WORK, ends.SilentServer) | {
            "redis": partial(ends.BlockedPop, stack.enter_context(RedisServer()).url),
            **dict.fromkeys(("psycopg", "Django's ORM"), partial(ends.SleepingQuery, port)),
            "subprocess": ends.Grandchild,
            "sleep": ends.End,
        }
        cells = {work: [] for work in WORK}
        for client in options.clients:
            count = options.trials if client == OURS else options.peer_trials
            with Child("stopping_tools.caller", client) as child:
                for work, make_end in makers.items():
                    cells[work].append(cell(work, [trial(child, url, work, make_end) for _ in range(count)]))
    print('Median ms from the stop: control / other end. "no" means not within a second.\n')
    print(heading("The tool is in", *options.clients))
    for work, row in cells.items():
        print(line(work, *row))
    print(f"\n{heading('Microseconds', 'Unpatched', 'Outside a block', 'Inside a block')}")
    with Child("stopping_tools.caller", OURS) as child:
        for name, costs in child.ask("overheads").items():
            print(line(name, *map(number, costs)))


if __name__ == "__main__":
    main()
