"""Stored conversations, which the workers save."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("celery")

from celery import Celery

from agent_sync import Agent, Conversation, ConversationBusyError, ConversationConflictError, RunError
from agent_sync.history.repair import OUTCOME_UNKNOWN
from agent_sync.integrations.celery import RemoteAgent
from agent_sync.testing import ScriptedModel, call, refuse, say
from tests.scale.checks import read_to_end, read_until
from tests.support import PATIENCE, eventually, texts


@pytest.fixture
def name():
    return os.urandom(8).hex()


def test_the_worker_saves_it_and_a_local_conversation_can_go_on(cluster, server, desk, name):
    server.script("One.", refuse(400), "Two.", "Three.")
    chat = cluster.clerk.conversation(name)
    assert (chat.messages, chat.attach(), chat.is_running) == ([], None, False)
    chat.start("1", context=desk)
    assert cluster.client().clerk.conversation(name).wait_for_idle(30)
    with pytest.raises(RunError):
        chat.prompt("2", context=desk)
    assert texts(chat.retry(context=desk).messages) == ["1", "One.", "2", "Two."]
    Conversation(cluster.clerk.agent, store=cluster.store, id=name).prompt("3", context=desk)
    assert texts(chat.messages) == ["1", "One.", "2", "Two.", "3", "Three."]


def test_any_process_finds_its_run_and_stops_it(cluster, server, desk, name):
    server.script(say("Hel", end="stall"), "Hello.")
    cluster.clerk.conversation(name).stream("Hi", context=desk)
    chat = cluster.client().clerk.conversation(name)
    run = chat.attach()
    seen = read_until(run, "message_update")
    assert chat.is_running and not chat.wait_for_idle(0.01)
    with pytest.raises(ConversationBusyError):
        chat.start("Again", context=desk)
    chat.cancel()
    assert server.requests[0].hung_up.wait(PATIENCE)
    assert read_to_end(run, seen).messages == chat.messages
    chat.cancel()
    assert texts(chat.prompt("Again", context=desk).messages) == ["Hi", "Hel", "Again", "Hello."]


def test_one_of_many_approvals_wins(cluster, server, desk, name):
    server.script(call("refund", cents=5), "Done.")
    chat = cluster.clerk.conversation(name)
    assert chat.prompt("Refund", context=desk).pending == chat.pending
    decisions = {chat.pending[0].id: True}
    with pytest.raises(ValueError, match="no decision"):
        chat.resume({}, context=desk)

    def approve(_):
        try:
            return chat.resume(decisions, context=desk).status
        except (ConversationBusyError, ConversationConflictError):
            return "refused"

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(approve, range(6))) == ["completed"] + ["refused"] * 5
    assert (approve(None), chat.pending, desk.lines()) == ("refused", (), ["refund 5"])
    assert texts(chat.messages) == ["Refund", "", "refunded", "Done."]


def test_a_change_while_the_run_is_queued_is_a_conflict(empty, server, desk):
    server.script("Local.")
    run = empty.clerk.conversation("c").start("Remote", context=desk)
    local = Conversation(empty.clerk.agent, store=empty.store, id="c")
    local.prompt("Hi", context=desk)
    with pytest.raises(ConversationConflictError):
        empty.clerk.task(run.run_id)
    assert type(read_to_end(run).error) is ConversationConflictError
    assert texts(empty.clerk.conversation("c").messages) == ["Hi", "Local."]


def test_it_goes_on_after_its_worker_was_killed(empty, server, desk):
    worker = empty.add_worker(pool="threads")
    server.script(say(calls=[("charge", {}), ("hold", {})]), "Done.")
    chat = empty.clerk.conversation("c")
    chat.start("Pay", context=desk)
    desk.wait_for("holding")
    worker.kill()
    assert eventually(lambda: not chat.is_running)
    run = chat.start(context=desk)
    empty.clerk.task(run.run_id)
    assert texts(read_to_end(run).messages) == texts(chat.messages) == ["Pay", "", "charged", OUTCOME_UNKNOWN, "Done."]
    assert desk.lines() == ["charge", "hold"]


def test_its_keys_expire(empty, desk):
    chat = empty.client(ttl=0.2).clerk.conversation("c")
    chat.start("Hi", context=desk).cancel()
    assert eventually(lambda: not empty.redis.keys())
    assert chat.attach() is None


def test_bad_arguments(empty):
    with pytest.raises(TypeError, match="on_event is not an option of a remote run"):
        empty.clerk.conversation("c").start("Hi", on_event=print)
    with pytest.raises(ValueError, match="pass store="):
        RemoteAgent(Celery(set_as_current=False), Agent(ScriptedModel()), redis_url=empty.server.url).conversation("c")
