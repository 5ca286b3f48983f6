import itertools
import json
import sys
import threading
from collections import defaultdict
from contextvars import ContextVar
from functools import partialmethod

import pytest

from agent_sync import (
    Agent,
    Conversation,
    ConversationConflictError,
    CustomMessage,
    MemoryStore,
    RunError,
    deny_pattern,
    input_guardrail,
)
from agent_sync.testing import ScriptedModel, call, say
from agent_sync.testing.invariants import check_run
from tests.conversation.support import FaultyStore, texts


def test_every_copy_goes_on_from_what_the_others_have_said(server, open_chat):
    server.script("One", "Two", "Three")
    first, second = open_chat(), open_chat()
    first.prompt("1")
    second.prompt("2")
    assert texts(first.prompt("3").messages) == texts(second.messages) == ["1", "One", "2", "Two", "3", "Three"]


def test_a_refused_first_prompt_leaves_no_conversation(open_chat, store):
    chat = open_chat(guardrails=[input_guardrail(deny_pattern("secret"))])
    assert chat.prompt("A secret").status == "blocked" and store.ids() == []
    chat.stream("Never read")
    assert not chat.is_running and store.ids() == []


def test_a_deleted_conversation_is_not_revived_or_confused_with_its_successor(server, open_chat, store):
    server.script(lambda request: "Reply")
    chat = open_chat()
    chat.prompt("Same")
    store.delete("c")
    with pytest.raises(ConversationConflictError):
        chat.prompt("Late")
    assert store.ids() == []
    open_chat().prompt("Same")
    with pytest.raises(ConversationConflictError, match="reload"):
        chat.prompt("Late")
    chat.reload()
    assert texts(chat.prompt("Late").messages) == ["Same", "Reply", "Late", "Reply"]


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("number", [2, 3, 4, 5, 6])
def test_a_store_that_raises_once_ends_the_run_and_loses_nothing(server, open_chat, number, error, lands):
    def look() -> str:
        ran.append(1)
        return "seen"

    server.script(call("look"), "Done")
    store, ran, events = FaultyStore([number], error(), lands), [], []
    chat = open_chat(store, tools=[look])
    with pytest.raises((RunError, KeyboardInterrupt)) as caught:
        chat.prompt("Go", on_event=events.append)
    assert store.error in (caught.value, caught.value.__cause__)
    check_run(events, events[-1].result)
    assert open_chat(store).messages == chat.messages == events[-1].result.messages
    assert len(ran) == (number > 3)  # a tool starts only once its call is stored


def test_what_a_broken_store_missed_goes_with_its_next_write(server, open_chat):
    server.script("One", "Two")
    store = FaultyStore(failing=range(3, 10_000))
    chat = open_chat(store)
    assert chat.start("1").result().error is store.error and texts(open_chat(store).messages) == ["1"]
    store.failing = ()
    chat.prompt("2")
    assert texts(open_chat(store).messages) == ["1", "One", "2", "Two"]


@pytest.mark.parametrize("fault", ["failure", "conflict"])
def test_a_cut_text_that_cannot_be_saved_makes_the_run_an_error(server, open_chat, fault):
    server.script(say("Hel", end="stall"))
    store, events = FaultyStore(), []
    run = open_chat(store).stream("Hi", on_event=events.append)
    with pytest.raises(RunError) as caught:
        for _ in run.iter_text():
            if fault == "failure":
                store.failing = range(10_000)
            else:
                store.delete("c")
            run.cancel()
    assert isinstance(caught.value.__cause__, OSError if fault == "failure" else ConversationConflictError)
    check_run(events, run.result())
    store.failing = ()
    assert texts(open_chat(store).messages) == (["Hi", "Hel"] if fault == "failure" else [])


def test_a_turn_writes_only_its_own_messages_and_reads_none():
    history = [{"role": role, "content": "old"} for role in ("user", "assistant") * 2500]
    store = FaultyStore()
    chat = Conversation(Agent(ScriptedModel("Hello", "Hello")), messages=history, store=store)
    chat.prompt("Hi")
    store.rows = None
    chat.prompt("Hi")
    assert [len(rows) for rows in store.writes] == [5000, 1, 1, 1, 1]


def test_opening_messages_begin_a_conversation_and_never_replace_one(store):
    agent, opening = Agent(ScriptedModel("Hello")), [{"role": "system", "content": "Be brief."}]
    chat = Conversation(agent, messages=opening, store=store)
    chat.prompt("Hi")
    assert Conversation(agent, messages=opening, store=store, id=chat.id).messages == chat.messages
    with pytest.raises(ValueError, match="other messages"):
        Conversation(agent, messages=[{"role": "user", "content": "Other"}], store=store, id=chat.id)


