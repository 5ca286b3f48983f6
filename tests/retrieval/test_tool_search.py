import pytest

from agent_sync import Agent, Handoffs, RunError, ToolSearch, dump_messages, load_messages, tool
from agent_sync.testing import ScriptedModel, call
from tests.support import results

FIND = call("find_tools", query="cancel invoices")


def make(name, description, **options):
    return tool(name=name, description=description, **options)(lambda: f"{name} ran")


REPORTS = [make(f"report_{number}", f"Build sales report number {number}.") for number in range(200)]


def offered(model):
    return [[each.name for each in request.tools] for request in model.requests]


def test_a_tool_is_offered_once_found_and_for_that_conversation_only():
    model = ScriptedModel(call("voidInvoice"), FIND, call("voidInvoice"), "Done.", "Bye.", "Hi.")
    agent = Agent(model, plugins=[ToolSearch([*REPORTS, make("voidInvoice", "Undo one.")])])
    first = agent.invoke("Cancel it.")
    agent.invoke("Thanks.", history=load_messages(dump_messages(first.messages))), agent.invoke("Hi")
    assert [each.is_error for each in results(first)] == [True, False, False]
    assert offered(model) == [["find_tools"]] * 2 + [["find_tools", "voidInvoice"]] * 3 + [["find_tools"]]


@pytest.mark.parametrize(
    ("query", "told"),
    [("report_77", "call: report_77, report_0"), ("sales of 12", "call: report_12, report_0"), ("tea", "Try others.")],
)
def test_the_best_few_are_found(query, told):
    agent = Agent(ScriptedModel(call("find_tools", query=query), "OK"), plugins=[ToolSearch(REPORTS, k=2)])
    assert results(agent.invoke("Hi"))[0].text.endswith(told)


def test_approval_and_enabled_apply_to_what_is_found():
    void = make("void_invoice", "Cancel.", needs_approval=True, enabled=lambda run: run.context == "staff")
    model = ScriptedModel(FIND, "No.", FIND, call("void_invoice"), "Done.", "No.")
    agent = Agent(model, plugins=[ToolSearch([void])])
    assert "void" not in results(agent.invoke("Cancel.", context="guest"))[0].text
    paused = agent.invoke("Cancel.", context="staff")
    staff, guest = (
        agent.resume(paused.checkpoint, {paused.pending[0].id: True}, context=c) for c in ("staff", "guest")
    )
    assert results(staff)[-1].text == "void_invoice ran" and results(guest)[-1].is_error
    assert offered(model)[-1] == ["find_tools"]


def test_found_tools_follow_a_handoff():
    model = ScriptedModel(FIND, call("transfer_to_billing"), call("void_invoice"), "Done.")
    plugins = [ToolSearch([make("void_invoice", "Cancel.")]), Handoffs(Agent(model, name="billing"))]
    assert results(Agent(model, plugins=plugins).invoke("Cancel."))[-1].text == "void_invoice ran"


def test_a_name_used_twice_is_refused():
    with pytest.raises(ValueError, match="Two tools are named 'find_tools'"):
        ToolSearch([make("find_tools", "Mine.")])
    with pytest.raises(RunError, match="each have a tool named 'report_0'"):
        Agent(ScriptedModel("Hi"), tools=[make("report_0", "Mine.")], plugins=[ToolSearch(REPORTS)]).invoke("Hi")
