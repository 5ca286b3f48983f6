import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_sync import (
    Agent,
    CancellationToken,
    Conversation,
    ConversationBusyError,
    Limits,
    MemoryStore,
    Plugin,
    RunError,
)
from agent_sync.testing import ScriptedModel, call, refuse, say, silence
from agent_sync.testing.invariants import check_run
from tests.conversation.support import on_thread, texts

WAYS = {
    "prompt": lambda chat, text, **options: chat.prompt(text, **options),
    "stream": lambda chat, text, **options: chat.stream(text, **options).result(),
    "start": lambda chat, text, **options: chat.start(text, **options).result(),
}
every_way = pytest.mark.parametrize("ask", WAYS.values(), ids=WAYS)


def look() -> str:
    return "seen"


@every_way
def test_each_run_continues_the_last(server, open_chat, ask):
    server.script("One", "Two")
    chat, events = open_chat(), []
    ask(chat, "1")
    chat.subscribe(events.append)
    result = ask(chat, "2")
    check_run(events, result)
    assert texts(chat.messages) == ["1", "One", "2", "Two"] and not chat.is_running
    assert open_chat().messages == chat.messages == result.messages
    assert [message["content"] for message in server.requests[1].body["messages"]] == ["1", "One", "2"]


def test_it_needs_no_store_and_hands_out_copies():
    opening = [{"role": "system", "content": "Be brief."}]
    chat = Conversation(Agent(ScriptedModel("Hello")), messages=opening)
    chat.prompt("Hi").messages.clear()
    chat.messages.clear()
    chat.reload()
    assert texts(chat.messages) == ["Be brief.", "Hi", "Hello"] and len(opening) == 1


@pytest.mark.parametrize(
    ("third", "limits", "status"), [(refuse(400), None, "error"), (call("look"), Limits(max_turns=3), "limited")]
)
def test_two_good_tool_rounds_outlast_an_error_or_a_limit(server, open_chat, third, limits, status):
    ran = []

    def look() -> str:
        ran.append(1)
        return "seen"

    server.script(call("look"), call("look"), third, "Done")
    result = open_chat(tools=[look], limits=limits).stream("Go").result()
    assert result.status == status and result.usage.output_tokens >= 10
    chat = open_chat(tools=[look])
    assert texts(chat.messages) == ["Go", "", "seen", "", "seen"]
    assert chat.retry().content == "Done" and len(ran) == 2


def test_a_cut_call_adds_an_estimate_to_the_known_usage(server, open_chat):
    server.script(call("look"), say("Half an ans", end="stall"))
    chat = open_chat(tools=[look])
    usage = chat.prompt("Go", on_stream=lambda chunk: chat.cancel()).usage
    known, cut = (message.usage for message in open_chat().messages if message.role == "assistant")
    assert (known.output_tokens, known.estimated, cut.estimated) == (5, False, True)
    assert usage == known + cut and usage.output_tokens > 5


def test_ctrl_c_hangs_up_and_keeps_the_text(server, open_chat):
    def interrupt(chunk):
        raise KeyboardInterrupt

    server.script(say("Hel", end="stall"), "Next")
    chat = open_chat()
    with pytest.raises(KeyboardInterrupt):
        chat.prompt("Hi", on_stream=interrupt)
    assert server.requests[0].hung_up.wait(5) and texts(open_chat().messages) == ["Hi", "Hel"]
    assert chat.prompt("Go on").content == "Next"


def test_a_cut_answer_stays_until_a_retry_replaces_it(server, open_chat):
    server.script(say("Hel", end="drop"), refuse(400), "Hello")
    with pytest.raises(RunError):
        open_chat().prompt("Hi")
    chat = open_chat()
    with pytest.raises(RunError):
        chat.retry()
    assert texts(chat.messages) == texts(open_chat().messages) == ["Hi", "Hel"]
    chat.retry()
    assert texts(chat.messages) == texts(open_chat().messages) == ["Hi", "Hello"]
    with pytest.raises(ValueError, match="finished answer"):
        chat.retry()


def test_a_cancel_belongs_to_one_run(server, open_chat):
    server.script(silence(), "Two")
    chat = open_chat()
    chat.cancel()
    run = chat.start("1")
    request = server.wait_for_request()
    assert chat.is_running and not chat.wait_for_idle(0)
    chat.cancel("stop button")
    assert chat.wait_for_idle(5) and request.hung_up.wait(5) and run.result().cancelled.reason == "stop button"
    chat.cancel()
    assert chat.prompt("2").content == "Two"


