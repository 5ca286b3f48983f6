"""The agent whose data the samples hold.

To write the samples of a release, put that release first on the path, and run this file with a folder as its argument.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from agent_sync import (
    Agent,
    Conversation,
    Media,
    SQLiteStore,
    ToolContext,
    create_smart_agent,
    dump_messages,
    tool,
)
from agent_sync.testing import ScriptedModel, call, say

PLAN = [{"step": "Refund", "status": "in_progress"}]
OLD = [{"role": role, "content": f"Café {n}. " + "word " * 60} for n in range(4) for role in ("user", "assistant")]
SCRIPTS = {
    "approval": [say(calls=[("refund", {"amount": 500}), ("note", {"text": "after"})])],
    "question": [call("book")],
    "subagent": [call("clerk", task="Refund 7")],
    "handoff": ["The gist.", call("update_plan", steps=PLAN), call("transfer_to_billing")],
}


def desk(*replies):
    """An agent, and the list of what its tools have done."""
    done = []

    @tool(needs_approval=True)
    def refund(amount: int) -> str:
        done.append(f"refund {amount}")
        return f"Refunded {amount}."

    def note(text: str) -> str:
        done.append(f"note {text}")
        return "Noted."

    def book(ctx: ToolContext) -> str:
        done.append(f"book {ctx.ask('Where?')} {ctx.ask('When?')}")
        return "Booked."

    def inner(request):
        if request.messages[-1].text.startswith("Refunded"):
            return "Refund made."
        return say(calls=[("note", {"text": "inside"}), ("refund", {"amount": 7})])

    clerk, billing = (Agent(ScriptedModel(inner), name=name, tools=[note, refund]) for name in ("clerk", "billing"))
    options = {
        "subagents": [clerk],
        "handoffs": [billing],
        "compact_at_tokens": 600 if "The gist." in replies else None,
    }
    return create_smart_agent(ScriptedModel(*replies), tools=[refund, note, book], **options), done


def open_store(kind, path):
    if kind == "sqlite":
        return SQLiteStore(path)
    if kind == "sqlalchemy":
        from sqlalchemy import create_engine

        from agent_sync.integrations.sqlalchemy import SQLAlchemyStore

        return SQLAlchemyStore(create_engine(f"sqlite:///{path}"))
    import django
    from django.conf import settings
    from django.core.management import call_command

    from agent_sync.integrations.django import DjangoStore

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": path}
    settings.configure(INSTALLED_APPS=["agent_sync.integrations.django"], DATABASES={"default": database}, USE_TZ=True)
    django.setup()
    call_command("migrate", verbosity=0)
    return DjangoStore()


def pause(name, store=None):
    chat = Conversation(desk(*SCRIPTS[name])[0], messages=OLD if name == "handoff" else None, store=store, id=name)
    result = chat.prompt(["Help me.", Media.from_bytes(b"%PDF-1.4", "application/pdf", "bill.pdf")])
    return chat.resume({result.pending[0].id: "Oslo"}) if name == "question" else result


def write_samples(folder):
    for name in SCRIPTS:
        (folder / f"checkpoint-{name}.json").write_text(pause(name).checkpoint + "\n")
    (folder / "messages.json").write_text(dump_messages(pause("handoff").messages) + "\n")
    for kind in ("sqlite", "sqlalchemy", "django") if "--stores" in sys.argv else ():
        with tempfile.TemporaryDirectory() as scratch:
            store = open_store(kind, f"{scratch}/db")
            for name in SCRIPTS:
                pause(name, store)
            with closing(sqlite3.connect(f"{scratch}/db")) as db:
                marks = [
                    (name, *db.execute(f"PRAGMA {name}").fetchone()) for name in ("application_id", "user_version")
                ]
                lines = [*db.iterdump(), *(f"PRAGMA {name} = {value};" for name, value in marks)]
            (folder / f"{kind}.sql").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
