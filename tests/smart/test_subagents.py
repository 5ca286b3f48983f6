import json
import threading

import pytest
from pydantic import BaseModel

from agent_sync import (
    Agent,
    CancellationToken,
    Deny,
    Limits,
    Plugin,
    ToolContext,
    create_smart_agent,
    deny_pattern,
    output_guardrail,
    tool,
)
from agent_sync.plugins.subagents import SubAgentTool
from agent_sync.testing import ScriptedModel, call, refuse, say
from tests.smart.support import is_sendable, of_type, once, refund, results


def boss(child, *replies, parallel=False, times=1, **options):
    """An agent that gives `child` a task `times` over in one turn, and then says `replies`."""
    asks = say(calls=[(child.name, {"task": f"task {n}"}) for n in range(times)])
    model = ScriptedModel(asks, *(replies or ["Done."]))
    return Agent(model, tools=[child.as_tool(parallel=parallel)], **{"name": "boss", **options})


def helper(*replies, **options):
    return Agent(ScriptedModel(*replies), name="helper", **options)


both_ways = pytest.mark.parametrize("parallel", [False, True])


@both_ways
def test_a_child_gets_the_task_and_the_context_and_its_usage_counts(parallel):
    def whoami(ctx: ToolContext) -> str:
        return ctx.context

    child = helper(call("whoami"), lambda request: f"Found {request.messages[-1].text}", tools=[whoami])
    result = boss(child, parallel=parallel).invoke("Go", context="tenant-7")
    assert [m.text for m in result.messages] == ["Go", "", "Found tenant-7", "Done."]
    assert [m.text for m in child.model.requests[0].messages] == ["task 0"]
    assert result.usage.input_tokens == 40


def test_a_typed_child_answers_in_json():
    class City(BaseModel):
        name: str

    result = boss(helper('```json\n{"name": "Oslo"}\n```', output_type=City)).invoke("Go")
    assert results(result)[0].text == '{"name":"Oslo"}'


@both_ways
def test_events_arrive_live_and_marked_while_the_text_stays_the_parents(parallel):
    leaf = Agent(ScriptedModel(say("deep", end="stall")), name="leaf")
    middle = boss(leaf, name="middle", parallel=parallel)
    events = []
    with boss(middle, parallel=parallel).stream("Go") as stream:
        for event in stream:
            events.append(event)
            if event.type == "subagent_event" and getattr(event.event, "text", "") == "deep":
                stream.cancel()
    inner = of_type(events, "subagent_event")
    top, bottom = (event for event in inner if event.event.type == "agent_start")
    assert (top.agent, top.parent_run_id) == ("middle", stream.run_id)
    assert (bottom.agent, bottom.parent_run_id) == ("leaf", top.run_id)
    assert [event.agent for event in inner if event.event.type == "agent_end"] == ["leaf", "middle"]
    assert len(of_type(events, "agent_end")) == 1
    assert not any(event.text for event in of_type(events, "message_update"))
    json.dumps([event.to_dict() for event in events])


def test_a_childs_tools_run_on_the_callers_thread():
    threads = []

    def where() -> None:
        threads.append(threading.current_thread())

    list(boss(helper(call("where"), "Here.", tools=[where])).stream("Go"))
    assert threads == [threading.current_thread()]


@both_ways
def test_heartbeats_go_on_while_a_child_is_silent(parallel):
    with boss(helper(say("Hm", end="stall")), parallel=parallel).stream("Go", timeout=20) as stream:
        heard = False
        for event in stream.iter_events(heartbeat=0.01):
            if event is None and heard:
                break
            heard = heard or (event is not None and "Hm" in str(event))
    assert stream.result().cancelled.reason == "closed"


def test_a_parents_output_guardrail_withholds_its_childrens_events():
    agent = boss(helper("secret"), guardrails=[output_guardrail(deny_pattern("secret"))])
    assert of_type(agent.stream("Go"), "subagent_event") == []


def test_a_cancel_hangs_up_streaming_children_and_does_not_wait_for_a_stuck_one(server):
    entered, release = threading.Event(), threading.Event()

    def stuck() -> None:
        entered.set()
        release.wait(30)

    server.script(lambda r: call("stuck") if "task 2" in str(r.body) else say("Half", end="stall"))
    child, token, heard = Agent(server.model(), name="helper", tools=[stuck]), CancellationToken(), []

    def listen(event):
        if event.type == "subagent_event" and getattr(event.event, "text", ""):
            heard.append(event)
            if len(heard) == 2:
                assert entered.wait(10)
                token.cancel()

    agent = boss(child, parallel=True, times=3, limits=Limits(cancel_grace=0.5))
    result = agent.invoke("Go", cancellation_token=token, on_event=listen)
    release.set()
    first, second, third = results(result)
    assert result.status == "cancelled" and is_sendable(result.messages) and result.usage.estimated
    assert first.is_error and first.text == second.text and "It had said:\nHalf" in first.text
    assert third.text.startswith("Outcome unknown")
    assert all(r.hung_up.wait(5) for r in server.requests if "task 2" not in str(r.body))


