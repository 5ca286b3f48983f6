"""Interrupts at random moments on threads that share their clients: `python -m tests.interrupting.soak [interrupts]`.

Each call asks for its own number to be echoed after a random delay. A third are made outside any block, and those must
never fail. The rest have a random timeout, and must give their own number or `AbortError`.
"""

import contextlib
import inspect
import itertools
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agent_sync import AbortError, interruptible
from tests.postgres import postgres_server
from tests.redis_server import RedisServer
from tests.support import open_descriptors

THREADS = 32
LONGEST = 0.1


class Echo(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        number, _, delay = self.rfile.read(int(self.headers["Content-Length"])).partition(b" ")
        time.sleep(float(delay or 0) / 2)
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(number))
        time.sleep(float(delay or 0) / 2)
        self.wfile.write(number)


def serve():
    ThreadingHTTPServer.request_queue_size = 1024
    server = ThreadingHTTPServer(("127.0.0.1", 0), Echo)
    server.handle_error = lambda *details: None  # clients hang up
    print(server.server_port, flush=True)
    server.serve_forever()


@contextlib.contextmanager
def shared_clients(database):
    """For each client, a function that echoes a number after a delay."""
    import httpx
    import redis
    import requests
    import sqlalchemy

    with contextlib.ExitStack() as stack:
        source = "from tests.interrupting.soak import serve; serve()"
        echo = stack.enter_context(subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE))
        stack.callback(echo.kill)
        url = f"http://127.0.0.1:{int(echo.stdout.readline())}"
        session = stack.enter_context(requests.Session())
        session.trust_env = False
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=THREADS))
        client = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        # The two pools are smaller than the demand, so threads are also interrupted while they queue.
        redis_url = stack.enter_context(RedisServer("--hz", "100")).url
        pool = redis.BlockingConnectionPool.from_url(redis_url, max_connections=6, timeout=60)
        stack.callback(pool.disconnect)
        cache = redis.Redis(connection_pool=pool)
        engine = sqlalchemy.create_engine(database.url, pool_size=6, max_overflow=0, pool_timeout=60)
        stack.callback(engine.dispose)

        def by_redis(number, delay):
            return cache.pipeline(transaction=False).blpop("none", delay + 0.002).echo(number).execute()[1]

        def by_sql(number, delay):
            with engine.begin() as db:
                return db.exec_driver_sql("select %s, pg_sleep(%s)", (number, delay)).scalar()

        yield {
            "requests": lambda number, delay: session.post(url, data=f"{number} {delay}").text,
            "httpx": lambda number, delay: client.post(url, content=f"{number} {delay}").text,
            "redis": by_redis,
            "sqlalchemy": by_sql,
            "subprocess": lambda number, delay: subprocess.getoutput(f"sleep {delay:.3f} & wait; echo {number}"),
        }
        assert (engine.pool.checkedout(), pool.pool.qsize()) == (0, 6), "a pool has lost a connection"


def soak(database, interrupts, report=print):
    import psutil

    numbers, stops, levels = itertools.count(), itertools.count(1), []

    def work(seed):
        dice, counts = random.Random(seed), Counter()
        while len(levels) < 10:
            [name], number = dice.choices(list(calls), [10, 10, 10, 10, 1]), next(numbers)
            is_neighbour, delay = dice.random() < 1 / 3, dice.uniform(0, LONGEST)
            try:
                with contextlib.nullcontext() if is_neighbour else interruptible(timeout=dice.uniform(0, delay * 1.3)):
                    answer = calls[name](number, delay / 10 if is_neighbour else delay)
                counts["answered" if int(answer) == number else f"wrong answer from {name}"] += 1
            except Exception as error:
                if is_neighbour or not isinstance(error, AbortError):
                    counts[f"{name} raised {error!r:.200}"] += 1
                    continue
                counts["interrupted"] += 1
                if not (count := next(stops)) % (interrupts // 10):
                    levels.append((open_descriptors(), len(psutil.Process().children())))
                    report(f"{count} interrupts: {levels[-1][0]} descriptors, {levels[-1][1]} child processes")
        return counts

    before = open_descriptors(), psutil.Process().children()
    with shared_clients(database) as calls, ThreadPoolExecutor(THREADS) as threads:
        counts = sum(threads.map(work, range(THREADS)), Counter())
    report(dict(counts))
    assert set(counts) == {"answered", "interrupted"}, counts
    assert open_descriptors() <= before[0] and set(psutil.Process().children()) <= set(before[1])


if __name__ == "__main__":
    with contextlib.contextmanager(inspect.unwrap(postgres_server))() as server:
        soak(server, int(sys.argv[1]) if sys.argv[1:] else 50_000, lambda line: print(line, flush=True))
