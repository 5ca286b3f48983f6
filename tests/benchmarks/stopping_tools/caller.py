"""The process of one SDK. It is told to begin a run whose tool does some work, and then to stop it."""

import asyncio
import contextlib
import inspect
import json
import logging
import os
import socket
import sys
import threading
import time
import timeit
import uuid

from tests.benchmarks import clients
from tests.benchmarks.stopping.ways import event_loop
from tests.benchmarks.stopping_tools.ends import PATIENCE
from tests.benchmarks.stopping_tools.work import WORK

# A way gives a function that runs the agent, and one that stops it. None stands for cancelling the asyncio task.


def ours(url, work):
    from agent_sync import CancellationToken, tool

    agent, token = clients.load(clients.OURS).make_agent(url, [tool(work, interruptible=True)]), CancellationToken()
    return lambda: agent.invoke("Go", cancellation_token=token), token.cancel


def agno(url, work):
    agent, run_id = clients.load("agno").make_agent(url, [work]), str(uuid.uuid4())
    return lambda: list(agent.run("Go", run_id=run_id, stream=True)), lambda: agent.cancel_run(run_id)


def openai_agents(url, work):
    from agents import Runner

    agent, results = clients.load("openai-agents").make_agent(url, [work]), []

    async def run():
        results.append(Runner.run_streamed(agent, "Go"))
        async for _ in results[0].stream_events():
            pass

    return run, lambda: event_loop().call_soon_threadsafe(results[0].cancel)


def pydantic_ai(url, work):
    from pydantic_ai import CancellationToken

    agent, token = clients.load("pydantic-ai").make_agent(url, [work]), CancellationToken()

    async def run():
        await agent.run("Go", cancellation_token=token)

    return run, token.cancel


def langchain(url, work):
    agent = clients.load("langchain").make_agent(url, [work])

    async def run():
        await agent.ainvoke({"messages": [("user", "Go")]})

    return run, None


WAYS = {
    clients.OURS: ours,
    "agno": agno,
    "openai-agents": openai_agents,
    "pydantic-ai": pydantic_ai,
    "langchain": langchain,
}


def begin(way, url, call):
    """Returns, once the tool has begun, a function that stops the run and gives the times."""
    began, ended, ended_at = threading.Event(), threading.Event(), []

    def work() -> str:
        """Do the work."""
        began.set()
        return str(call())

    @contextlib.contextmanager
    def timed():
        with contextlib.suppress(BaseException):
            yield
        ended_at.append(time.monotonic())
        ended.set()

    async def run_as_task():
        with timed():
            await run()

    run, cancel = way(url, work)
    if inspect.iscoroutinefunction(run):
        future = asyncio.run_coroutine_threadsafe(run_as_task(), event_loop())
        cancel = cancel or future.cancel
    else:
        threading.Thread(target=timed()(run), daemon=True).start()
    assert began.wait(60)

    def stop():
        assert not ended.is_set(), "the run ended before it was stopped"
        stopped_at = time.monotonic()
        cancel()
        return {"stopped_at": stopped_at, "control_at": ended_at[0] if ended.wait(PATIENCE) else None}

    return stop


def overheads():
    """Microseconds for each call: unpatched, outside a block while another thread is in one, and inside one."""
    from agent_sync import interruptible

    ours, theirs = socket.socketpair()
    condition = threading.Condition()
    condition.acquire()
    calls = {
        "`send` and `recv`, each": (lambda: (ours.send(b"x"), theirs.recv(1), theirs.send(b"x"), ours.recv(1)), 4),
        "`Condition.wait(0)`": (lambda: condition.wait(0), 1),
    }

    def measure():
        return [min(timeit.repeat(call, number=500, repeat=60)) / 500 / count * 1e6 for call, count in calls.values()]

    plain = measure()
    with interruptible():
        inside = measure()
    threading.Thread(target=interruptible()(time.sleep), args=[600], daemon=True).start()
    return dict(zip(calls, zip(plain, measure(), inside, strict=True), strict=True))


def main():
    logging.disable()  # peers log the errors with which their abandoned tools are released
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    stop = None
    for question in map(json.loads, sys.stdin):
        if question == "overheads":
            answer = overheads()
        elif question == "stop":
            answer = stop()
        else:
            answer, stop = None, begin(WAYS[sys.argv[1]], question["url"], WORK[question["work"]](question["address"]))
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
