import json
import logging

import pytest

from agent_sync import Agent, Conversation, Tracing, input_guardrail, judged_by, tool
from agent_sync.testing import ScriptedModel, call, refuse, say

pytest.importorskip("opentelemetry.sdk")

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from agent_sync.integrations.opentelemetry import OpenTelemetrySink


class Telemetry:
    def __init__(self):
        self.provider, self._exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("app").start_as_current_span

    def plugins(self, **options):
        return [Tracing(OpenTelemetrySink(self.provider), **options)]

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def tree(self, parent=None):
        children = [span for span in self.spans if (span.parent and span.parent.span_id) == parent]
        children.sort(key=lambda span: span.start_time)
        return [(span.name, *self.tree(span.context.span_id)) for span in children]


@pytest.fixture
def telemetry(caplog):
    yield Telemetry()
    assert not [entry for entry in caplog.get_records("call") if entry.name.startswith("opentelemetry")]


@pytest.mark.parametrize("way", ["stream", "start"])
@pytest.mark.parametrize("parallel", [False, True])
def test_spans_nest_under_the_callers_and_round_a_tools_own(server, telemetry, way, parallel):
    @tool(parallel=parallel)
    def look() -> str:
        with telemetry.span("SELECT"):
            return "seen"

    child = Agent(ScriptedModel(call("look"), "Found"), name="child", tools=[look])
    judge = Agent(ScriptedModel("ALLOW"), name="judge")
    server.script(call("child", task="Find"), "Done")
    agent = Agent(
        server.model(),
        tools=[child.as_tool(parallel=parallel)],
        guardrails=[input_guardrail(judged_by(judge))],
        plugins=telemetry.plugins(),
    )
    with telemetry.span("GET /chat") as request:
        list(getattr(agent, way)("Go"))
        assert trace.get_current_span() is request
    chat = ("chat scripted",)
    delegated = ("execute_tool child", ("invoke_agent child", chat, ("execute_tool look", ("SELECT",)), chat))
    assert telemetry.tree() == [
        ("GET /chat", ("invoke_agent agent", ("invoke_agent judge", chat), chat, delegated, chat))
    ]


@pytest.mark.parametrize("include_content", [False, True])
def test_attributes_follow_the_conventions(server, telemetry, include_content):
    def look(where: str) -> str:
        return "private view"

    server.script(call("look", where="private"), "private answer")
    agent = Agent(server.model("openai-chat"), tools=[look], plugins=telemetry.plugins(include_content=include_content))
    Conversation(agent, id="c").prompt("private question")
    first, looked, second, session = (span.attributes for span in telemetry.spans)
    names = {name for span in telemetry.spans for name in span.attributes if name.startswith("gen_ai.")}
    assert names <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert (first["gen_ai.provider.name"], first["gen_ai.request.model"]) == ("openai", "scripted")
    assert (first["gen_ai.usage.output_tokens"], session["gen_ai.usage.output_tokens"]) == (5, 10)
    assert (looked["gen_ai.tool.name"], session["gen_ai.conversation.id"]) == ("look", "c")
    assert telemetry.spans[0].kind is trace.SpanKind.CLIENT
    assert ("private" in str([span.to_json() for span in telemetry.spans])) == include_content
    if include_content:
        response = {"type": "tool_call_response", "id": looked["gen_ai.tool.call.id"], "response": "private view"}
        assert json.loads(second["gen_ai.input.messages"]) == [{"role": "tool", "parts": [response]}]
        assert json.loads(session["gen_ai.output.messages"]) == [
            {"role": "assistant", "parts": [{"type": "text", "content": "private answer"}], "finish_reason": "stop"}
        ]


def test_errors_mark_their_spans_without_their_messages(server, telemetry):
    def fetch() -> str:
        raise OSError("https://example.com/?key=secret")

    server.script(call("fetch"), refuse(401, "A secret"))
    Agent(server.model(), tools=[fetch], plugins=telemetry.plugins()).stream("Go").result()
    assert [(span.status.is_ok, span.attributes.get("error.type")) for span in telemetry.spans] == [
        (True, None),
        (False, "OSError"),
        (False, "AuthenticationError"),
        (False, "AuthenticationError"),
    ]
    assert "secret" not in str([span.to_json() for span in telemetry.spans])


def test_leaving_a_stream_inside_a_sub_agent_ends_every_span_and_none_as_an_error(server, telemetry):
    server.script(say("Half", end="stall"))
    child = Agent(server.model(), name="child")
    agent = Agent(ScriptedModel(call("child", task="Find")), tools=[child.as_tool()], plugins=telemetry.plugins())
    with agent.stream("Go") as run:
        for event in run:
            if event.type == "subagent_event" and event.event.type == "message_update":
                break
    statuses = [span.attributes["agent_sync.status"] for span in telemetry.spans]
    assert statuses == ["success", "skipped", "cancelled", "skipped", "cancelled"]
    assert all(span.status.is_ok for span in telemetry.spans) and trace.get_current_span() is trace.INVALID_SPAN


def test_a_broken_sdk_or_none_changes_nothing(caplog):
    class Broken(SpanProcessor):
        def on_start(self, span, parent_context=None):
            raise OSError

    def look() -> str:
        return "seen"

    def run_with(plugins):
        result = Agent(ScriptedModel(call("look"), "Done"), tools=[look], plugins=plugins).invoke("Go")
        return [message.text for message in result.messages]

    with caplog.at_level(logging.ERROR):
        assert run_with([Tracing(OpenTelemetrySink())]) == ["Go", "", "seen", "Done"] and not caplog.records
    telemetry = Telemetry()
    telemetry.provider.add_span_processor(Broken())
    assert run_with(telemetry.plugins()) == ["Go", "", "seen", "Done"]
