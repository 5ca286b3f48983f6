"""Runs on Celery workers: `python -m tests.benchmarks.celery_runs [RUNS]`. Needs the celery extra and redis-server.

Everything is on loopback. First, with 20 runs streaming at a time and the default timeouts, it measures the delay of
a delta, Stop, and what a run costs Redis. Then RUNS runs (1,000 unless given) go over three workers, 48 at a time,
while a tenth are stopped, a tenth are delivered twice, workers are killed, and Redis, which is also the broker,
is killed and brought back from an older snapshot.
"""

import argparse
import os
import platform
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from types import SimpleNamespace

from celery import Celery
from kombu.exceptions import OperationalError
from redis import Redis, RedisError

from agent_sync import Agent, TextDelta, ToolContext, create_provider
from agent_sync.integrations.celery import RemoteAgent
from agent_sync.testing import ScriptedServer, call, say
from agent_sync.testing.invariants import check_run
from tests.redis_server import RedisServer
from tests.scale.workers import Worker, serve
from tests.support import eventually

AT_ONCE = 20
DELTAS, GAP = 200, 0.02
TIMINGS = {"calm": {}, "chaos": {"worker_timeout": 4, "queue_timeout": 15, "ttl": 5}}
ROUND_TRIPS = ("evalsha", "xread", "blpop", "hget")


class Clock:
    """A model that says the time, which all the processes of a machine agree on."""

    name = provider = api = "clock"

    def stream(self, request, token):
        for _ in range(DELTAS):
            token.wait(GAP)
            yield TextDelta(f"{monotonic()} ")


def charge(ctx: ToolContext) -> str:
    with open(ctx.context["ledger"], "a") as ledger:
        ledger.write(f"{ctx.context['number']}\n")
    return "charged"


def reply(request):
    prompt = request.body["messages"][0]["content"]
    if prompt.startswith("Stall"):
        return say("Hel", end="stall")
    return say(*["word "] * int(prompt), gap=GAP) if len(request.body["messages"]) > 1 else call("charge")


def build(port, model_url, phase):
    app = Celery("benchmark", broker=f"redis://127.0.0.1:{port}/0")
    app.conf.update(worker_prefetch_multiplier=1, task_acks_late=True, broker_connection_retry_on_startup=True)
    model = create_provider("openai-compatible", base_url=f"{model_url}/v1", api_key="scripted-key").model("scripted")
    remote = partial(RemoteAgent, app, redis_url=f"redis://127.0.0.1:{port}/1", **TIMINGS[phase])
    return SimpleNamespace(
        app=app, clerk=remote(Agent(model, name="clerk", tools=[charge])), clock=remote(Agent(Clock(), name="clock"))
    )


class Cluster(ExitStack):
    def __init__(self, phase):
        super().__init__()
        self.server = self.enter_context(RedisServer())
        self.model = self.enter_context(ScriptedServer(reply))
        self.ledger = Path(self.enter_context(TemporaryDirectory()), "ledger")
        self.redis = self.enter_context(Redis(port=self.server.port, host="127.0.0.1", db=1))
        self._arguments = str(self.server.port), self.model.url, phase
        vars(self).update(vars(build(*self._arguments)))
        self.callback(self.app.close)

    def add_worker(self, pool, concurrency):
        worker = Worker(__spec__.name, "worker", *self._arguments, pool=pool, concurrency=concurrency)
        return self.enter_context(worker)

    def start(self, number, deltas):
        return self.clerk.start(str(deltas), context={"ledger": str(self.ledger), "number": number})


def at_once(function, times, threads=AT_ONCE):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, range(times)))


def p99(values):
    return quantiles(values, n=100, method="inclusive")[98]


def delays(agent):
    def read(_):
        return [(monotonic() - float(text)) * 1e3 for text in agent.start("Time?").iter_text()]

    return [delay for each in at_once(read, AT_ONCE) for delay in each]


def stop_to_hang_up(cluster, number):
    """It is timed as a view would stop a run: from its id."""
    prompt = f"Stall {number}"
    run = cluster.clerk.start(prompt)
    next(run.iter_text())
    request = next(each for each in reversed(cluster.model.requests) if each.body["messages"][0]["content"] == prompt)
    began = monotonic()
    cluster.clerk.attach(run.run_id).cancel()
    if not request.hung_up.wait(30):
        raise AssertionError("A Stop did not hang up.")
    run.result(30)
    return (request.hung_up_at - began) * 1e3


