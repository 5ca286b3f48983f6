import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_sync import (
    Agent,
    Conversation,
    ConversationConflictError,
    Deny,
    MemoryStore,
    RunError,
    ToolContext,
    deny_pattern,
    input_guardrail,
    tool,
)
from agent_sync.testing import ScriptedModel, call, say
from agent_sync.testing.invariants import check_run
from tests.conversation.support import FaultyStore, texts
from tests.support import raises

WAYS = {
    "blocking": lambda chat, *decisions, **options: chat.resume(*decisions, **options),
    "streamed": lambda chat, *decisions, **options: chat.resume_stream(*decisions, **options).result(),
}
both_ways = pytest.mark.parametrize("resume", WAYS.values(), ids=WAYS)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    @tool(needs_approval=True)
    def refund(amount: int) -> str:
        ran.append(amount)
        return "refunded"

    def mail() -> str:
        ran.append("mail")
        return "sent"

    return [refund, mail]


@pytest.fixture
def approval(server, open_chat, tools):
    """The decisions for a conversation that has paused."""
    server.script(say(calls=[("mail", {}), ("refund", {"amount": 5})]), lambda request: "Done")
    (pending,) = open_chat(tools=tools).stream("Go").result().pending
    return {pending.id: True}


@both_ways
def test_a_pause_is_resumed_by_another_copy(open_chat, tools, ran, approval, resume):
    chat, events = open_chat(tools=tools), []
    assert [(each.name, each.arguments) for each in chat.pending] == [("refund", {"amount": 5})]
    result = resume(chat, approval, on_event=events.append)
    check_run(events, result)
    assert ran == ["mail", 5] and texts(result.messages) == ["Go", "", "sent", "refunded", "Done"]
    assert open_chat().messages == chat.messages == result.messages
    assert chat.pending == open_chat().pending == ()


@both_ways
def test_of_many_approves_at_once_one_runs_the_tool(open_chat, tools, ran, approval, resume):
    barrier = threading.Barrier(8)

    def approve(chat):
        barrier.wait()
        try:
            return resume(chat, approval).status
        except ConversationConflictError:
            return "conflict"

    with ThreadPoolExecutor(8) as pool:
        outcomes = sorted(pool.map(approve, [open_chat(tools=tools) for _ in range(8)]))
    assert outcomes == ["completed"] + ["conflict"] * 7 and ran == ["mail", 5]
    with pytest.raises(ConversationConflictError, match="No call is pending"):
        resume(open_chat(tools=tools), approval)


def test_while_an_approved_tool_runs_another_approval_is_a_conflict(server, open_chat):
    @tool(needs_approval=True)
    def refund() -> str:
        other = open_chat(tools=[refund])
        assert other.is_running and not other.pending and texts(other.messages) == ["Go", ""]
        with pytest.raises(ConversationConflictError, match="someone has resumed"):
            other.resume(decisions)
        return "refunded"

    server.script(call("refund"), "Done")
    chat = open_chat(tools=[refund])
    decisions = {chat.prompt("Go").pending[0].id: True}
    assert texts(chat.resume(decisions).messages) == ["Go", "", "refunded", "Done"]


def test_a_wrong_decision_leaves_the_pause(open_chat, tools, ran, approval):
    chat = open_chat(tools=tools)
    for wrong in ({}, {"other": True}, dict.fromkeys(approval, "yes")):
        with pytest.raises(ValueError):
            chat.resume(wrong)
    assert open_chat().pending and not chat.is_running
    chat.resume(dict.fromkeys(approval, Deny("Too much.")))
    assert ran == ["mail"] and "Too much." in open_chat().messages[3].text


def test_a_new_prompt_abandons_the_pause_unless_it_is_blocked(open_chat, tools, ran, approval):
    stale, chat = open_chat(tools=tools), open_chat(guardrails=[input_guardrail(deny_pattern("secret"))])
    chat.prompt("A secret")
    assert chat.pending and open_chat().pending
    chat.prompt("Never mind")
    assert not chat.pending and not open_chat().pending and open_chat().messages == chat.messages
    with pytest.raises(ConversationConflictError):
        stale.resume(approval)
    assert ran == ["mail"]