def test_one_childs_spending_hangs_up_its_siblings(server):
    def reply(request):
        if "task 0" not in str(request.body):
            return say("Half", end="stall")
        server.wait_for_request(3)
        return say("Long", output_tokens=500)

    server.script(reply)
    agent = boss(Agent(server.model(), name="helper"), parallel=True, times=3, limits=Limits(max_output_tokens=100))
    result = agent.invoke("Go", timeout=20)
    assert (result.status, result.limit, results(result)[0].text) == ("limited", "max_output_tokens", "Long")
    assert all(r.hung_up.wait(5) for r in server.requests if "task 0" not in str(r.body))


def test_a_childs_tool_calls_count_against_the_parents_limit():
    ran = []

    def work() -> None:
        ran.append(1)

    child = helper(lambda request: call("work") if request.allow_tools else "Enough.", tools=[work])
    result = boss(child, limits=Limits(max_tool_calls=3)).invoke("Go")
    assert (len(ran), len(child.model.requests), result.limit) == (2, 3, "max_tool_calls")


@both_ways
def test_leaving_the_stream_hangs_up_the_child_and_ends_it(server, parallel):
    ended = []

    class Watch(Plugin):
        def session_end(self, run, result):
            ended.append(result.status)

    server.script(say("Half", end="stall"))
    for event in boss(Agent(server.model(), name="helper", plugins=[Watch()]), parallel=parallel).stream("Go"):
        if "Half" in str(event):
            break
    assert server.requests[0].hung_up.wait(5) and ended == ["cancelled"]


@pytest.mark.parametrize(
    ("child", "text"),
    [
        (lambda: helper(say("So far", end="drop")), "The agent failed with BrokenStreamError. It had said:\nSo far"),
        (lambda: helper(refuse(401, "bad key sk-123")), "The agent failed with AuthenticationError."),
        (lambda: helper(say("Cut", end="length")), "The agent met its max_tokens limit. It had said:\nCut"),
        (
            lambda: helper("secret", guardrails=[output_guardrail(deny_pattern("secret", "No"))]),
            "The agent was blocked (No).",
        ),
    ],
)
def test_a_child_that_does_not_complete_is_an_error_result(child, text):
    result = boss(child()).invoke("Go")
    assert (result.status, results(result)[0].is_error, results(result)[0].text) == ("completed", True, text)


def test_a_timeout_stops_the_child_and_not_the_parent():
    slow = SubAgentTool(helper(say(end="stall")), timeout=0.05)
    result = Agent(ScriptedModel(call("helper", task="x"), "Done."), tools=[slow]).invoke("Go")
    assert (result.content, results(result)[0].text) == (
        "Done.",
        "The agent timed out.\nPart of its work may have taken effect.",
    )


@both_ways
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_in_a_child_reaches_the_caller(parallel, kind):
    def boom() -> None:
        raise kind

    with pytest.raises(kind) as caught:
        boss(helper(call("boom"), tools=[boom]), parallel=parallel, propagate=[TimeoutError]).invoke("Go")
    result = caught.value.agent_result
    assert result.status == "cancelled" and result.messages[0].text == "Go" and is_sendable(result.messages)


@both_ways
def test_approvals_in_grandchildren_pause_the_whole_run_and_resume_where_they_were(parallel):
    def build():
        def reply(request):
            last = request.messages[-1]
            if last.role == "tool":
                return last.text
            return call("refund", order="A") if request.tools[0].name == "refund" else call("leaf", task="x")

        leaf = Agent(ScriptedModel(reply), name="leaf", tools=[refund])
        return Agent(ScriptedModel(reply), name="middle", tools=[leaf.as_tool()])

    paused = boss(build(), parallel=parallel, times=2).invoke("Go")
    first = paused.pending[0]
    assert (first.name, first.arguments) == ("refund", {"order": "A"}) and is_sendable(paused.messages)

    fresh = Agent(ScriptedModel("Done."), tools=[build().as_tool(parallel=parallel)])
    decisions = {first.id: True}
    if not parallel:  # the second child has not begun
        paused, decisions = fresh.resume(paused.checkpoint, decisions), {}
    result = fresh.resume(paused.checkpoint, decisions | {paused.pending[-1].id: Deny("Not twice.")})
    assert [m.text for m in results(result)] == ["Refunded A.", "Not twice."] and result.content == "Done."


