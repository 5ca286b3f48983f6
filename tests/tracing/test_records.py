import gc
import json
import threading
import time
import weakref
from contextlib import ExitStack
from datetime import timezone

import pytest

from agent_sync import (
    EMPTY_USAGE,
    Agent,
    AskAgain,
    CancellationToken,
    Conversation,
    Handoffs,
    Media,
    Plugin,
    Retry,
    ToolContext,
    Tracing,
    deny_pattern,
    input_guardrail,
    judged_by,
    output_guardrail,
    tool,
)
from agent_sync.testing import ScriptedModel, call, refuse, say, silence
from tests.support import eventually


@pytest.fixture
def records():
    return []


@pytest.fixture
def traced(server, records):
    def traced(model=None, *, plugins=(), include_content=False, **options):
        return Agent(model or server.model(), plugins=[*plugins, Tracing(records.append, include_content)], **options)

    return traced


def outline(records):
    return [(record.label, record.status) for record in records]


def dumped(records):
    return json.dumps([record.to_dict() for record in records])


def look(where: str) -> str:
    return f"private view of {where}"


def test_a_tool_turn_gives_four_records_and_no_content(server, traced, records):
    server.script(call("look", where="private"), "private")
    result = Conversation(traced(name="clerk", instructions="private", tools=[look]), id="c").prompt("private")
    first, looked, second, session = records
    assert [(r.type, r.name, r.status) for r in records] == [
        ("ai_call", "scripted", "success"),
        ("tool_call", "look", "success"),
        ("ai_call", "scripted", "success"),
        ("session", "clerk", "completed"),
    ]
    assert {(r.run_id, r.parent_run_id, r.conversation_id) for r in records} == {(result.run_id, None, "c")}
    assert first.usage + second.usage == session.usage == result.usage
    assert session.started_at <= first.started_at <= looked.started_at <= second.started_at
    assert session.ended_at.tzinfo is timezone.utc and 0 < second.detail["first_output"] <= second.duration
    assert session.duration >= first.duration + looked.duration + second.duration
    assert "private" not in dumped(records) + repr(records)


def test_content_is_what_is_new_to_each_call_without_attachments_bytes(server, traced, records):
    server.script(call("look", where="up"), "Sky")
    photo = Media.from_bytes(b"pixels", "image/png")
    traced(tools=[look], include_content=True).invoke(["Look", photo], history=[{"role": "user", "content": "Old"}])
    first, looked, second, session = records
    assert first.input == session.input == [{"role": "user", "text": "Look", "media": ["image/png"]}]
    assert first.output[0]["tool_calls"][0]["arguments"] == looked.input == {"where": "up"}
    assert [each["text"] for each in second.input] == [looked.output] == ["private view of up"]
    assert second.output == session.output and session.output[0]["text"] == "Sky"
    assert photo.data not in dumped(records)


@pytest.mark.parametrize("second", [say("Half", end="stall"), say(reasoning=["Hmm"], end="stall"), silence()])
def test_a_cancelled_call_is_skipped_and_its_usage_is_an_estimate(server, traced, records, second):
    def reply(request):
        if not second.texts and not second.reasoning:
            token.cancel()
        return second

    def listen(event):
        if event.type == "message_update" and not event.arguments:
            token.cancel()

    token = CancellationToken()
    server.script(call("look", where="up"), reply)
    traced(tools=[look]).invoke("Go", cancellation_token=token, on_event=listen)
    known, _, cut, session = records
    assert outline([cut, session]) == [("Assistant Cancelled", "skipped"), ("Session Cancelled", "cancelled")]
    assert not known.usage.estimated and cut.usage.estimated and cut.usage.input_tokens > 0
    assert session.usage == known.usage + cut.usage and session.detail == {"stage": "agent", "reason": "cancelled"}


def test_a_run_that_calls_no_model_has_only_its_session(traced, records):
    traced().invoke("Go", timeout=0)
    assert outline(records) == [("Session Cancelled", "cancelled")] and records[0].usage == EMPTY_USAGE


def test_an_error_names_its_class_and_status_but_no_key(server, traced, records):
    def fetch() -> str:
        raise OSError("https://example.com/?key=sk-tool-secret")

    server.script(call("fetch"), refuse(503), refuse(401, "Bad key sk-model-secret"))
    model = server.model(api_key="sk-model-secret\n", retry=Retry(base_delay=0))
    traced(model, tools=[fetch], include_content=True).stream("Go").result()
    assert [(r.status, r.error) for r in records[1:]] == [("error", "OSError")] + [("error", "AuthenticationError")] * 2
    assert (records[2].detail["status_code"], records[2].detail["retries"]) == (401, 1)
    assert "secret" not in dumped(records) + repr(records)


