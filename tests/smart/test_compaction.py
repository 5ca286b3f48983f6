import re

import pytest

from agent_sync import (
    Agent,
    CancellationToken,
    ContextOverflowError,
    CustomMessage,
    Limits,
    Plugin,
    RunError,
    StoredDataError,
    Tracing,
    create_smart_agent,
    dump_messages,
    load_messages,
)
from agent_sync.history.reading import read_messages
from agent_sync.integrations.wsgi import sse
from agent_sync.plugins.compaction import Compaction
from agent_sync.providers.estimate import estimate_request
from agent_sync.testing import ScriptedModel, call, refuse, say, silence
from tests.smart.support import is_sendable, of_type, once, refund, results, text_of

LONG = read_messages(
    {"role": ("user", "assistant")[n % 2], "content": f"turn{n} " + "filler " * 200} for n in range(40)
)
OVERFLOW = refuse(400, "Too long.", code="context_length_exceeded")

# As version 1 wrote it. Every later release must read it.
STORED = """{"format":"agent_sync.messages","version":1,"messages":[
{"role":"user","text":"old"},{"role":"assistant","text":"older"},{"role":"user","text":"kept"},
{"role":"custom","kind":"agent_sync.summary",
 "data":{"format":"agent_sync.summary","version":1,"text":"Gist.","kept":1}},
{"role":"assistant","text":"answer"}]}"""


def smart(*replies, at=4000, **options):
    return create_smart_agent(ScriptedModel(*replies), compact_at_tokens=at, **options)


def is_summary(request):
    return not request.tools


def page(n: int) -> str:
    return f"page{n} " + "text " * 200


def test_old_turns_are_summarised_for_the_model_and_stay_in_the_transcript():
    agent, events, pieces = smart("Gist.", "Answer."), [], []
    history = [*read_messages([{"role": "system", "content": "Be kind."}]), *LONG]
    result = agent.invoke("Next", history=history, on_event=events.append, on_stream=pieces.append)
    summarising, answering = agent.model.requests
    assert "turn0 " in text_of(summarising) and "turn39" not in text_of(summarising)
    assert answering.messages[0].text == "Be kind." and "Gist." in answering.messages[1].text
    assert [m.text[:6] for m in answering.messages[2:]] == ["turn38", "turn39", "Next"]
    assert result.messages[:41] == history and [piece.text for piece in pieces] == ["Answer."]
    (event,) = of_type(events, "compacted")
    assert event.tokens_before > 14000 and event.input_tokens == 10 and result.usage.input_tokens == 20


def test_a_saved_summary_is_reused_and_the_request_keeps_its_prefix():
    first = smart("Gist.", "Answer.")
    saved = dump_messages(first.invoke("Next", history=LONG).messages)
    second = smart("More.")
    second.invoke("And?", history=load_messages(saved))
    before, (after,) = first.model.requests[-1].messages, second.model.requests
    assert after.messages[: len(before)] == before


def test_a_stored_summary_of_version_1_is_read():
    agent = smart("Ok.")
    agent.invoke("new", history=load_messages(STORED))
    assert [m.text for m in agent.model.requests[0].messages] == ["Gist.", "kept", "answer", "new"]


@pytest.mark.parametrize(("old", "new", "words"), [('1,"text"', '2,"text"', "newer"), (":1}}", ":-1}}", "damaged")])
def test_a_newer_or_damaged_summary_is_refused(old, new, words):
    with pytest.raises(RunError, match=words) as caught:
        smart("Ok.").invoke("new", history=load_messages(STORED.replace(old, new)))
    assert isinstance(caught.value.__cause__, StoredDataError)


@pytest.mark.parametrize(("reported", "compacts"), [(5000, True), (100, False)])
def test_reported_usage_decides(reported, compacts):
    agent = smart(say("Short.", input_tokens=reported), lambda request: "Gist.")
    history = agent.invoke("Hi").messages
    assert bool(of_type(agent.stream("More", history=history), "compacted")) == compacts


@pytest.mark.parametrize("at", [1500, 3000, 6000, 7000])
def test_calls_and_results_stay_together_and_requests_stay_bounded(at):
    turns = iter(range(30))

    def reply(request):
        if is_summary(request):
            return "Gist."
        turn = next(turns, None)
        calls = [] if turn is None else [("page", {"n": 5 * turn + n}) for n in range(5)]
        return say("Ok.", calls=calls, input_tokens=estimate_request(request))

    agent = smart(reply, at=at, tools=[page])
    result = agent.invoke("Read it all")
    sent = [request for request in agent.model.requests if not is_summary(request)]
    assert len(results(result)) == 150 and len(sent) < len(agent.model.requests)
    for turn, request in enumerate(sent[1:]):
        tool_texts = [m.text for m in request.messages if m.role == "tool"]
        assert len(tool_texts) % 5 == 0 and all(text.startswith("page") for text in tool_texts)
        assert tool_texts[-1] == page(5 * turn + 4) and "Read it all" in text_of(request)
        assert estimate_request(request) < max(at, 2000) + 100


