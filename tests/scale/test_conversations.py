"""Stored conversations, which the workers save."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("celery")

from celery import Celery

from agent_sync import Agent, Conversation, ConversationBusyError, ConversationConflictError, MemoryStore, RunError
from agent_sync.history.repair import OUTCOME_UNKNOWN
from agent_sync.integrations.celery import RemoteAgent, UnknownRunError
from agent_sync.integrations.celery.channel import Channel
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


def test_a_queued_run_has_the_lease_and_hears_steering(empty, server, desk):
    server.script("Oui.")
    run = empty.clerk.conversation("c").start("Remote", context=desk)
    local = Conversation(empty.clerk.agent, store=empty.store, id="c")
    with pytest.raises(ConversationBusyError):
        local.prompt("Hi", context=desk)
    local.steer("In French.")
    attached = local.attach()
    for _ in range(2):  # the second delivery does nothing
        empty.clerk.task(run.run_id)
    assert texts(read_to_end(run).messages) == texts(read_to_end(attached).messages) == ["Remote", "In French.", "Oui."]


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
    chat = empty.client(ttl=0.2, queue_timeout=1).clerk.conversation("c")
    chat.start("Hi", context=desk).cancel()
    assert chat.attach() is None and eventually(lambda: not empty.redis.keys())


@pytest.mark.parametrize(
    ("options", "status"),
    [({"timeout": 0.1}, "cancelled"), ({"cancellation_token": lambda: True}, "cancelled"), ({}, "error")],
)
def test_a_run_that_no_worker_takes_frees_the_conversation(empty, server, desk, options, status):
    chat = empty.client(queue_timeout=0.5).clerk.conversation("c")
    run = chat.start("Hi", context=desk, **options)
    assert read_to_end(run).status == chat.last_run.status == status and not chat.is_running
    empty.clerk.task(run.run_id)
    assert not server.requests


def test_it_edits_forks_and_calls_back_as_a_local_one_does(cluster, server, desk, name):
    server.script("A1", "A2", "A1 again", "In the fork")
    chat, shown, heard = cluster.clerk.conversation(name, owner="ann"), [], []
    chat.subscribe(heard.append)
    first, answer = chat.prompt("Q1", context=desk, on_stream=lambda chunk: shown.append(chunk.text)).messages
    assert shown == ["A1"] and heard[-1].result.content == "A1"
    chat.follow_up("Q2")
    assert texts(chat.retry(context=desk).messages) == ["Q1", "A1", "Q2", "A2"]
    fork = chat.fork(at=answer.id)
    chat.prompt("Edited", replacing=first.id, context=desk)
    assert (texts(chat.messages), chat.title) == (["Edited", "A1 again"], "Edited")
    assert texts(fork.prompt("Q3", context=desk).messages) == ["Q1", "A1", "Q3", "In the fork"]
    assert (type(fork), fork.owner) == (type(chat), "ann")
    with pytest.raises(PermissionError):
        cluster.clerk.conversation(name, owner="bob")


def test_redis_has_none_of_its_text_and_a_delete_leaves_nothing_to_attach_to(cluster, server, desk, name):
    server.script("A private answer")
    before = set(cluster.redis.keys())
    run_id = cluster.clerk.conversation(name).prompt("A private prompt", context=desk).run_id
    assert [cluster.redis.get(key) for key in set(cluster.redis.keys()) - before] == [name.encode()]
    assert texts(read_to_end(cluster.clerk.attach(run_id)).messages) == ["A private prompt", "A private answer"]
    cluster.store.delete(name)
    with pytest.raises(UnknownRunError):
        cluster.clerk.attach(run_id)


def test_a_killed_workers_text_is_in_the_store(empty, server, desk):
    worker = empty.add_worker(pool="threads")
    server.script(say("Hel", end="stall"))
    chat = empty.clerk.conversation("c")
    run = chat.start("Hi", context=desk)
    seen = read_until(run, "message_update")
    worker.kill()
    assert read_to_end(run, seen).messages == chat.messages and texts(chat.messages) == ["Hi", "Hel"]


def test_a_job_that_version_1_queued_still_runs(empty, server, desk):
    server.script("Hello.")
    job = {"format": "agent_sync.order", "version": 1, "prompts": [{"role": "user", "text": "Hi"}], "history": []}
    job |= {"checkpoint": None, "decisions": {}, "context": desk, "conversation": "c"}
    Channel(empty.clerk._hub, "old").create(json.dumps(job), None, None)
    empty.clerk.task("old")
    assert read_to_end(empty.clerk.attach("old")).messages == empty.clerk.conversation("c").messages
    assert texts(empty.clerk.conversation("c").messages) == ["Hi", "Hello."]


def test_tenants_are_kept_apart(empty):
    app, agent = Celery(broker=empty.broker.url, set_as_current=False), Agent(ScriptedModel("Noted."))

    def tenant(**task_options):
        return RemoteAgent(app, agent, redis_url=empty.server.url, store=MemoryStore(), task_options=task_options)

    first, second = tenant(), tenant(name="second")
    with pytest.raises(ValueError, match="another store"):
        tenant()
    runs = second.conversation("1").start("Secret"), second.start("Secret")
    assert first.conversation("1").attach() is None
    for run in runs:
        with pytest.raises(UnknownRunError):
            first.attach(run.run_id)
        run.cancel()
    app.close()


def test_bad_arguments(empty):
    with pytest.raises(TypeError, match="plain JSON"):
        empty.clerk.conversation("c").start("Hi", context=object())
    assert empty.store.ids() == []
    with pytest.raises(ValueError, match="pass store="):
        RemoteAgent(Celery(set_as_current=False), Agent(ScriptedModel()), redis_url=empty.server.url).conversation("c")