def test_of_twenty_threads_on_one_conversation_one_runs(server, open_chat):
    server.script(silence())
    chat, barrier = open_chat(), threading.Barrier(20)

    def ask(number):
        barrier.wait()
        try:
            return chat.start(str(number))
        except ConversationBusyError:
            return None

    with ThreadPoolExecutor(20) as pool:
        (run,) = filter(None, pool.map(ask, range(20)))
    server.wait_for_request()
    for refused in (chat.retry, chat.stream, lambda: chat.resume({})):
        with pytest.raises(ConversationBusyError):
            refused()
    run.close()
    assert len(open_chat().messages) == 1


def test_one_agent_and_store_serve_twenty_conversations_and_a_cancel_stops_one(server, store):
    def echo(request):
        text = request.body["messages"][-1]["content"]
        return say(f"re {text}", end="stall" if text == "7" else "finish")

    def ask(name):
        chat = Conversation(agent, store=store, id=name)
        return chat.prompt(name, on_stream=lambda chunk: name == "7" and chat.cancel()).status

    server.script(echo)
    agent, names = Agent(server.model()), [str(number) for number in range(20)]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ask, names)) == ["completed"] * 7 + ["cancelled"] + ["completed"] * 12
    for name in names:
        assert texts(Conversation(agent, store=store, id=name).messages) == [name, f"re {name}"]


@pytest.mark.parametrize("drop_on", [lambda drop: drop(), on_thread], ids=["its thread", "a foreign thread"])
def test_a_dropped_stream_hangs_up_frees_the_conversation_and_keeps_its_text(server, open_chat, drop_on):
    class Ending(Plugin):
        def session_end(self, run, result):
            ended_on.append(threading.current_thread())

    server.script(say("Hel", end="stall"), "Next")
    chat, ended_on = open_chat(plugins=[Ending()]), []
    held = [chat.stream("Hi")]
    while next(held[0]).type != "message_update":
        pass
    drop_on(held.clear)
    assert server.requests[0].hung_up.wait(5) and not chat.is_running
    assert texts(open_chat().messages) == ["Hi", "Hel"] and ended_on == [threading.current_thread()]
    assert chat.prompt("Go on").content == "Next"


@pytest.mark.parametrize("then", [lambda chat: chat.wait_for_idle(5), lambda chat: chat.prompt("Go on")])
@pytest.mark.parametrize("on", [lambda job: job(), on_thread], ids=["its thread", "a foreign thread"])
def test_a_cancelled_stream_that_nobody_iterates_is_ended(server, open_chat, then, on):
    server.script(say("Hel", end="stall"), "Next")
    chat = open_chat()
    run = chat.stream("Hi")
    while next(run).type != "message_update":
        pass
    chat.cancel()
    assert on(lambda: then(chat)) and run.done
    assert texts(open_chat().messages)[:2] == ["Hi", "Hel"]


def test_a_stream_that_was_never_used_gives_way_and_then_fails(server, open_chat):
    server.script("Two")
    chat, heard = open_chat(), []
    chat.stream("dropped")
    held = chat.stream("held")
    with pytest.raises(ConversationBusyError):
        open_chat().prompt("From another request")
    chat.prompt("2")
    chat.subscribe(heard.append)
    assert isinstance(held.result().error, ConversationBusyError) and not heard
    assert texts(open_chat().messages) == texts(chat.messages) == ["2", "Two"]


def test_a_cancel_reaches_a_stream_before_its_first_use(server, open_chat):
    chat = open_chat()
    run = chat.stream("Hi")
    chat.cancel()
    assert run.result().status == "cancelled" and not server.requests and not chat.messages


def test_waiting_on_the_consumers_own_thread_takes_the_steps(server, open_chat):
    server.script("Hello")
    chat = open_chat()
    run = chat.stream("Hi")
    next(run)
    assert chat.wait_for_idle() and "".join(run.iter_text()) == "Hello"


