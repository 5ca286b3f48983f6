import pytest

from agent_sync import Limits, Media, RunError, deny_pattern, input_guardrail, tool
from agent_sync.testing import call, refuse, say
from agent_sync.testing.invariants import check_run
from tests.conversation.support import texts


def test_steering_waits_for_the_whole_batch_and_follow_ups_come_one_at_a_time(server, open_chat):
    def look() -> str:
        chat.follow_up("later")
        chat.steer("now")
        return "seen"

    server.script(say(calls=[("look", {}), ("look", {})]), "A", "B", "C")
    chat, events = open_chat(tools=[look]), []
    check_run(events, chat.prompt("Go", on_event=events.append))
    assert texts(open_chat().messages) == ["Go", "", "seen", "seen", "now", "now", "A", "later", "B", "later", "C"]


def test_steering_during_the_last_answer_gets_a_turn_before_any_follow_up(server, open_chat):
    server.script("A", "B", "C")
    chat = open_chat()
    chat.follow_up("later")
    chat.prompt("Go", on_stream=lambda chunk: chunk.text == "A" and chat.steer("now"))
    assert texts(chat.messages) == ["Go", "A", "now", "B", "later", "C"] and not chat.queued


def test_steering_while_idle_reaches_the_next_runs_first_call(server, open_chat):
    server.script("A")
    chat = open_chat()
    chat.steer(["Look", Media.from_bytes(b"png", "image/png")])
    assert texts(chat.queued) == ["Look"] and not chat.messages
    chat.prompt("Go")
    assert texts(chat.messages) == ["Go", "Look", "A"] and "image/png" in str(server.requests[0].body)


@pytest.mark.parametrize("send", ["steer", "follow_up"])
def test_input_guardrails_check_both(server, open_chat, send):
    server.script("A")
    chat = open_chat(guardrails=[input_guardrail(deny_pattern("secret"))])
    result = chat.prompt("Go", on_stream=lambda chunk: getattr(chat, send)("my secret"))
    assert result.status == "blocked" and len(server.requests) == 1
    assert texts(open_chat().messages) == ["Go", "A"] and not chat.queued


def test_a_cancel_drops_the_queue(server, open_chat):
    server.script(say("Hel", end="stall"), "B")
    chat = open_chat()
    chat.follow_up("later")
    chat.prompt("Go", on_stream=lambda chunk: (chat.steer("now"), chat.cancel()))
    chat.prompt("Other")
    assert texts(chat.messages) == ["Go", "Hel", "Other", "B"]


def test_the_queue_outlasts_an_error_and_a_pause(server, open_chat):
    @tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    server.script(refuse(400), call("pay"), "A", "B")
    chat = open_chat(tools=[pay])
    chat.follow_up("later")
    with pytest.raises(RunError):
        chat.prompt("Go")
    (pending,) = chat.retry().pending
    chat.steer("now")
    chat.resume({pending.id: True})
    assert texts(open_chat().messages) == ["Go", "", "paid", "now", "A", "later", "B"]


def test_follow_ups_count_against_the_turn_limit(server, open_chat):
    server.script(lambda request: "A")
    chat = open_chat(limits=Limits(max_turns=2))
    result = chat.prompt("Go", on_stream=lambda chunk: chat.follow_up("more"))
    assert (result.limit, len(server.requests)) == ("max_turns", 2)


@pytest.mark.parametrize("remark", [None, " ", {"role": "assistant", "content": "I agree."}])
def test_only_a_user_can_steer(open_chat, remark):
    with pytest.raises(ValueError):
        open_chat().steer(remark)
