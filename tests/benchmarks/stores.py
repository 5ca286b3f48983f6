"""How long a save takes, and what tracing costs: `python -m tests.benchmarks.stores`.

Each figure is a median of samples taken in turn. A row whose package is missing is left out.
The collector stays on, but leaves out the benchmark's own heap. The CPU of a whole stored turn is in the main table.
"""

import asyncio
import gc
import multiprocessing
import os
import tempfile
from importlib.util import find_spec
from statistics import median
from time import perf_counter, process_time

from agent_sync import Agent, Conversation, Tracing, create_provider
from agent_sync.plugins.trace_sinks import JsonLinesSink
from agent_sync.testing import ScriptedModel, ScriptedServer, call
from tests.benchmarks.clients.our_stores import NAMES, make_store

TEXT = "A sentence of an ordinary length, as a chat has many. " * 4
HAS_PEER = find_spec("agents") is not None


def history(length):
    return [{"role": role, "content": TEXT} for role in ("user", "assistant") * (length // 2)]


def medians(samplers, count):
    """Each sampler returns seconds. They take turns, so that a busy machine slows all alike."""
    rounds = [[sample() for sample in samplers] for _ in range(count + 2)][2:]
    return [median(column) * 1000 for column in zip(*rounds, strict=True)]


def timed(job, clock=perf_counter, times=1):
    def sample():
        began = clock()
        for _ in range(times):
            job()
        return (clock() - began) / times

    return sample


def our_save(store, length):
    """The time that a turn spends inside its store."""
    agent, spent = Agent(ScriptedModel(lambda request: TEXT)), []
    chat = Conversation(agent, messages=history(length), store=store)
    head = store.head(chat.id)

    def timing(method):
        def call(*arguments):
            began = perf_counter()
            try:
                return method(*arguments)
            finally:
                spent.append(perf_counter() - began)

        return call

    def sample():
        spent.clear()
        store.heads, store.commit = timing(store.heads), timing(store.commit)
        chat.prompt(TEXT)
        del store.heads, store.commit
        store.write(chat.id, store.head(chat.id), head, length, [])  # back to the length that is being measured
        agent.model.requests.clear()
        return sum(spent)

    return sample


def peer_save(path, length, loop):
    from agents import SQLiteSession

    session = SQLiteSession(os.urandom(8).hex(), path)
    loop.run_until_complete(session.add_items(history(length)))

    async def save():  # as its runner does: the prompt, then the answer
        began = perf_counter()
        for item in history(2):
            await session.add_items([item])
        spent = perf_counter() - began
        await session.pop_item()
        await session.pop_item()
        return spent

    return lambda: loop.run_until_complete(save())


def print_stores(folder, loop):
    saves = {}
    for kind, name in NAMES.items():
        if kind in ("memory", "sqlite") or find_spec(kind):
            store = make_store(kind, f"{folder}/{kind}.db")
            saves[name] = [our_save(store, n) for n in (10, 10_000)]
    if HAS_PEER:
        saves["openai-agents SQLiteSession"] = [peer_save(f"{folder}/peer.db", n, loop) for n in (10, 10_000)]
    gc.freeze()
    print("| Store | Save a turn at 10 messages | at 10,000 | Ratio |\n|---|--:|--:|--:|")
    for name, samplers in saves.items():
        small, large = medians(samplers, 150)
        print(f"| {name} | {small:.3f} ms | {large:.3f} ms | {large / small:.2f}x |")


def look(where: str) -> str:
    """Look somewhere."""
    return "seen"


def serve(pipe):
    def reply(request):
        server.requests.clear()
        return TEXT if request.body["messages"][-1]["role"] == "tool" else call("look", where="up")

    with ScriptedServer(reply) as server:
        pipe.send(f"{server.url}/v1")
        pipe.recv()


def our_turns(model, sink):
    agents = [Agent(model, tools=[look], plugins=plugins) for plugins in ([], [Tracing(sink)])]
    return [lambda agent=agent: agent.invoke("Go").raise_for_status() for agent in agents]


def peer_turns(url, loop):
    import agents
    from openai import AsyncOpenAI

    class Discard(agents.TracingProcessor):
        on_trace_start = on_trace_end = on_span_start = on_span_end = shutdown = force_flush = lambda *_: None

    agents.set_trace_processors([Discard()])  # in place of the one that uploads
    model = agents.OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url, api_key="scripted-key"))
    agent = agents.Agent(name="agent", model=model, tools=[agents.function_tool(look)])
    configs = [agents.RunConfig(tracing_disabled=off, trace_include_sensitive_data=False) for off in (True, False)]
    return [lambda c=c: loop.run_until_complete(agents.Runner.run(agent, "Go", run_config=c)) for c in configs]


def print_tracing(folder, url, loop):
    model = create_provider("openai-compatible", base_url=url).model("m")
    rows = {
        "Tracing, to a function": our_turns(model, lambda record: None),
        "Tracing, to JSON Lines": our_turns(model, JsonLinesSink(f"{folder}/trace.jsonl")),
    }
    if find_spec("opentelemetry") and find_spec("opentelemetry.sdk"):
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.trace import INVALID_SPAN_CONTEXT, NonRecordingSpan

        from agent_sync.integrations.opentelemetry import OpenTelemetrySink

        class IdleSpans(NonRecordingSpan):
            """A provider, its tracer and its span. It claims to record, so every attribute is still built."""

            def __init__(self):
                super().__init__(INVALID_SPAN_CONTEXT)

            get_tracer = start_span = is_recording = lambda self, *_, **__: self

        rows["Tracing, to OpenTelemetry's SDK (no exporter)"] = our_turns(model, OpenTelemetrySink(TracerProvider()))
        rows["Our share of that: to spans that do nothing"] = our_turns(model, OpenTelemetrySink(IdleSpans()))
    if HAS_PEER:
        rows["openai-agents, to a processor that does nothing"] = peer_turns(url, loop)
    print("\n| CPU for a tool turn over loopback | Untraced | Traced | Added |\n|---|--:|--:|--:|")
    for name, turns in rows.items():
        plain, traced = medians([timed(turn, process_time, times=3) for turn in turns], 100)
        print(f"| {name} | {plain:.2f} ms | {traced:.2f} ms | {traced / plain - 1:+.1%} |")


def main():
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=[theirs], daemon=True)
    server.start()
    loop = asyncio.new_event_loop()
    with tempfile.TemporaryDirectory() as folder:
        print_stores(folder, loop)
        print_tracing(folder, ours.recv(), loop)
    ours.send("stop")
    server.join()


if __name__ == "__main__":
    main()
