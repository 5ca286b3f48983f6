"""Mixed runs on many threads over TLS, with random cancels and faults: `python -m tests.promises.soak [runs]`.

The server is another process. Every answer repeats its own prompt, so a crossed wire shows as a wrong answer.
The seed of each run is its number. Memory and descriptors are read after each tenth of the runs.
"""

import gc
import itertools
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from agent_sync import Agent, CancellationToken, Retry, RunError, create_provider, tool
from agent_sync.history.repair import repair
from agent_sync.testing import ScriptedServer, call, refuse, say, silence
from tests.network import certificates
from tests.support import eventually, open_descriptors

HANG_SECONDS = 120
# What the server does, how the client stops, and the statuses that may follow.
KINDS = [
    *[("answer", None, {"completed"})] * 5,
    *[("tool", None, {"completed"})] * 2,
    ("throttle", None, {"completed"}),
    ("drop", None, {"error"}),
    ("refuse", None, {"error"}),
    ("answer", "raise", {"error"}),
    ("answer", "deadline", {"completed", "cancelled"}),
    ("tool", "deadline", {"completed", "cancelled"}),
    ("silence", "deadline", {"cancelled"}),
    ("stall", "token", {"cancelled"}),
    ("stall", "flag", {"cancelled"}),
    ("stall", "leave", {"cancelled"}),
]


def serve(folder, pipe):
    throttled, held = set(), []

    def reply(request):
        server.requests.clear()
        messages = request.body["messages"]
        prompt = messages[0]["content"]
        behaviour = prompt.partition(" ")[0]
        if behaviour == "tool" and len(messages) == 1:
            return call("echo", text=prompt)
        if behaviour == "throttle" and prompt not in throttled:
            throttled.add(prompt)
            return refuse(429)
        if behaviour in ("stall", "silence"):
            held.append(request.hung_up)
        if behaviour in ("refuse", "silence"):
            return silence() if behaviour == "silence" else refuse(400)
        text = messages[-1]["content"]
        return say(text[:3], text[3:], end=behaviour if behaviour in ("stall", "drop") else "finish")

    context, bundle = certificates(Path(folder))
    with ScriptedServer(reply, tls=context) as server:
        pipe.send((server.url, bundle))
        pipe.recv()
        eventually(lambda: all(event.is_set() for event in held))
        pipe.send((len(held), sum(event.is_set() for event in held)))


@tool(parallel=True)
def echo(text: str) -> str:
    return text


def one_run(agent, number, shutdown):
    chance = random.Random(number)
    behaviour, stop, allowed = chance.choice(KINDS)
    entry = "stream" if stop == "leave" else chance.choice(["invoke", "stream", "start"])
    prompt, shown, token, flag = f"{behaviour} {number}", [], CancellationToken(shutdown), threading.Event()

    def on_stream(chunk):
        shown.append(chunk.text)
        {"token": token.cancel, "flag": flag.set, "raise": lambda: 1 / 0}.get(stop, int)()

    timeout = chance.uniform(0, 0.3) if stop == "deadline" else None
    try:
        run = getattr(agent, entry)(
            prompt, cancellation_token=flag if stop == "flag" else token, timeout=timeout, on_stream=on_stream
        )
        if stop == "leave":
            next(run.iter_text())
        result = run if entry == "invoke" else run.result()
    except RunError as error:
        result = error.result
    whole = result.content == prompt if result.status == "completed" else prompt.startswith(result.content)
    if (
        result.status in allowed
        and whole
        and result.content == "".join(shown)
        and repair(result.messages) == result.messages
    ):
        return result.status
    return f"WRONG: {prompt} by {entry}, stopped by {stop}: {result} {result.error!r}"


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def soak(url, runs, threads):
    provider = create_provider(
        "openai-compatible", base_url=url, retry=Retry(1, base_delay=0.001), connect_timeout=None
    )
    agent, shutdown, outcomes = Agent(provider.model("m"), tools=[echo]), CancellationToken(), Counter()
    print("| Runs | Memory (MiB) | Python blocks | Descriptors | Threads |\n|---|---|---|---|---|")
    for tenth in range(10):
        numbers, found = itertools.count(tenth * runs // 10), []

        def work(numbers=numbers, found=found, end=(tenth + 1) * runs // 10):
            while (number := next(numbers)) < end:
                found.append(one_run(agent, number, shutdown))

        crew = [threading.Thread(target=work, daemon=True) for _ in range(threads)]
        for thread in crew:
            thread.start()
        seen = -1
        while alive := [thread for thread in crew if thread.is_alive()]:
            assert len(found) > seen, f"{len(alive)} runs hang"
            seen = len(found)
            alive[0].join(HANG_SECONDS)
            seen -= not alive[0].is_alive()
        outcomes.update(found)
        figures = f"{resident_mib():.1f}", sys.getallocatedblocks(), open_descriptors(), threading.active_count()
        print("|", " | ".join(map(str, (outcomes.total(), *figures))), "|", flush=True)
    assert outcomes.total() == runs and outcomes.keys() <= {"completed", "cancelled", "error"}, outcomes
    assert not shutdown._listeners and eventually(lambda: threading.active_count() == 1)
    assert open_descriptors() <= threads + 20  # at most one pooled connection for each thread
    return outcomes


def main(runs=100_000, threads=64):
    logging.getLogger("agent_sync").addHandler(logging.NullHandler())
    context, started = multiprocessing.get_context("spawn"), time.monotonic()
    pipe, far_end = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        context.Process(target=serve, args=(folder, far_end), daemon=True).start()
        url, bundle = pipe.recv()
        os.environ.update(REQUESTS_CA_BUNDLE=bundle, no_proxy="127.0.0.1")
        outcomes = soak(url, runs, threads)
    pipe.send("report")
    held, hung_up = pipe.recv()
    assert held == hung_up > 0, (held, hung_up)
    print(f"\n{dict(outcomes)} in {time.monotonic() - started:.0f} s. All {held} stalled requests were hung up.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