@pytest.mark.parametrize(
    "failure", [refuse(400, "Broken."), say(), say(" \n"), say("Half", end="drop"), say("Half", end="length")]
)
def test_a_failed_summary_changes_nothing_and_is_not_tried_at_every_turn(failure, caplog):
    agent = smart(failure, say(calls=[("page", {"n": 1})], input_tokens=14500), "Answer.", tools=[page])
    result = agent.invoke("Next", history=LONG)
    assert result.content == "Answer." and not any(m.role == "custom" for m in result.messages)
    assert agent.model.requests[-1].messages[:40] == LONG and "The summary failed" in caplog.text


def test_a_cancel_hangs_up_the_summary_and_changes_nothing(server):
    server.script(say("Gi", end="stall"))
    token = CancellationToken()
    with once(server.wait_for_request, token.cancel):
        agent = create_smart_agent(server.model(), compact_at_tokens=4000)
        result = agent.invoke("Next", history=LONG, cancellation_token=token)
    assert result.status == "cancelled" and result.messages[:-1] == LONG and result.messages[-1].text == "Next"
    assert server.requests[0].hung_up.wait(5) and len(server.requests) == 1
    assert result.usage.estimated and result.usage.input_tokens > 10_000


@pytest.mark.parametrize("overflows", [False, True])
def test_heartbeats_go_on_during_a_summary_and_a_failed_write_hangs_it_up(server, overflows):
    server.script(*[OVERFLOW] * overflows, silence())
    agent = create_smart_agent(server.model(), compact_at_tokens=100_000 if overflows else 4000)
    stream = agent.stream("Next", history=LONG, timeout=10)
    body = sse(stream, heartbeat=0.01)
    while len(server.requests) <= overflows:
        assert next(body) == b":\n\n"
    assert [next(body) for _ in range(3)] == [b":\n\n"] * 3
    body.close()
    assert server.requests[-1].hung_up.wait(5) and stream.result().cancelled.reason == "disconnected"
    assert stream.result().messages[:-1] == LONG


@pytest.mark.parametrize(
    ("reply", "status"), [("Gist.", "success"), (refuse(400), "error"), (say("Gi", end="stall"), "skipped")]
)
def test_a_summary_is_traced_as_a_call_of_its_run(reply, status):
    records = []
    agent = smart(reply, "Answer.", plugins=[Tracing(records.append)])
    result = agent.invoke("Next", history=LONG, timeout=0.5 if status == "skipped" else None)
    *calls, session = records
    assert (calls[0].status, calls[0].detail["purpose"], session.type) == (status, "summary", "session")
    assert {(call.type, call.run_id, call.parent_run_id) for call in calls} == {("ai_call", result.run_id, None)}
    assert sum(call.usage.total_tokens for call in calls) == session.usage.total_tokens > 0


def test_a_summary_that_spends_the_budget_is_kept_and_no_call_follows():
    agent = smart(say("Gist.", output_tokens=500), limits=Limits(max_output_tokens=100))
    result = agent.invoke("Next", history=LONG)
    assert (result.limit, result.messages[-1].role, len(agent.model.requests)) == ("max_output_tokens", "custom", 1)


def test_an_overflow_is_answered_by_one_summary():
    agent = smart(OVERFLOW, "Gist.", "Answer.", at=100_000)
    events = list(agent.stream("Next", history=LONG))
    assert events[-1].result.content == "Answer." and "turn0 " not in text_of(agent.model.requests[-1])
    assert len(of_type(events, "message_start")) == len(of_type(events, "message_end"))


@pytest.mark.parametrize(
    ("history", "replies"), [(LONG, [OVERFLOW, "Gist.", OVERFLOW]), (LONG, [OVERFLOW, say()]), ([], [OVERFLOW])]
)
def test_an_overflow_that_a_summary_cannot_cure_fails_the_run(history, replies):
    agent = smart(*replies, at=100_000)
    with pytest.raises(RunError) as caught:
        agent.invoke("Next", history=history)
    assert isinstance(caught.value.__cause__, ContextOverflowError) and len(agent.model.requests) == len(replies)


def test_after_an_overflow_a_summary_that_ran_too_long_is_used_and_marked():
    agent = smart(OVERFLOW, say("Gist", end="length"), "Answer.", at=100_000)
    assert agent.invoke("Next", history=LONG).content == "Answer."
    assert "Gist\n(The summary was cut short" in text_of(agent.model.requests[-1])


def test_a_history_many_times_the_window_is_summarised_in_pieces_with_none_left_out():
    def reply(request):
        if estimate_request(request) > 5000:
            return OVERFLOW
        return " ".join(re.findall(r"turn\d+", text_of(request)))

    answer = smart(reply, at=100_000).invoke("Next", history=LONG).content
    assert answer.split() == [f"turn{n}" for n in range(40)]


