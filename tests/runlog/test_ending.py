"""A run's process dies after each of its events in turn, and the reader's ending keeps the promises."""

import pytest

from agent_sync import Agent, ToolContext, create_smart_agent, tool
from agent_sync._loop.driver import drive, finish
from agent_sync.runlog.ending import last_events
from agent_sync.runlog.errors import RunLostError
from agent_sync.runlog.wire import Decoder, Encoder
from agent_sync.testing import ScriptedModel, call, say
from agent_sync.testing.invariants import check_run
from tests.support import HI

PLAN = [{"step": "Pay", "status": "done"}]


@tool(parallel=True)
def look() -> str:
    return "seen"


@tool(needs_approval=True)
def refund() -> str:
    return "refunded"


def stop(ctx: ToolContext) -> str:
    ctx.context[0].cancel("bored")
    return "stopping"


def busy():
    aide = Agent(ScriptedModel(call("look"), say("Fo", "und.")), name="aide", tools=[look])
    calls = [("look", {}), ("update_plan", {"steps": PLAN}), ("aide", {"task": "Find"}), ("look", {})]
    model = ScriptedModel(say("One", " moment.", reasoning=["Hm"], calls=calls), say("Do", "ne."))
    return create_smart_agent(model, tools=[look], subagents=[aide]), lambda agent: agent.new_run("Go", history=HI)


def paused():
    model = ScriptedModel(say(calls=[("refund", {}), ("look", {}), ("refund", {})]), "Done.")
    return Agent(model, tools=[refund, look]), lambda agent: agent.new_run("Go")


def resumed():
    agent, _ = paused()
    result = agent.invoke("Go")
    return agent, lambda agent: agent.resumed_run(result.checkpoint, {each.id: True for each in result.pending})


def cancelled():
    return Agent(ScriptedModel(say(calls=[("stop", {}), ("look", {})])), tools=[stop, look]), lambda a: a.new_run("Go")


def record(agent, make_run):
    run, events = make_run(agent), []
    run.context, run.outbox = [run.token], events.append
    finish(run, drive(run))
    return Decoder(list).load_entry(Encoder().dump_entry(events))


def cut(agent, make_run, seen, cause):
    return [*seen, *last_events("r", make_run(agent).messages, seen, cause)]


@pytest.mark.parametrize("cause", [RunLostError.because("silent"), "revoked"], ids=["lost", "cancelled"])
@pytest.mark.parametrize("story", [busy, paused, resumed, cancelled])
def test_a_run_can_be_ended_after_any_event(story, cause):
    agent, make_run = story()
    whole = record(agent, make_run)
    for length in range(len(whole)):
        events = cut(agent, make_run, whole[:length], cause)
        result = events[-1].result
        check_run(events, result)
        if inner := [event.event for event in events if event.type == "subagent_event"]:
            check_run(inner, inner[-1].result)
        for event in whole[:length]:
            if event.type == "tool_execution_end":
                assert event.result in result.messages
            elif event.type == "plan_updated":
                assert result.plan == PLAN
        again = cut(agent, make_run, whole[:length], cause)
        assert [event.type for event in again] == [event.type for event in events]
        assert again[-1].result.messages == result.messages
