import pytest

from agent_sync import (
    Agent,
    Plugin,
    create_smart_agent,
    deny_pattern,
    dump_messages,
    input_guardrail,
    load_messages,
    output_guardrail,
)
from agent_sync.plugins.handoffs import Handoffs
from agent_sync.testing import ScriptedModel, call, say
from tests.smart.support import is_sendable, of_type, refund, results, text_of

TO_BILLING = call("transfer_to_billing")


def billing(*replies, **options):
    return Agent(ScriptedModel(*replies), name="billing", instructions="You bill.", **options)


def triage(target, *replies, plugins=(), **options):
    model = ScriptedModel(*(replies or [TO_BILLING]))
    return Agent(model, name="triage", instructions="You sort.", plugins=[Handoffs(target), *plugins], **options)


class Log(Plugin):
    def __init__(self):
        self.seen = []

    def session_start(self, run):
        self.seen.append("start")

    def after_model(self, run, message):
        self.seen.append(run.name)

    def session_end(self, run, result):
        self.seen.append("end")


def test_the_target_takes_over_and_keeps_the_conversation():
    target, events = billing("Paid.", "Still me.", tools=[refund]), []
    front = triage(target)
    first = front.invoke("My bill", on_event=events.append)
    request = target.model.requests[0]
    assert (request.instructions, request.messages[0].text) == ("You bill.", "My bill")
    assert [tool.name for tool in request.tools] == ["refund", "transfer_back"]
    assert [(e.from_agent, e.to_agent) for e in of_type(events, "handoff")] == [("triage", "billing")]

    second = front.invoke("And?", history=load_messages(dump_messages(first.messages)))
    assert (second.content, second.extras["agent"], len(front.model.requests)) == ("Still me.", "billing", 1)


def test_a_conversation_goes_onward_and_back_and_each_plugin_starts_and_ends_once():
    own, guest = Log(), Log()
    legal = Agent(ScriptedModel(call("transfer_back")), name="legal")
    target = billing(call("transfer_to_legal"), "Paid.", plugins=[guest, own, Handoffs(legal)])
    front = triage(target, TO_BILLING, "Back.", TO_BILLING, plugins=[own])
    first = front.invoke("Go")
    assert (first.content, front.model.requests[-1].instructions) == ("Back.", "You sort.")
    assert own.seen == ["start", "triage", "billing", "legal", "triage", "end"]
    assert guest.seen == ["start", "billing", "end"]
    assert front.invoke("Again", history=first.messages).content == "Paid."
    assert guest.seen == ["start", "billing", "end"] * 2


def test_the_way_back_can_be_closed():
    target = billing("Paid.")
    Agent(ScriptedModel(TO_BILLING), plugins=[Handoffs(target, hand_back=False)]).invoke("Go")
    assert target.model.requests[0].tools == ()


def test_only_the_first_transfer_of_a_turn_stands():
    other = Agent(ScriptedModel(), name="other")
    model = ScriptedModel(say(calls=[("transfer_to_billing", {}), ("transfer_to_other", {})]))
    result = Agent(model, plugins=[Handoffs(billing("Paid."), other)]).invoke("Go")
    assert result.content == "Paid." and [m.is_error for m in results(result)] == [False, True]


def test_the_targets_input_guardrail_is_asked_before_the_transfer_and_on_later_turns():
    target = billing("Paid.", guardrails=[input_guardrail(deny_pattern("fraud", "No."))])
    refused = triage(target).invoke("fraud")
    assert (refused.status, refused.extras["agent"], target.model.requests) == ("blocked", "triage", [])
    assert results(refused)[0].is_error and is_sendable(refused.messages)
    front = triage(target)
    later = front.invoke("fraud", history=front.invoke("Go").messages)
    assert (later.status, later.new_messages) == ("blocked", [])


@pytest.mark.parametrize("whose", ["target", "first"])
def test_either_agents_output_guardrail_checks_the_final_text(whose):
    class Append(Plugin):
        def after_model(self, run, message):
            return message.replace(text="secret") if message.text else None

    guarded = {"guardrails": [output_guardrail(deny_pattern("secret"))]}
    target = billing("Fine.", plugins=[Append()], **(guarded if whose == "target" else {}))
    stream = triage(target, **(guarded if whose == "first" else {})).stream("Go")
    assert list(stream.iter_text()) == [] and stream.result().status == "blocked"


def test_the_output_type_is_the_holders_or_else_the_first_agents():
    assert triage(billing("[1]", output_type=list[int]), output_type=bool).invoke("Go").output == [1]
    assert triage(billing("true"), output_type=bool).invoke("Go").output is True
    for first_type, output in ((bool, True), (None, "true")):
        target = billing(call("transfer_back"), output_type=list[int])
        front = triage(target, TO_BILLING, "true", output_type=first_type)
        assert front.invoke("Go").output == output
        assert front.model.requests[0].output_schema == front.model.requests[1].output_schema


def test_a_pause_resumes_in_the_target():
    paused = triage(billing(call("refund", order="A"), tools=[refund])).invoke("Go")
    result = triage(billing("Paid.", tools=[refund])).resume(paused.checkpoint, {paused.pending[0].id: True})
    assert (results(result)[-1].text, result.content) == ("Refunded A.", "Paid.")


def test_a_call_paused_in_the_turn_of_a_transfer_still_belongs_to_its_maker():
    asks = say(calls=[("refund", {"order": "A"}), ("transfer_to_billing", {})])
    front = triage(billing("Paid."), asks, tools=[refund])
    paused = front.invoke("Go")
    result = front.resume(paused.checkpoint, {paused.pending[0].id: True})
    assert (results(result)[0].text, result.content) == ("Refunded A.", "Paid.")


def test_a_cancel_hangs_up_the_target_which_still_holds_the_conversation(server):
    server.script(say("Hal", end="stall"), "Whole.")
    front = triage(Agent(server.model(), name="billing"))
    with front.stream("Go") as stream:
        next(stream.iter_text())
    assert server.requests[0].hung_up.wait(5) and stream.result().failure.provider == "openai-compatible"
    assert front.invoke(history=stream.result().messages).content == "Whole."


def test_between_smart_agents_the_holder_compacts_once_and_stays_the_holder():
    plan = call("update_plan", steps=[{"step": "Pay"}])
    model = ScriptedModel(plan, say("word " * 900, input_tokens=3000), "Gist.", "Paid.", "Again.")
    target = create_smart_agent(model, name="billing", compact_at_tokens=2000)
    front, events = create_smart_agent(ScriptedModel(TO_BILLING), handoffs=[target]), []
    history = []
    for prompt in ("Go", "More", "And?"):
        history = front.invoke(prompt, history=history, on_event=events.append).messages
    assert history[-1].text == "Again." and "Gist." in text_of(model.requests[-1])
    assert [len(of_type(events, kind)) for kind in ("plan_updated", "compacted", "handoff")] == [1, 1, 1]


def test_a_plain_target_borrows_the_tools_of_the_first_agents_plugins():
    target = billing("Paid.")
    create_smart_agent(ScriptedModel(TO_BILLING), handoffs=[target], tools=[refund]).invoke("Go")
    names = [tool.name for tool in target.model.requests[0].tools]
    assert names == ["read_tool_result", "update_plan", "transfer_back"]


def test_text_is_shown_again_once_the_agent_with_the_guardrail_has_handed_back():
    guarded = billing(call("transfer_back"), guardrails=[output_guardrail(deny_pattern("secret"))])
    assert list(triage(guarded, TO_BILLING, say("one ", "two")).stream("Hi").iter_text()) == ["one ", "two"]
