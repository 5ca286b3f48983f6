"""The smart agent with the features round it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sync import Agent, Conversation, SQLiteStore, Tracing, create_smart_agent
from agent_sync.testing import ScriptedModel, call, say
from tests.smart.support import refund, text_of


def test_a_childs_trace_nests_in_its_parents():
    records = []
    child = Agent(ScriptedModel("Found."), name="helper")
    model = ScriptedModel(call("helper", task="x"), "Done.")
    result = create_smart_agent(model, subagents=[child], plugins=[Tracing(records.append)]).invoke("Go")
    inner, outer = (record for record in records if record.type == "session")
    assert (inner.name, inner.parent_run_id, outer.run_id) == ("helper", result.run_id, result.run_id)


def test_a_handoff_targets_own_tracing_records_its_part():
    records = []
    target = Agent(ScriptedModel("Paid."), name="billing", plugins=[Tracing(records.append)])
    create_smart_agent(ScriptedModel(call("transfer_to_billing")), handoffs=[target]).invoke("Go")
    assert [record.type for record in records] == ["ai_call", "session"]


def test_plan_holder_summary_and_a_childs_pause_all_survive_restarts(tmp_path):
    def reopen(front=(), billing=(), clerk=()):
        child = Agent(ScriptedModel(*clerk), name="clerk", tools=[refund])
        target = Agent(ScriptedModel(*billing), name="billing", tools=[child.as_tool()])
        agent = create_smart_agent(ScriptedModel(*front), handoffs=[target], compact_at_tokens=2000)
        return Conversation(agent, store=SQLiteStore(tmp_path / "chats.db"), id="chat"), target.model

    front = [call("update_plan", steps=[{"step": "Pay"}]), call("transfer_to_billing")]
    reopen(front, [say("word " * 2000, input_tokens=3000)])[0].prompt("Hi")
    chat, _ = reopen(billing=["Gist.", call("clerk", task="x")], clerk=[call("refund", order="A")])
    assert chat.prompt("Refund A").status == "paused"

    chat, model = reopen(billing=["Paid."], clerk=["It is done."])
    result = chat.resume({chat.pending[0].id: True})
    (request,) = model.requests
    assert "Gist." in text_of(request) and "word" not in text_of(request) and "It is done." in text_of(request)
    assert (result.content, result.plan) == ("Paid.", [{"step": "Pay", "status": "pending"}])


@pytest.mark.parametrize(("typed", "ending"), [("y\n", "pool size 50 -> 5\n"), ("", "The rollback was declined.\n")])
def test_the_example_runs(typed, ending):
    example = Path(__file__).parents[2] / "examples/incident_report.py"
    env = os.environ | {"AGENT_SYNC_MODEL": ""}
    done = subprocess.run([sys.executable, example], input=typed, env=env, capture_output=True, text=True, timeout=60)
    assert done.stdout.endswith(ending), done.stderr
    assert "checkout: database pool exhausted (28 times since 14:32)" in done.stdout