def test_results_that_overflow_on_their_own_are_summarised_and_the_request_is_kept():
    agent = smart(say(calls=[("page", {"n": n}) for n in range(9)]), OVERFLOW, "Gist.", "Answer.", tools=[page])
    assert agent.invoke("Read it all").content == "Answer."
    summary, request = agent.model.requests[-1].messages
    assert 'page {"n":8}' in summary.text and request.text == "Read it all"


def test_instructions_that_are_over_the_threshold_do_not_cause_a_summary_at_every_turn():
    turns = iter(range(20))

    def reply(request):
        more = not is_summary(request) and next(turns, None) is not None
        return say("Ok.", calls=[("page", {"n": 1})] * more, input_tokens=estimate_request(request))

    agent = smart(reply, tools=[page], instructions="rule " * 4000)
    agent.invoke("Go")
    assert 1 <= sum(map(is_summary, agent.model.requests)) <= 6


def test_what_a_plugin_hides_from_the_model_is_hidden_from_the_summary_too():
    class Redact(Plugin):
        def transform_context(self, run, messages):
            return [m.replace(text=m.text.replace("turn1 ", "hidden ")) for m in messages]

        def convert_to_llm(self, run, messages):
            return [{"role": "user", "content": m.text} if m.role == "custom" else m for m in messages]

    agent = smart("Gist.", "Answer.", plugins=[Redact()])
    agent.invoke("Next", history=[CustomMessage(text="a note"), *LONG])
    record = text_of(agent.model.requests[0])
    assert "turn1 " not in record and "hidden" in record and "a note" in record


def test_another_model_can_write_the_summaries():
    cheap, main = ScriptedModel("Gist."), ScriptedModel("Answer.")
    Agent(main, plugins=[Compaction(4000, model=cheap)]).invoke("Next", history=LONG)
    assert "Gist." in text_of(main.requests[0])


def test_a_summary_survives_a_pause_and_a_retry():
    paused = smart("Gist.", call("refund", order="A"), tools=[refund]).invoke("Next", history=LONG)
    fresh = smart(say("Hal", end="drop"), "Whole.", tools=[refund])
    with pytest.raises(RunError) as caught:
        fresh.resume(paused.checkpoint, {paused.pending[0].id: True})
    result = fresh.invoke(history=caught.value.result.messages)
    assert result.content == "Whole." and is_sendable(result.messages)
    assert fresh.model.requests[0].messages == fresh.model.requests[1].messages


def test_a_cut_result_can_be_read_to_its_end():
    whole, seen = "".join(f"{n:04}," for n in range(500)), []

    def big() -> str:
        return whole

    def reply(request):
        text = request.messages[-1].text
        if found := re.search(r"\[Cut: .* of result (\S+)\.\]", text):
            seen.append(found[1])
            return call("read_tool_result", call_id=seen[0])
        body, _, note = text.partition("\n[Go on with offset=")
        seen.append(body)
        return call("read_tool_result", call_id=seen[0], offset=int(note.split(",")[0])) if note else "Done."

    smart(call("big"), reply, tools=[big], limits=Limits(max_tool_result_chars=600)).invoke("Go")
    assert "".join(seen[1:]) == whole


def test_a_result_whose_id_is_forgotten_can_be_found_by_its_arguments():
    def fetch_listed(request):
        if len(request.messages) > 6:
            return "Done."
        return call("read_tool_result", call_id=request.messages[-1].text.splitlines()[1].split(":")[0])

    calls = say(calls=[("page", {"n": 77}), ("page", {"n": 88})])
    agent = smart(calls, call("read_tool_result", call_id='"n":77'), fetch_listed, tools=[page])
    assert results(agent.invoke("Go"))[-1].text == page(77)


def test_a_result_that_a_plugin_hides_cannot_be_read_back():
    class Redact(Plugin):
        def transform_context(self, run, messages):
            return [m.replace(text="Hidden.") if getattr(m, "tool_name", "") == "record" else m for m in messages]

    def record() -> str:
        return "secret"

    def recall(request):
        return call("read_tool_result", call_id=request.messages[1].tool_calls[0].id)

    def reply(request):
        return {1: call("record"), 5: "Done."}.get(len(request.messages)) or recall(request)

    result = create_smart_agent(ScriptedModel(reply), tools=[record], plugins=[Redact()]).invoke("Go")
    assert result.messages[4].text == "Hidden."


def test_under_a_cost_limit_a_summariser_with_no_price_is_an_error():
    pytest.importorskip("genai_prices")
    model = ScriptedModel("Hello")
    model.provider, model.name = "openai", "gpt-4o-mini"
    agent = Agent(model, limits=Limits(max_cost=5), plugins=[Compaction(1000, model=ScriptedModel("Summary"))])
    with pytest.raises(RunError, match="No price is known for scripted"):
        agent.invoke("Hi", history=[{"role": role, "content": "word " * 300} for role in ["user", "assistant"] * 5])