@every_way
def test_a_tool_can_neither_wait_for_nor_prompt_its_own_conversation(server, open_chat, ask):
    def reenter() -> str:
        with pytest.raises(RuntimeError, match="own tool"):
            chat.wait_for_idle()
        with pytest.raises(ConversationBusyError):
            chat.prompt("Again")
        return "refused"

    server.script(call("reenter"), "Done")
    chat = open_chat(tools=[reenter])
    assert texts(ask(chat, "Go").messages) == ["Go", "", "refused", "Done"]


def test_subscribers_hear_of_a_message_after_the_store_has_it(server, open_chat):
    server.script("One", "Two")
    chat, stored = open_chat(), []
    unsubscribe = chat.subscribe(
        lambda event: event.type == "message_end" and stored.append(texts(open_chat().messages))
    )
    chat.start("1")
    assert chat.wait_for_idle(5)
    unsubscribe()
    unsubscribe()
    chat.prompt("2")
    assert stored == [["1"], ["1", "One"]]


def test_a_subscriber_may_prompt_again_at_the_end(server, open_chat):
    server.script("One", "Two")
    chat = open_chat()
    chat.subscribe(lambda event: event.type == "agent_end" and len(chat.messages) == 2 and chat.prompt("2"))
    chat.prompt("1")
    assert texts(chat.messages) == ["1", "One", "2", "Two"]


@pytest.mark.parametrize(("error", "raised"), [(ValueError(), RunError), (SystemExit(), SystemExit)])
def test_a_subscriber_that_raises_ends_the_run_and_the_others_still_hear_it_all(server, open_chat, error, raised):
    def crash(event):
        if event.type == "message_update":
            raise error

    server.script(say("Hel", end="stall"))
    chat, events = open_chat(), []
    chat.subscribe(crash)
    chat.subscribe(events.append)
    with pytest.raises(raised):
        chat.prompt("Hi")
    check_run(events, events[-1].result)
    assert texts(open_chat().messages) == ["Hi", "Hel"] and not chat.is_running


def test_bad_arguments_raise_from_the_call_and_leave_it_idle(open_chat):
    chat = open_chat()
    for error, words, attempt in [
        (TypeError, "needs an Agent", lambda: Conversation("openai:gpt-5-mini")),
        (TypeError, "must be a store", lambda: Conversation(chat.agent, store="chats.db")),
        (TypeError, "must be a store", lambda: Conversation(chat.agent, store=MemoryStore)),
        (TypeError, "pass str", lambda: Conversation(chat.agent, id=7)),
        *(
            (ValueError, "printable", lambda id=id: Conversation(chat.agent, id=id))
            for id in ("", "a\0", "a ", "a" * 256)
        ),
        (TypeError, "own history", lambda: chat.start("Hi", history=[])),
        (TypeError, "listener", lambda: chat.subscribe(None)),
        (TypeError, "seconds", lambda: chat.wait_for_idle("1")),
        (ValueError, "blank", lambda: chat.prompt(" ")),
        (ValueError, "nothing to answer", chat.retry),
    ]:
        with pytest.raises(error, match=words):
            attempt()
        assert not chat.is_running and chat.wait_for_idle(0)


def test_a_finished_conversation_and_its_store_need_no_collector():
    store = MemoryStore()
    chat, alive = Conversation(Agent(ScriptedModel("Hello")), store=store), weakref.ref(store)
    gc.disable()
    try:
        chat.prompt("Hi", cancellation_token=CancellationToken())
        del chat, store
        assert alive() is None
    finally:
        gc.enable()


def test_a_notebook_shows_the_text_escaped():
    chat = Conversation(Agent(ScriptedModel("<script>alert(1)</script>")))
    chat.prompt("Hi there")
    assert "Hi there" in chat._repr_html_() and "<script>" not in chat._repr_html_()


def test_a_run_imports_none_of_the_features_that_it_does_not_use():
    source = """
import sys
from agent_sync import Agent, TextDelta
class Model:
    name = provider = api = "m"
    def stream(self, request, token): yield TextDelta("Hello")
Agent(Model()).invoke("Hi")
print([name for name in sys.modules if any(word in name for word in ("conversation", "stores", ".tracing", "sql"))])
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "[]"


def test_an_async_subscriber_is_refused_rather_than_never_awaited(open_chat):
    async def listener(event): ...

    with pytest.raises(TypeError, match="async"):
        open_chat().subscribe(listener)
