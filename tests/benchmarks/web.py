"""Browsers that leave: how soon the model is hung up on, on each server and in a crowd.

python -m tests.benchmarks.web [servers] [crowd]
"""

import random
import re
import selectors
import subprocess
import sys
import time
from statistics import median

import psutil

from agent_sync.testing import ScriptedServer, say
from tests.web.servers import FLASK, GUNICORN, SERVERS, python_server, read_until, site, visit

TRIALS = 20
CROWD = 200
WORDS = [f"w{number} " for number in range(200)]
GAP = 0.05


def begin(port, model, reply):
    """A browser, and its model call."""
    number = len(model.requests) + 1
    model.script(reply)
    return visit(port, "/stream"), model.wait_for_request(number, 60)


def leave(client):
    left_at = time.monotonic()
    client.close()
    return left_at


def delay(model_call, left_at):
    """In milliseconds."""
    if not model_call.hung_up.wait(10):
        sys.exit("A model call was not hung up on.")
    return 1000 * (model_call.hung_up_at - left_at)


def servers():
    print(f"| Server | Median | Worst of {TRIALS} |\n|---|--:|--:|")
    for name in SERVERS:
        with ScriptedServer() as model, site(name, model) as port:
            delays = []
            for _ in range(TRIALS):
                client, model_call = begin(port, model, say("Hel", end="stall"))
                read_until(client, b"Hel")
                time.sleep(random.uniform(0, 0.1))  # anywhere between two polls
                delays.append(delay(model_call, leave(client)))
        print(f"| {name} | {median(delays):.0f} ms | {max(delays):.0f} ms |", flush=True)


def crowd():
    arguments = GUNICORN + f"--threads {CROWD} {FLASK}:app"
    with ScriptedServer() as model:
        env = {"MODEL_URL": f"{model.url}/v1"}
        with python_server("flask gunicorn", arguments, env, stderr=subprocess.DEVNULL) as (port, master):
            with begin(port, model, "Warm")[0] as first:
                read_until(first, b"event: done")
            [worker] = psutil.Process(master.pid).children()
            cpu, memory, started = sum(worker.cpu_times()[:2]), worker.memory_info().rss, time.monotonic()

            # The models of those who will leave fall silent first, so no failed write can give the leaving away.
            leavers = [begin(port, model, say(*WORDS[:20], gap=GAP, end="stall")) for _ in range(CROWD // 2)]
            stayers = [begin(port, model, say(*WORDS, gap=GAP)) for _ in range(CROWD // 2)]
            for client, _ in leavers:
                read_until(client, WORDS[19].encode())
            if any(model_call.sent.is_set() for _, model_call in stayers):
                sys.exit("An answer had ended before the whole crowd was streaming; the machine is too busy.")
            memory, threads = worker.memory_info().rss - memory, worker.num_threads()
            left = []
            for client, model_call in leavers:
                time.sleep(0.01)
                left.append((model_call, leave(client)))
            answers = read_to_the_end([client for client, _ in stayers])
            cpu, seconds = sum(worker.cpu_times()[:2]) - cpu, time.monotonic() - started
            delays = [delay(*each) for each in left]

    whole = sum(re.findall(r'"text":"(.*?)"', answer) == WORDS and '"completed"' in answer for answer in answers)
    print(f"| {CROWD} streams from one gthread worker | |\n|---|--:|")
    print(f"| Left, and hung up on | {len(delays)} of {len(leavers)} |")
    print(f"| Leaving to hang-up, median and worst | {median(delays):.0f} ms, {max(delays):.0f} ms |")
    print(f"| Stayed, and got all {len(WORDS)} deltas | {whole} of {len(stayers)} |")
    print(f"| CPU a stream | {1000 * cpu / CROWD:.0f} ms |")
    print(f"| CPU in all | {cpu / seconds:.0%} of a core for {seconds:.0f} s |")
    print(f"| Memory a stream | {memory / CROWD / 1024:.0f} KiB |")
    print(f"| Threads | {threads} |")
    if whole < len(stayers):
        sys.exit("An answer was not whole.")


def read_to_the_end(clients):
    received = dict.fromkeys(clients, b"")
    with selectors.DefaultSelector() as waiting:
        for client in received:
            waiting.register(client, selectors.EVENT_READ)
        while waiting.get_map() and (ready := waiting.select(10)):
            for key, _ in ready:
                received[key.fileobj] += (piece := key.fileobj.recv(65536))
                if not piece or received[key.fileobj].endswith(b"\r\n0\r\n\r\n"):
                    waiting.unregister(key.fileobj).fileobj.close()
    return [answer.decode() for answer in received.values()]


if __name__ == "__main__":
    for part in sys.argv[1:] or ["servers", "crowd"]:
        {"servers": servers, "crowd": crowd}[part]()
        print()
