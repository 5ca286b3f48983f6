"""Each client's own way to stop a run.

A way takes a URL, a prompt and a function to show text with, and returns three functions. The first runs the agent.
The second stops it from another thread; None stands for cancelling the asyncio task. The third takes what the run
returned or raised, and gives the text of the last message in the history that the SDK offers for the next turn.
"""

import asyncio
import threading
import uuid
from contextlib import closing
from functools import cache

from tests.benchmarks import clients
from tests.benchmarks.work import API_KEY, MODEL


@cache
def event_loop():
    """It keeps running after a run has returned, as a server's does, so that clean-up in the background can finish."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _ours(url, prompt, show, token, stop):
    agent = clients.load(clients.OURS).make_agent(url)

    def run():
        return agent.invoke(prompt, cancellation_token=token, on_stream=lambda chunk: show(chunk.text))

    return run, stop, lambda result: result.messages[-1].text


def our_token(url, prompt, show):
    from agent_sync import CancellationToken

    token = CancellationToken()
    return _ours(url, prompt, show, token, token.cancel)


def our_flag(url, prompt, show):
    flag = threading.Event()
    return _ours(url, prompt, show, flag, flag.set)


def _create(client, prompt):
    return client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": prompt}], stream=True)


def openai_close(url, prompt, show):
    """There is no stream to close until the headers are in, so until then the client is closed."""
    from openai import OpenAI

    closable = [OpenAI(base_url=url, api_key=API_KEY)]

    def run():
        closable.append(_create(closable[0], prompt))
        for chunk in closable[-1]:
            show(chunk.choices[0].delta.content)

    return run, lambda: closable[-1].close(), lambda _: ""


def openai_task(url, prompt, show):
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=url, api_key=API_KEY)

    async def run():
        async with await _create(client, prompt) as stream:
            async for chunk in stream:
                show(chunk.choices[0].delta.content)

    return run, None, lambda _: ""


def _agno(url):
    from agno.db.in_memory import InMemoryDb

    agent, run_id = clients.load("agno").make_agent(url, db=InMemoryDb()), str(uuid.uuid4())

    def last_text(_):
        saved = agent.get_run_output(run_id, session_id=run_id)
        return saved.messages[-1].content if saved and saved.messages else ""

    return agent, {"run_id": run_id, "session_id": run_id, "stream": True}, last_text


def agno_cancel_run(url, prompt, show):
    agent, options, last_text = _agno(url)

    def run():
        for event in agent.run(prompt, **options):
            show(event.content)

    return run, lambda: agent.cancel_run(options["run_id"]), last_text


def agno_task(url, prompt, show):
    agent, options, last_text = _agno(url)

    async def run():
        async for event in agent.arun(prompt, **options):
            show(event.content)

    return run, None, last_text


def openai_agents_cancel(url, prompt, show):
    from agents import Runner

    client = clients.load("openai-agents")
    agent, results = client.make_agent(url), []

    async def run():
        results.append(Runner.run_streamed(agent, prompt))
        async for text in client.texts(results[0]):
            show(text)

    def stop():
        event_loop().call_soon_threadsafe(results[0].cancel)

    return run, stop, lambda _: str(results[0].to_input_list()[-1]["content"])


def pydantic_ai_token(url, prompt, show):
    from pydantic_ai import CancellationToken

    agent, token = clients.load("pydantic-ai").make_agent(url), CancellationToken()

    async def run():
        async with agent.run_stream(prompt, cancellation_token=token) as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                show(text)

    return run, token.cancel, lambda cancelled: "".join(part.content for part in cancelled.all_messages()[-1].parts)


def _langchain(url, prompt, *callbacks):
    from langgraph.checkpoint.memory import InMemorySaver

    agent = clients.load("langchain").make_agent(url, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "1"}, "callbacks": list(callbacks)}
    options = {"input": {"messages": [("user", prompt)]}, "config": config, "stream_mode": "messages"}
    return agent, options, lambda _: agent.get_state(config).values["messages"][-1].content


def langchain_close(url, prompt, show):
    """A generator cannot be closed while it runs, so the caller leaves at its next chunk."""
    agent, options, last_text = _langchain(url, prompt)
    flag = threading.Event()

    def run():
        with closing(agent.stream(**options)) as stream:
            for chunk, _ in stream:
                if flag.is_set():
                    break
                show(chunk.content)

    return run, flag.set, last_text


def langchain_callback(url, prompt, show):
    from langchain_core.callbacks import BaseCallbackHandler

    flag = threading.Event()

    class Stopper(BaseCallbackHandler):
        raise_error = True

        def on_llm_new_token(self, token, **_):
            if flag.is_set():
                raise InterruptedError
            show(token)

    agent, options, last_text = _langchain(url, prompt, Stopper())
    return lambda: agent.invoke(options["input"], options["config"]), flag.set, last_text


def langchain_task(url, prompt, show):
    agent, options, last_text = _langchain(url, prompt)

    async def run():
        async for chunk, _ in agent.astream(**options):
            show(chunk.content)

    return run, None, last_text


TOKEN, FLAG = "`token.cancel()`", "a polled `threading.Event`"

WAYS = {
    clients.OURS: {TOKEN: our_token, FLAG: our_flag},
    "openai": {"`close()`": openai_close, "asyncio `task.cancel()`": openai_task},
    "agno": {"`cancel_run()`": agno_cancel_run, "asyncio `task.cancel()`": agno_task},
    "openai-agents": {"asyncio `result.cancel()`": openai_agents_cancel},
    "pydantic-ai": {"asyncio `token.cancel()`": pydantic_ai_token},
    "langchain": {
        "closing the stream": langchain_close,
        "a callback that raises": langchain_callback,
        "asyncio `task.cancel()`": langchain_task,
    },
}
