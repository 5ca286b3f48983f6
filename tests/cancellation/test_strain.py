"""Deadlines and workers in a process, or with a server, that misbehaves."""

import threading

import pytest

from agent_sync import Agent, CancellationToken
from agent_sync.cancellation import clock
from agent_sync.testing import say
from tests.support import PATIENCE, python, raises

TEXT = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'
FINISH = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n'


def test_deadlines_fire_with_no_thread_to_spare_and_it_is_logged_once(monkeypatch, caplog):
    withdraw = CancellationToken(timeout=60).on_cancellation_requested(int)  # the clock is running
    monkeypatch.setattr(clock, "spawn", raises(RuntimeError("can't start new thread")))
    monkeypatch.setattr(clock._clock, "_has_warned", False)
    clock.call_at(0, raises(KeyError()))
    for _ in range(3):
        fired = threading.Event()
        CancellationToken(timeout=0.01).on_cancellation_requested(fired.set)
        assert fired.wait(PATIENCE)
    withdraw()
    assert caplog.text.count("out of threads") == 1


def test_an_interrupt_inside_spawn_strands_no_worker():
    python("""
import sys, threading
from agent_sync.cancellation import workers
from tests.support import eventually
workers.IDLE_SECONDS = 0.2
def interrupt(frame, event, function):
    if event == "c_return" and function.__name__ == "popitem":
        raise KeyboardInterrupt
workers.spawn(int)
assert eventually(lambda: workers._idle)
sys.setprofile(interrupt)
try:
    workers.spawn(int)
except KeyboardInterrupt:
    assert eventually(lambda: threading.active_count() == 1)
else:
    raise SystemExit("not interrupted")
""")


def test_a_process_pool_does_not_keep_the_token_of_the_tool_that_first_used_it():
    python("""
import multiprocessing, warnings
from concurrent.futures import ProcessPoolExecutor
from agent_sync import Agent, CancellationToken, ToolContext
from agent_sync.testing import ScriptedModel, call
warnings.simplefilter("ignore")
pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
def job():
    return Agent(ScriptedModel("ok"), instructions=lambda run: run.parent and 1 / 0).invoke("Hi").status
def heavy(ctx: ToolContext) -> str:
    ctx.token.cancel()
    return pool.submit(int).result()
Agent(ScriptedModel(call("heavy"), "Done."), tools=[heavy]).invoke("Go")
assert pool.submit(job).result() == "completed"
""")


@pytest.mark.parametrize("fields", [b"", b',"id":"a","function":{"name":"f","arguments":""}'])
def test_empty_fragments_are_not_output(server, fields):
    empty = b'data: {"choices":[{"delta":{"tool_calls":[{"index":0%s}]}}]}\n\n' % fields
    server.script(say(raw=[empty] * 4000, gap=0.01))
    agent = Agent(server.model(first_output_timeout=0.2, idle_timeout=0.2))
    result = agent.start("Hi", timeout=PATIENCE).result()
    assert result.status == "error" and "no output" in str(result.error)


def test_a_whole_answer_ends_though_the_server_repeats_its_finish(server):
    server.script(say(raw=[TEXT, *[FINISH] * 4000], gap=0.01))
    assert Agent(server.model(idle_timeout=0.5)).invoke("Hi", timeout=PATIENCE).status == "completed"