def test_a_resumed_stream_that_is_dropped_unread_leaves_the_pause(open_chat, tools, ran, approval):
    chat = open_chat(tools=tools)
    chat.resume_stream(approval)
    assert not chat.is_running and ran == ["mail"]
    assert open_chat(tools=tools).resume(approval).content == "Done" and ran == ["mail", 5]


@pytest.mark.parametrize("lands", [False, True])
def test_a_claim_that_the_store_fails_runs_nothing_and_can_be_made_again(server, open_chat, tools, ran, lands):
    server.script(call("refund", amount=5), "Done")
    store = FaultyStore(lands=lands)
    chat = open_chat(store, tools=tools)
    approval = {chat.prompt("Go").pending[0].id: True}
    store.failing = [len(store.writes) + 1]
    with pytest.raises(OSError):
        chat.resume(approval)
    assert not ran
    assert chat.resume(approval).content == "Done" and ran == [5]


def test_a_pause_that_the_store_fails_is_an_error(server, open_chat, tools):
    server.script(call("refund", amount=5))
    store = FaultyStore(failing=[4])
    with pytest.raises(RunError) as caught:
        open_chat(store, tools=tools).prompt("Go")
    assert caught.value.__cause__ is store.error and not caught.value.result.pending


def test_a_pause_does_not_store_the_transcript_again(server, open_chat, store, tools):
    server.script(call("refund", amount=5))
    open_chat(tools=tools).prompt("long " * 10_000)
    assert len(store.head("c")) < 1000


def test_a_tools_question_and_then_a_sub_agents_approval_survive(server, open_chat, tools, ran):
    def ask_amount(ctx: ToolContext) -> str:
        return ctx.ask("How much?")

    clerk = Agent(ScriptedModel(call("refund", amount=7), "Refunded"), name="clerk", tools=tools)
    server.script(call("ask_amount"), call("clerk", task="Refund 7"), "Done")
    options = {"tools": [ask_amount, clerk.as_tool()]}
    open_chat(**options).prompt("Go")
    (question,) = open_chat().pending
    open_chat(**options).resume({question.id: "7"})
    (refund,) = open_chat().pending
    open_chat(**options).resume({refund.id: True})
    assert (question.question, ran) == ("How much?", [7])
    assert texts(open_chat().messages) == ["Go", "", "7", "", "Refunded", "Done"]


@pytest.mark.parametrize("reopened", [False, True])
def test_masking_arguments_for_display_does_not_change_what_is_approved(server, open_chat, reopened):
    @tool(needs_approval=True)
    def pay(card: dict[str, str]) -> str:
        return card["number"]

    server.script(call("pay", card={"number": "4242"}), "Paid")
    chat = open_chat(tools=[pay])
    [pending] = chat.prompt("Pay").pending
    chat = open_chat(tools=[pay]) if reopened else chat
    for shown in (pending, chat.pending[0], chat.messages[1].tool_calls[0]):
        shown.arguments["card"]["number"] = "****"
    assert chat.resume({pending.id: True}).new_messages[0].text == "4242"


def test_an_interrupt_before_the_resumed_run_begins_leaves_the_pause(monkeypatch):
    agent = Agent(ScriptedModel(call("pay"), "Hello"), tools=[tool(lambda: None, name="pay", needs_approval=True)])
    chat = Conversation(agent, store=(store := MemoryStore()))
    decisions = {chat.prompt("Go").pending[0].id: True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("agent_sync.conversation.live_run.LiveRun.invoke", raises(KeyboardInterrupt()))
        chat.resume(decisions)
    assert chat.pending and not chat.is_running
    assert chat.prompt("Hi").messages == Conversation(agent, store=store, id=chat.id).messages