def test_each_way_that_a_tool_call_ends(server, traced, records):
    @tool(parallel=True)
    def ask(ctx: ToolContext) -> str:
        return ctx.ask("Which?")

    @tool(parallel=True)
    def stop(ctx: ToolContext) -> str:
        assert eventually(lambda: any(record.label == "Tool Paused" for record in records))
        token.cancel()
        ctx.token.raise_if_cancelled()

    token = CancellationToken()
    server.script(say(calls=[("missing", {}), ("look", {}), ("ask", {}), ("stop", {}), ("look", {"where": "up"})]))
    traced(tools=[look, ask, stop]).invoke("Go", cancellation_token=token)
    assert outline(records[1:]) == [
        ("Tool Error", "error"),
        ("Tool Error", "error"),
        ("Tool Paused", "skipped"),
        ("Tool Cancelled", "skipped"),
        ("Session Cancelled", "cancelled"),
    ]


def test_a_worker_tools_time_is_its_own(server, traced, records):
    class Finished(Plugin):
        def around_tool(self, run, call):
            stack = ExitStack()
            stack.callback(finished.set)
            return stack

    @tool(parallel=True)
    def quick() -> str:
        return "done"

    def slow() -> str:
        assert finished.wait(5)
        time.sleep(0.05)  # the loop hears that `quick` has ended only after this
        return "done"

    finished = threading.Event()
    server.script(say(calls=[("quick", {}), ("slow", {})]), "Done")
    traced(tools=[quick, slow], plugins=[Finished()]).invoke("Go")
    times = {record.name: record.duration for record in records}
    assert times["quick"] + 0.05 <= times["agent"]


def test_blocked_text_is_in_no_trace_and_a_blocked_answer_was_still_paid_for(server, traced, records):
    server.script("a secret")
    check = deny_pattern("secret")
    agent = traced(guardrails=[input_guardrail(check), output_guardrail(check)], include_content=True)
    agent.invoke("my secret")
    agent.invoke("Hi")
    assert [record.status for record in records] == ["blocked", "success", "blocked"]
    assert records[1].usage.output_tokens == 5 and "secret" not in dumped(records)


def test_discarded_and_recovered_calls_have_records_too(server, traced, records):
    class Persist(Plugin):
        def on_model_error(self, run, error):
            return True

        def after_model(self, run, message):
            return AskAgain("Again.") if message.text == "No" else None

    server.script(refuse(400), "No", "Yes")
    traced(plugins=[Persist()]).invoke("Go")
    assert [(r.status, r.usage.output_tokens) for r in records] == [
        ("error", 0),
        ("success", 5),
        ("success", 5),
        ("completed", 10),
    ]


def test_a_plugin_that_crashes_first_does_not_cost_the_session_record(traced, records):
    class Crash(Plugin):
        def session_start(self, run):
            raise KeyError

    traced(plugins=[Crash()]).stream("Go").result()
    assert [(record.status, record.error) for record in records] == [("error", "KeyError")]


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_sub_agent_and_a_judge_are_traced_once_under_their_parent(server, traced, records, has_its_own):
    make = traced if has_its_own else Agent
    child, judge = make(ScriptedModel("Found"), name="child"), make(ScriptedModel("ALLOW"), name="judge")
    server.script(call("child", task="Find"), "Done")
    result = traced(tools=[child.as_tool(parallel=True)], guardrails=[output_guardrail(judged_by(judge))]).invoke("Go")
    sessions = [(record.name, record.parent_run_id) for record in records if record.type == "session"]
    assert sessions == [("child", result.run_id), ("judge", result.run_id), ("agent", None)]
    calls = [record.usage for record in records if record.type == "ai_call"]
    assert len(calls) == 4 and sum(calls, EMPTY_USAGE) == result.usage


def test_a_handoff_to_a_traced_agent_repeats_nothing(server, traced, records):
    server.script(call("transfer_to_billing"))
    traced(plugins=[Handoffs(traced(ScriptedModel("Paid"), name="billing"))]).invoke("Go")
    assert [record.type for record in records] == ["ai_call", "tool_call", "ai_call", "session"]


def test_a_sink_that_raises_is_logged_and_changes_nothing_but_ctrl_c_passes(caplog):
    def run_with(error):
        def sink(record):
            raise error

        return Agent(ScriptedModel("Hello"), plugins=[Tracing(sink)]).invoke("Hi")

    assert run_with(OSError).content == "Hello"
    assert [entry.message for entry in caplog.records] == ["A trace sink raised"] * 2
    with pytest.raises(KeyboardInterrupt):
        run_with(KeyboardInterrupt)


def test_a_traced_run_needs_no_collector(traced):
    class Context:
        pass

    context = Context()
    alive = weakref.ref(context)
    gc.disable()
    try:
        traced(ScriptedModel("Hello")).invoke("Hi", context=context)
        del context
        assert alive() is None
    finally:
        gc.enable()


def test_bad_arguments():
    with pytest.raises(TypeError, match="JsonLinesSink"):
        Tracing("trace.jsonl")
    with pytest.raises(TypeError, match="True or False"):
        Tracing(print, include_content="false")


def test_an_async_sink_is_refused_rather_than_never_awaited():
    async def sink(record): ...

    with pytest.raises(TypeError, match="async"):
        Tracing(sink)
