from agent_sync import Agent, create_smart_agent, dump_messages, load_messages
from agent_sync.testing import ScriptedModel, call, say
from tests.smart.support import of_type, refund, results, text_of

PLAN = [{"step": "Read", "status": "done"}, {"step": "Write", "status": "pending"}]


def test_the_plan_is_in_the_result_and_in_events_and_costs_no_extra_call():
    model, events = ScriptedModel(call("update_plan", steps=PLAN), "Done."), []
    result = create_smart_agent(model).invoke("Go", on_event=events.append)
    assert result.plan == PLAN and len(model.requests) == 2
    assert [e.to_dict() for e in of_type(events, "plan_updated")] == [{"type": "plan_updated", "plan": PLAN}]


def test_the_plan_is_empty_until_written_and_none_without_planning():
    assert create_smart_agent(ScriptedModel("Hi.")).invoke("Go").plan == []
    plain = create_smart_agent(ScriptedModel("Hi."), planning=False, compact_at_tokens=None)
    assert plain.invoke("Go").plan is None and plain.tools == () and isinstance(plain, Agent)


def test_a_bad_update_leaves_the_plan_now_and_after_saving():
    bad = call("update_plan", steps=[{"step": "Read", "status": "maybe"}])
    agent = create_smart_agent(ScriptedModel(call("update_plan", steps=PLAN), bad, "Done.", "Hi."))
    first = agent.invoke("Go")
    assert results(first)[1].is_error and first.plan == PLAN
    assert agent.invoke("More", history=load_messages(dump_messages(first.messages))).plan == PLAN


def test_the_plan_survives_a_pause():
    asks = say(calls=[("update_plan", {"steps": PLAN}), ("refund", {"order": "A"})])
    paused = create_smart_agent(ScriptedModel(asks), tools=[refund]).invoke("Go")
    fresh = create_smart_agent(ScriptedModel("Done."), tools=[refund])
    assert paused.plan == fresh.resume(paused.checkpoint, {paused.pending[0].id: True}).plan == PLAN


def test_the_model_still_sees_its_plan_after_a_summary_that_forgot_it():
    model = ScriptedModel(call("update_plan", steps=PLAN), say("word " * 2000, input_tokens=5000), "Gist.", "Ok.")
    agent = create_smart_agent(model, compact_at_tokens=2000)
    result = agent.invoke("More", history=agent.invoke("Go").messages)
    assert "- [done] Read\n- [pending] Write" in text_of(model.requests[-1]) and result.plan == PLAN