def test_two_requests_may_begin_the_same_conversation_at_once():
    class Overtaken(FaultyStore):
        def write(self, id, old_head, new_head, keep, rows):
            super().write(id, old_head, new_head.replace('"serial":"', '"serial":"other'), keep, rows)
            return super().write(id, old_head, new_head, keep, rows)

    opening = [{"role": "system", "content": "Be brief."}]
    assert texts(Conversation(Agent(ScriptedModel()), messages=opening, store=Overtaken()).messages) == ["Be brief."]


def test_a_history_that_the_openai_package_left_is_imported(server, open_chat, store):
    chat_types = pytest.importorskip("openai.types.chat")
    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
    history = [
        {"role": "user", "content": [{"type": "text", "text": "Look"}], "name": "ann", "sent_at": 1},
        chat_types.ChatCompletionMessage(role="assistant", content=None, tool_calls=calls).model_dump(),
        {"role": "tool", "tool_call_id": "a", "content": "seen"},
    ]
    Conversation(Agent(server.model()), messages=history, store=store, id="c")
    server.script("Done")
    open_chat().retry()
    look, _, seen, unknown, done = texts(open_chat().messages)
    assert (look, seen, done) == ("Look", "seen", "Done") and unknown.startswith("Outcome unknown")


def test_ctrl_c_at_any_call_leaves_the_conversation_idle_whole_and_in_step_with_its_store():
    """Python delivers a signal as a function begins or a call returns; this tries each such place in our modules."""

    def interrupt_at(place):
        places = itertools.count()

        def profile(frame, event, argument):
            is_ours = any(f"agent_sync/{name}/" in frame.f_code.co_filename for name in ("conversation", "stores"))
            if is_ours and event in ("call", "c_return") and next(places) == place:
                raise KeyboardInterrupt

        return profile

    def look() -> str:
        return "seen"

    for place in itertools.count():
        store = FaultyStore()
        model = ScriptedModel(lambda request: call("look") if request.messages[-1].text == "Go" else "Done")
        chat = Conversation(Agent(model, tools=[look]), store=store)
        sys.setprofile(interrupt_at(place))
        try:
            chat.prompt("Go")
            break
        except KeyboardInterrupt:
            assert not chat.is_running and chat.wait_for_idle(1), place
        finally:
            sys.setprofile(None)
        result = chat.prompt("Again")
        assert Conversation(chat.agent, store=store, id=chat.id).messages == chat.messages == result.messages, place
    assert place > 50


@pytest.mark.parametrize("data", ["half \ud83d", 10**30, 0.1 + 0.2, float("inf"), json.loads("[" * 220 + "]" * 220)])
def test_unusual_data_is_opened_as_it_was_saved(data):
    agent, store, messages = Agent(ScriptedModel()), MemoryStore(), [CustomMessage(data=data)]
    Conversation(agent, messages=messages, store=store, id="one")
    assert Conversation(agent, store=store, id="one").messages == messages


@pytest.mark.parametrize("first", ["Whole", say("Cut", end="drop")], ids=["added to", "replaced"])
def test_a_write_that_lands_while_messages_are_read_is_not_taken_for_damage(first):
    store, agent = MemoryStore(), Agent(ScriptedModel(first, "Second"))
    writer, reader = (Conversation(agent, store=store, id="c") for _ in range(2))
    writer.stream("1").result()

    def rows_between(*arguments):
        del store.rows_between
        writer.prompt("2" if first == "Whole" else None)
        return store.rows_between(*arguments)

    store.rows_between = rows_between
    assert reader.messages == writer.messages and reader.messages[-1].text == "Second"


@pytest.mark.parametrize("local", ["thread", "context"])
def test_a_store_of_your_own_may_depend_on_the_thread_or_the_context(local):
    """The first is what a store on an ORM looks like inside a transaction, and the second one for each tenant."""
    tenant, stores = ContextVar("tenant", default="nobody"), defaultdict(MemoryStore)

    class Routed:
        def _call(self, name, *arguments):
            return getattr(stores[threading.get_ident() if local == "thread" else tenant.get()], name)(*arguments)

        head, rows, write = partialmethod(_call, "head"), partialmethod(_call, "rows"), partialmethod(_call, "write")
        ids, delete = partialmethod(_call, "ids"), partialmethod(_call, "delete")

    tenant.set("acme")
    chat = Conversation(Agent(ScriptedModel(say(*"abc", gap=0.1))), store=Routed())
    assert chat.stream("Hi").result().messages == chat.messages and chat.messages[-1].text == "abc"
    assert sum(len(each.ids()) for each in list(stores.values())) == 1
