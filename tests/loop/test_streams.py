"""Consumers that leave, wait, drop the stream, or are interrupted."""

import asyncio
import gc
import itertools
import signal
import threading

import pytest

from agent_sync import Agent, CancellationToken, RunError, TextDelta, ToolContext, tool
from agent_sync.testing import ScriptedModel, call, refuse, say, silence
from agent_sync.testing.invariants import check_run
from tests.support import (
    PATIENCE,
    eventually,
    hooks,
    in_thread,
    once_served,
    python,
    raises,
    results,
    some_thread_is_in,
    texts,
)

STALLED = say("Hel", end="stall")


def watched(model, **options):
    """An agent, and the list to which each session_end adds its status and its thread."""
    ends = []
    plugin = hooks(session_end=lambda run, result: ends.append((result.status, threading.current_thread())))
    return Agent(model, plugins=[plugin], **options), ends


@pytest.mark.parametrize("way", ["break", "close", "raise", "drop"])
def test_leaving_a_stream_hangs_up_and_ends_the_run_here(server, way):
    server.script(STALLED)
    agent, ends = watched(server.model())
    run = agent.stream("Hi")
    if way == "break":
        for _ in run.iter_text():
            break
    else:
        while next(run).type != "message_update":
            pass
    if way == "raise":
        with pytest.raises(KeyboardInterrupt) as caught, run:
            raise KeyboardInterrupt
        assert caught.value.agent_result.content == "Hel"
    elif way == "close":
        run.close()
    elif way == "drop":
        del run
    assert ends == [("cancelled", threading.current_thread())] and server.requests[0].hung_up.wait(PATIENCE)


@pytest.mark.parametrize("way", ["stream", "start"])
def test_a_listed_exception_in_the_with_block_carries_the_result(way):
    agent = Agent(ScriptedModel(STALLED), propagate=[LookupError])
    with pytest.raises(KeyError) as caught, getattr(agent, way)("Hi") as run:
        raise KeyError(next(run.iter_text()))
    assert (caught.value.agent_result.status, caught.value.agent_result.content) == ("cancelled", "Hel")


def test_a_stream_collected_on_another_thread_hangs_up_and_runs_no_user_code(server):
    server.script(STALLED)
    agent, ends = watched(server.model())
    held = [agent.stream("Hi").iter_text()]
    next(held[0])
    in_thread(lambda: held.clear() or gc.collect()).join()
    assert server.requests[0].hung_up.wait(PATIENCE) and not ends


def test_a_stream_that_nobody_iterates_is_hung_up_at_once_and_ends_at_the_next_use(server):
    server.script(STALLED)
    agent, ends = watched(server.model())
    run = agent.stream("Hi")
    pieces = run.iter_text()
    next(pieces)
    in_thread(run.cancel).join()
    assert server.requests[0].hung_up.wait(PATIENCE) and not ends and not run.done
    assert list(pieces) == [] and run.result().content == "Hel" and len(ends) == 1


def test_a_stream_that_was_never_used_sends_nothing():
    agent, ends = watched(model := ScriptedModel())
    agent.stream("Hi")
    with agent.stream("Hi") as run:
        pass
    assert run.result().cancelled.stage == "loop" and len(ends) == 1 and not model.requests


@pytest.mark.parametrize("method", ["result", "close"])
def test_another_thread_does_not_take_the_loop_from_its_consumer(method):
    agent, ends = watched(model := ScriptedModel(say(*"abc", gap=0.05) if method == "result" else silence()))
    run = agent.stream("Hi")
    other = in_thread(lambda: model.wait_for_request() and getattr(run, method)())
    check_run(list(run), run.result())
    other.join(PATIENCE)
    assert not other.is_alive() and ends[0][1] is threading.current_thread()


def test_another_thread_can_end_a_stream_that_its_consumer_left_open():
    run = Agent(ScriptedModel(STALLED)).stream("Hi")
    pieces = run.iter_text()
    next(pieces)
    in_thread(run.close).join(PATIENCE)
    assert run.done and list(pieces) == []