def cost_to_redis(cluster):
    redis, runs = cluster.redis, 2 * AT_ONCE
    redis.flushdb()
    redis.config_resetstat()
    before, began = redis.info("cpu"), monotonic()
    at_once(lambda number: cluster.start(number, DELTAS).result(60).raise_for_status(), runs)
    after, seconds = redis.info("cpu"), monotonic() - began
    calls = {name.removeprefix("cmdstat_"): each["calls"] for name, each in redis.info("commandstats").items()}
    cpu = sum(after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user"))
    memory = sum(redis.memory_usage(key, samples=0) for key in redis.scan_iter())
    yield f"A run of one tool call and {DELTAS} deltas lasts", f"{seconds * AT_ONCE / runs:.1f} s"
    yield "Its round trips to Redis, with one reader", f"{sum(calls.get(name, 0) for name in ROUND_TRIPS) / runs:.0f}"
    yield "Its Redis commands, with those inside scripts and the broker's", f"{sum(calls.values()) / runs:.0f}"
    yield "Its Redis CPU", f"{cpu / runs * 1e3:.0f} ms"
    yield "Its Redis memory, until it expires", f"{memory / runs / 1e3:.0f} kB"


def calm():
    with Cluster("calm") as cluster:
        cluster.add_worker("threads", 2 * AT_ONCE)
        cluster.start(0, 1).result(60)
        local, remote = delays(cluster.clock.agent), delays(cluster.clock)
        added = median(remote) - median(local)
        yield "Added delay of a delta, median (target: under 5 ms)", f"{added:.2f} ms"
        yield "Whole delay of a delta, p99", f"{p99(remote):.1f} ms"
        with ThreadPoolExecutor(1) as background:
            streaming = background.submit(delays, cluster.clock)
            stops = at_once(partial(stop_to_hang_up, cluster), 200, threads=2)
            streaming.result()
        yield "Stop to hang-up, median of 200", f"{median(stops):.1f} ms"
        yield "Stop to hang-up, p99 (target: under 150 ms)", f"{p99(stops):.1f} ms"
        yield from cost_to_redis(cluster)


def chaotic_run(cluster, started, number):
    """The run's status, or what was wrong with its stream."""
    dice = random.Random(number)
    for attempt in count():
        try:
            run = cluster.start(f"{number}.{attempt}", 10)
            break
        except (RedisError, OperationalError):  # the caller is told, and its next try is another run
            sleep(0.2)
    started.release()
    if dice.random() < 0.1:
        with suppress(OperationalError):
            cluster.clerk.task.apply_async((run.run_id,), task_id=run.run_id)
    if dice.random() < 0.1:
        sleep(dice.uniform(0, 0.3))
        run.cancel()
    try:
        result = run.result(60)
        check_run(list(run), result)
    except TimeoutError:
        return "unended"
    except AssertionError:
        return "unbalanced"
    return result.status


def chaos(runs):
    with Cluster("chaos") as cluster, ThreadPoolExecutor(1) as background:
        kinds = [("threads", 20), ("prefork", 4), ("threads", 20)]
        workers = [cluster.add_worker(*kind) for kind in kinds]

        def supervise():
            """As systemd would. Celery's own workers may exit when their broker restarts."""
            for index, worker in enumerate(workers):
                if worker.has_exited:
                    workers[index] = cluster.add_worker(*kinds[index])

        started = threading.Semaphore(0)
        statuses = background.submit(at_once, partial(chaotic_run, cluster, started), runs, 48)
        for victim in (0, None, 1, 2):
            for _ in range(runs // 5):
                while not started.acquire(timeout=0.2) and not statuses.done():
                    supervise()
            if victim is None:
                cluster.redis.save()
                sleep(0.5)
                cluster.server.stop()
                sleep(0.5)
                cluster.server.start()
            else:
                workers[victim].kill()
            supervise()
        while not wait([statuses], 0.2).done:
            supervise()
        ends = Counter(statuses.result())
        eventually(lambda: not cluster.redis.keys(), 30)
        faults = {
            "Streams that did not end": ends.pop("unended", 0),
            "Streams that were unbalanced, or left an unsendable transcript": ends.pop("unbalanced", 0),
            "Tools that ran twice": sum(n > 1 for n in Counter(cluster.ledger.read_text().split()).values()),
            "Keys left after expiry": len(cluster.redis.keys()),
        }
    return {f"{runs:,} runs with faults": ", ".join(f"{n} {status}" for status, n in ends.most_common())}, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=int, nargs="?", default=1000)
    runs = parser.parse_args().runs
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    print(f"Python {platform.python_version()} on {machine}; celery {version('celery')}, redis-py {version('redis')}.")
    print("\n| Measure | Result |\n|---|---|")
    for row in calm():
        print("| {} | {} |".format(*row), flush=True)
    ends, faults = chaos(runs)
    for row in (ends | faults).items():
        print("| {} | {} |".format(*row))
    return "Some promises were broken." if any(faults.values()) else 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        serve(build(*sys.argv[2:5]).app, sys.argv[5:])
    else:
        sys.exit(main())
