"""What each version of the stored formats holds opens whole, and resumes. The first release wrote `samples/v1`."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agent_sync import Conversation, dump_messages, load_messages
from agent_sync._loop.pause import Checkpoint
from agent_sync.testing import check_transcript
from tests.samples.desk import PLAN, SCRIPTS, desk, open_store
from tests.support import python, results

SAMPLES = Path(__file__).with_name("samples")
versions = pytest.mark.parametrize("version", ["v1", "v2"])
EFFECTS = {
    "approval": ["refund 500"],
    "question": ["book Oslo today"],
    "subagent": ["refund 7"],
    "handoff": ["refund 7"],
}


def decisions_on(pending):
    return {call.id: "today" if call.question else True for call in pending}


@versions
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_checkpoint_resumes_and_repeats_nothing(version, name):
    text, (agent, done) = (SAMPLES / version / f"checkpoint-{name}.json").read_text(), desk("Done.")
    result = agent.resume(text, decisions_on(Checkpoint(text).pending))
    check_transcript(result.messages)
    later_call = ["note after"] * ((version, name) == ("v2", "approval"))  # the first release had run it already
    assert (result.status, done) == ("completed", EFFECTS[name] + later_call)
    assert not any(message.is_error for message in results(result))
    assert (result.agent, result.plan) == (("billing", PLAN) if name == "handoff" else ("agent", []))


@versions
def test_messages_open_whole_with_the_same_ids_each_time(version):
    text = (SAMPLES / version / "messages.json").read_text()
    messages = load_messages(text)
    for written, again in zip(
        json.loads(text)["messages"], json.loads(dump_messages(messages))["messages"], strict=True
    ):
        assert written.items() <= again.items()
    ids = [message.id for message in messages]
    assert all(ids) and len(set(ids)) == len(ids) and ids == [message.id for message in load_messages(text)]
    assert messages[-1].status == "waiting"


def check_store(kind, path):
    store = open_store(kind, path)
    assert sorted(store.ids()) == sorted(SCRIPTS)
    for name in SCRIPTS:
        agent, done = desk("Done.")
        chat = Conversation(agent, store=store, id=name)
        kept = [(message.id, message) for message in chat.messages if not getattr(message, "is_error", False)]
        result = chat.resume(decisions_on(chat.pending))
        reopened = Conversation(agent, store=store, id=name)
        assert (result.status, done, reopened.pending) == ("completed", EFFECTS[name], ())
        assert reopened.messages == result.messages and any(getattr(m, "media", ()) for m in reopened.messages)
        assert all(id and (id, message) in [(each.id, each) for each in reopened.messages] for id, message in kept)


@pytest.mark.parametrize("kind", ["sqlite", "sqlalchemy", "django"])
def test_the_first_releases_stores_open_and_resume(kind, tmp_path):
    if kind != "sqlite":
        pytest.importorskip(kind)
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript((SAMPLES / "v1" / f"{kind}.sql").read_text())
    python(f"from tests.test_released_data import check_store; check_store({kind!r}, {str(tmp_path / 'db')!r})")