@pytest.mark.parametrize("entry", ["stream", "start"])
def test_a_run_can_be_closed_but_not_awaited_from_inside(entry):
    ready, errors = threading.Event(), []

    def inside() -> str:
        ready.wait()
        with pytest.raises(RuntimeError) as caught:
            run.result()
        errors.append(caught.value)
        run.close()
        return "real"

    run = getattr(Agent(ScriptedModel(call("inside")), tools=[inside]), entry)("Hi")
    ready.set()
    assert run.result().status == "cancelled" and errors and results(run.result())[0].text == "real"


@pytest.mark.parametrize("entry", ["stream", "start"])
def test_a_timed_wait_and_heartbeats_leave_the_run_alone(entry):
    with getattr(Agent(ScriptedModel(silence())), entry)("Hi") as run:
        with pytest.raises(TimeoutError):
            run.result(0.02)
        events = run.iter_events(heartbeat=0.01)
        assert len(list(itertools.islice((event for event in events if event is None), 3))) == 3 and not run.done
    assert run.result().cancelled.reason == "closed"


def test_heartbeats_go_on_while_a_worker_tool_runs():
    release = threading.Event()

    @tool(parallel=True)
    def slow() -> bool:
        return release.wait(PATIENCE)

    run, is_running = Agent(ScriptedModel(call("slow"), "Done."), tools=[slow]).stream("Go"), False
    for event in run.iter_events(heartbeat=0.01):
        if event is None and is_running:
            release.set()
        is_running = is_running or (event and event.type == "tool_execution_start")
    assert results(run.result())[0].text == "true"


@pytest.mark.parametrize("entry", ["stream", "start"])
def test_only_iter_text_raises_for_a_failure_and_no_event_is_lost(entry):
    run = getattr(Agent(ScriptedModel(refuse(400))), entry)("Hi")
    result = run.result()
    check_run([next(run), *run], result)
    assert next(run, None) is None
    with pytest.raises(RunError):
        list(run.iter_text())


def test_a_started_run_goes_on_without_its_consumer():
    agent, ends = watched(ScriptedModel(say(*"x" * 5000)))
    for _ in agent.start("Hi"):
        break
    assert eventually(lambda: ends) and ends[0][0] == "completed"


def test_a_stream_reads_a_bounded_amount_ahead_and_closes_its_model():
    made, closed = itertools.count(), threading.Event()

    class Endless:
        name = provider = api = "endless"

        def stream(self, request, token):
            try:
                yield from (TextDelta("x") for _ in made)
            finally:
                closed.set()

    pieces = Agent(Endless()).stream("Hi").iter_text()
    next(pieces)
    assert not closed.wait(0.2)
    pieces.close()
    assert closed.wait(PATIENCE) and next(made) < 2000


class SoftTimeLimitError(Exception):
    pass


@pytest.fixture
def send_signal():
    previous = signal.getsignal(signal.SIGUSR1)

    def arm(handler):
        signal.signal(signal.SIGUSR1, handler)
        return lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    yield arm
    signal.signal(signal.SIGUSR1, previous)


WAITS = {
    "invoke": lambda agent: agent.invoke("Hi"),
    "stream": lambda agent: list(agent.stream("Hi")),
    "stream result": lambda agent: agent.stream("Hi").result(),
    "start": lambda agent: list(agent.start("Hi")),
    "start result": lambda agent: agent.start("Hi").result(),
}


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SoftTimeLimitError])
@pytest.mark.parametrize("wait", WAITS)
def test_an_outside_exception_hangs_up_and_propagates_unchanged(server, send_signal, wait, kind):
    server.script(silence())
    error = kind()
    once_served(server, send_signal(raises(error)))
    with pytest.raises(kind) as caught:
        WAITS[wait](Agent(server.model()))
    assert caught.value is error and (error.agent_result.status, texts(error.agent_result.messages)) == (
        "cancelled",
        ["Hi"],
    )
    assert server.requests[0].hung_up.wait(PATIENCE) and len(server.requests) == 1