def test_children_whose_calls_share_an_id_are_told_apart(server):
    frame = {"index": 0, "id": "same", "function": {"name": "refund", "arguments": '{"order": "A"}'}}
    body = json.dumps({"choices": [{"delta": {"tool_calls": [frame]}, "finish_reason": "tool_calls"}]})
    server.script(lambda request: say(raw=[f"data: {body}\n\n".encode()]))
    paused = boss(Agent(server.model(), name="helper", tools=[refund]), parallel=True, times=2).invoke("Go")
    assert len({pending.id for pending in paused.pending}) == 2


def test_a_delegation_can_need_approval_and_its_child_can_then_ask():
    @tool
    def colour(ctx: ToolContext) -> str:
        return ctx.ask("Which colour?")

    child = helper(call("colour"), lambda request: request.messages[-1].text, tools=[colour])
    agent = Agent(ScriptedModel(call("helper", task="x"), "Done."), tools=[SubAgentTool(child, needs_approval=True)])
    first = agent.invoke("Go")
    assert child.model.requests == []
    second = agent.resume(first.checkpoint, {first.pending[0].id: True})
    assert second.pending[0].question == "Which colour?"
    assert results(agent.resume(second.checkpoint, {second.pending[0].id: "Red"}))[0].text == "Red"


def test_the_depth_limit_of_any_ancestor_holds():
    leaf = helper("Never.")
    middle = boss(leaf, lambda request: request.messages[-1].text, name="middle")
    result = boss(middle, limits=Limits(max_subagent_depth=1)).invoke("Go")
    assert "max_subagent_depth=1" in results(result)[0].text and leaf.model.requests == []


def test_the_limit_on_children_holds_across_threads():
    child = helper(lambda request: "Ok.")
    result = boss(child, parallel=True, times=20, limits=Limits(max_subagents=7)).invoke("Go")
    assert len(child.model.requests) == 7
    assert sum("max_subagents=7" in message.text for message in results(result)) == 13


def test_an_agent_cannot_delegate_to_itself():
    class Mirror(Plugin):
        def session_start(self, run):
            run.tools = [agent.as_tool()]

    agent = helper(call("helper", task="x"), "Done.", plugins=[Mirror()])
    assert "cannot delegate to itself" in results(agent.invoke("Go"))[0].text


@pytest.mark.parametrize("arguments", [{}, {"task": " "}, {"task": [3]}, {"task": "x", "more": 1}])
def test_a_bad_task_starts_no_child(arguments):
    child = helper()
    result = Agent(ScriptedModel(call("helper", **arguments), "Done."), tools=[child.as_tool()]).invoke("Go")
    assert results(result)[0].is_error and child.model.requests == []


def test_a_background_run_is_cancelled_through_its_children(server):
    server.script(say("Half", end="stall"))
    stream = boss(Agent(server.model(), name="helper")).start("Go")
    with once(server.wait_for_request, stream.cancel):
        assert stream.result(10).status == "cancelled"
    assert server.requests[0].hung_up.wait(5)


def test_the_name_and_description_come_from_the_agent():
    made = Agent(ScriptedModel(), name="Web researcher", instructions="You search\nthe web.").as_tool()
    assert made.name == "Web_researcher" and made.description.endswith("You search the web.")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"subagents": [helper(), helper()]}, ValueError, "Two sub-agents are named 'helper'"),
        ({"subagents": helper()}, TypeError, "subagents must be a list"),
        ({"subagents": ["helper"]}, TypeError, "must hold agents"),
        ({"tools": [tool(lambda: 1, name="update_plan")]}, ValueError, "Two tools are named 'update_plan'"),
        ({"compact_at_tokens": 0}, ValueError, "compact_at_tokens must be 1 or more"),
        ({"handoffs": [helper(), helper()]}, ValueError, "give each its own name"),
        ({"handoffs": ["billing"]}, TypeError, "A handoff needs an Agent"),
    ],
)
def test_a_bad_smart_agent_is_refused_when_it_is_made(options, error, words):
    with pytest.raises(error, match=words):
        create_smart_agent(ScriptedModel(), **options)
