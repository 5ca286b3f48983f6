"""The Celery application of these tests, as both the workers and the clients import it.

Each run's context names its scripted server, and a folder in which tools leave a line and wait for a file.
"""

import os
import sys
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

from celery import Celery
from pydantic import BaseModel

from agent_sync import (
    Agent,
    Plugin,
    Price,
    SQLiteStore,
    ToolContext,
    create_provider,
    create_smart_agent,
    deny_pattern,
    input_guardrail,
    output_guardrail,
    tool,
)
from agent_sync.events import Event
from agent_sync.integrations.celery import RemoteAgent
from tests.scale.workers import serve
from tests.support import eventually

WORKER_TIMEOUT = 3


class Invoice(BaseModel):
    due: date
    cents: int


@dataclass(slots=True)
class Invoiced(Event):
    type: ClassVar[str] = "invoiced"
    invoice: Invoice


class OverdrawnError(Exception):
    pass


class Setting(Plugin):
    def session_start(self, run):
        provider = create_provider("openai-compatible", base_url=run.context["url"], api_key="scripted-key")
        run.model = provider.model("scripted", price=getattr(run.model, "price", None))
        if run.context.get("overdrawn"):
            raise OverdrawnError("No funds.")

    def session_end(self, run, result):
        if run.context.get("slow_ending"):
            hold_until_opened(run.context)
        note(run.context, f"{run.name} {result.status}", "endings")


def note(context, line, name="ledger"):
    with Path(context["folder"], name).open("a") as file:
        file.write(f"{line}\n")


def hold_until_opened(context):
    note(context, os.getpid(), "holding")
    eventually(Path(context["folder"], "open").exists, 60)


def charge(ctx: ToolContext) -> str:
    note(ctx.context, "charge")
    return "charged"


def hold(ctx: ToolContext) -> str:
    note(ctx.context, "hold")
    hold_until_opened(ctx.context)
    return "held"


def invoice(ctx: ToolContext) -> str:
    ctx.progress("Writing", page=1)
    ctx.emit(Invoiced(Invoice(due=date(2030, 1, 2), cents=5)))
    return "sent"


@tool(needs_approval=True)
def refund(ctx: ToolContext, cents: int) -> str:
    note(ctx.context, f"refund {cents}")
    return "refunded"


def build(broker_url, redis_url, database, **options):
    app = Celery("scale", broker=broker_url, set_as_current=False)
    app.conf.update(task_acks_late=True, worker_prefetch_multiplier=1)
    model = create_provider("openai-compatible", base_url="http://127.0.0.1:1/v1", api_key="unused").model("scripted")
    store = SQLiteStore(database)
    shared = {"tools": [charge, hold, invoice, refund], "plugins": [Setting()]}

    def remote(agent, **task_options):
        timing = {"worker_timeout": WORKER_TIMEOUT, **options}
        return RemoteAgent(app, agent, redis_url=redis_url, store=store, task_options=task_options, **timing)

    return SimpleNamespace(
        app=app,
        store=store,
        clerk=remote(Agent(model, name="clerk", **shared)),
        priced=remote(
            Agent(model.served_by.model("scripted", price=Price(input=1, output=0)), name="priced", **shared)
        ),
        typed=remote(Agent(model, name="typed", output_type=list[Invoice], **shared)),
        smart=remote(
            create_smart_agent(model, name="smart", subagents=[Agent(model, name="aide", **shared)], **shared)
        ),
        guarded=remote(
            Agent(
                model,
                name="guarded",
                tools=[Agent(model, name="aide", **shared).as_tool(parallel=True)],
                plugins=[Setting()],
                guardrails=[output_guardrail(lambda text, run: None)],
            )
        ),
        strict=remote(Agent(model, name="strict", guardrails=[input_guardrail(deny_pattern("secret"))], **shared)),
        soft=remote(Agent(model, name="soft", **shared), soft_time_limit=1),
        hard=remote(Agent(model, name="hard", **shared), time_limit=1),
    )


if __name__ == "__main__":
    broker_url, redis_url, database, *arguments = sys.argv[1:]
    serve(build(broker_url, redis_url, database).app, arguments)