@pytest.mark.parametrize("way", ["nested run", "http"])
def test_an_outside_exception_is_not_taken_for_the_failure_of_a_waiting_tool(server, send_signal, way):
    def wait(ctx: ToolContext) -> None:
        ctx.http.get(server.url) if way == "http" else Agent(server.model()).invoke("Hi")

    server.script(silence())
    interrupt, waits_in = send_signal(raises(SoftTimeLimitError())), "readinto" if way == "http" else "get"
    once_served(
        server, lambda: eventually(lambda: some_thread_is_in(waits_in, threading.main_thread())) and interrupt()
    )
    with pytest.raises(SoftTimeLimitError) as caught:
        Agent(ScriptedModel(call("wait")), tools=[wait]).invoke("Go")
    assert "unknown" in results(caught.value.agent_result)[0].text and server.requests[0].hung_up.wait(PATIENCE)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("kind", [SystemExit, SoftTimeLimitError])
def test_what_must_propagate_leaves_a_tool(kind, parallel):
    @tool(parallel=parallel)
    def leave() -> None:
        raise kind

    agent, ends = watched(ScriptedModel(call("leave")), tools=[leave], propagate=[SoftTimeLimitError])
    with pytest.raises(kind) as caught:
        agent.invoke("Go")
    assert "unknown" in results(caught.value.agent_result)[0].text and ends[0][0] == "cancelled"


def test_a_signal_handler_can_cancel_the_run_on_its_own_thread(server, send_signal):
    server.script(STALLED)
    token = CancellationToken()
    once_served(server, send_signal(lambda *_: token.cancel("sigterm")))
    assert Agent(server.model()).invoke("Hi", cancellation_token=token).cancelled.reason == "sigterm"


def test_an_interrupt_at_any_moment_leaves_a_sendable_result():
    python("""
import gc, random, signal
gc.disable()  # Python drops an interrupt that lands in a finalizer
from agent_sync import Agent
from agent_sync.history.repair import repair
from agent_sync.testing import ScriptedModel, say
def ping() -> str:
    return "pong"
def interrupt(*_):
    raise KeyboardInterrupt
warm = Agent(ScriptedModel(lambda request: say("a", calls=[("ping", {})])), tools=[ping])
warm.invoke("Go"), list(warm.stream("Go"))  # an import has finalizers too
signal.signal(signal.SIGALRM, interrupt)
chance, stopped = random.Random(1), 0
for number in range(1500):
    agent = Agent(ScriptedModel(lambda request: say(*"abc", calls=[("ping", {})] * 2)), tools=[ping])
    arm = lambda event: event.type == "agent_start" and signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
    stream = agent.stream("Go", on_event=arm)
    gc.collect(0)
    try:
        agent.invoke("Go", on_event=arm) if number % 2 else list(stream)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt as error:
        if result := getattr(error, "agent_result", None):
            assert repair(result.messages) == result.messages
            stopped += result.status == "cancelled"
    assert Agent(ScriptedModel("Hi")).invoke("Go").status == "completed"
assert stopped > 1000, stopped
""")


def test_no_event_loop_is_needed_or_in_the_way():
    async def cell():
        return Agent(ScriptedModel("Hello")).invoke("Hi").content

    assert asyncio.run(cell()) == "Hello"
    asyncio.set_event_loop(closed := asyncio.new_event_loop())
    closed.close()
    assert Agent(ScriptedModel("Hello")).invoke("Hi").content == "Hello"
    asyncio.set_event_loop(None)


def test_a_model_that_ends_while_the_cancel_is_still_spreading_has_not_finished():
    asked, ended = threading.Event(), threading.Event()

    class Quick:
        name = provider = api = "quick"

        def stream(self, request, token):
            token.on_cancellation_requested(lambda: ended.wait(PATIENCE))  # holds up the listeners before it
            asked.set()
            token.wait()
            return []

    token = CancellationToken()
    in_thread(lambda: asked.wait() and token.cancel())
    result = Agent(Quick()).invoke("Hi", cancellation_token=token)
    ended.set()
    assert result.status == "cancelled"


def test_a_watcher_leaves_the_tools_to_a_slow_consumer():
    threads = []

    def where() -> None:
        threads.append(threading.current_thread())

    run = Agent(ScriptedModel(call("where"), "Done."), tools=[where]).stream("Go")
    events = iter(run)
    next(events)
    watcher = in_thread(run.result)
    watcher.join(0.5)  # the slowness under test
    list(events)
    watcher.join(PATIENCE)
    assert threads == [threading.current_thread()] and not watcher.is_alive()
