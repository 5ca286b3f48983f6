"""An on-call agent plans, has three services' logs read in parallel, and asks before it rolls a deploy back.

python examples/incident_report.py                                       # on a scripted model
AGENT_SYNC_MODEL=openai:gpt-5-mini python examples/incident_report.py    # on a real one
"""

import os
import sys
from collections import Counter
from typing import Literal

from agent_sync import Agent, Deny, Event, Limits, ModelRequest, create_smart_agent, tool
from agent_sync.events import PlanUpdated, SubAgentEvent
from agent_sync.plugins.planning import plan_as_text
from agent_sync.testing import Reply, ScriptedModel, call, say

Service = Literal["web", "checkout", "search"]

# Sample data: an hour of logs, in which checkout breaks just after a deploy and takes web with it.
FAULTS = {"web": (33, "502 from checkout"), "checkout": (32, "database pool exhausted"), "search": (60, "")}
LOGS = {
    service: [("ERROR", fault) if minute >= since else ("INFO", "ok") for minute in range(60)]
    for service, (since, fault) in FAULTS.items()
}
DEPLOYS = {"d-41": "14:05 search: new ranking", "d-42": "14:31 checkout: pool size 50 -> 5"}


@tool
def read_errors(service: Service) -> str:
    """The errors in a service's log since 14:00, with when each began."""
    log = LOGS[service]
    errors = Counter(line for line in log if line[0] == "ERROR")
    found = [f"{line[1]} ({count} times since 14:{log.index(line):02})" for line, count in errors.items()]
    return f"{service}: {'; '.join(found) or 'no errors'}"


@tool
def list_deploys() -> dict[str, str]:
    """Today's deploys, by id."""
    return DEPLOYS


@tool(needs_approval=True)
def roll_back(deploy_id: str) -> str:
    """Undo a deploy."""
    return f"Rolled back {DEPLOYS.pop(deploy_id)}"


def scripted_analyst(request: ModelRequest) -> Reply | str:
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("read_errors", service=last.text)


def scripted_plan(done: int) -> Reply:
    steps = ["Read the logs", "Match them to a deploy", "Roll it back"]
    return call(
        "update_plan", steps=[{"step": s, "status": "done" if n < done else "pending"} for n, s in enumerate(steps)]
    )


def scripted_report(request: ModelRequest) -> str:
    kept = ("analyst", "roll_back")
    return "\n".join(m.text for m in request.messages if m.role == "tool" and m.tool_name in kept)


real = os.environ.get("AGENT_SYNC_MODEL")
scripted_lead = ScriptedModel(
    scripted_plan(done=0),
    say(calls=[("analyst", {"task": service}) for service in LOGS]),
    call("list_deploys"),
    scripted_plan(done=2),
    call("roll_back", deploy_id="d-42"),
    scripted_report,
)
analyst = Agent(
    real or ScriptedModel(scripted_analyst),
    name="analyst",
    instructions="You read one service's log, and report in one line what fails and since when.",
    tools=[read_errors],
)
on_call = create_smart_agent(
    real or scripted_lead,
    instructions="You are on call for web, checkout and search. Plan, find the cause, undo it, and write a report.",
    subagents=[analyst.as_tool(parallel=True)],
    tools=[list_deploys, roll_back],
    limits=Limits(max_turns=20, max_subagents=6),
)


def show(event: Event) -> None:
    if isinstance(event, PlanUpdated):
        print(plan_as_text(event.plan))
    elif isinstance(event, SubAgentEvent) and event.event.type == "agent_end":
        print(f"  {event.agent} {event.run_id[:6]} has reported")


def ask(question: str) -> bool | Deny:
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() == "y" or Deny("The rollback was declined.")


# Ctrl-C or the timeout hangs up the lead and every analyst.
result = on_call.invoke("Customers cannot pay. Find out why, and fix it.", on_event=show, timeout=300)
while result.checkpoint:
    decisions = {waiting.id: ask(f"Run {waiting.name} with {waiting.arguments}?") for waiting in result.pending}
    result = on_call.resume(result.checkpoint, decisions, on_event=show, timeout=300)
print(f"\n{result.output}")
