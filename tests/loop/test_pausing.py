import json
from pathlib import Path

import pytest

from agent_sync import (
    Agent,
    CancellationToken,
    Deny,
    Limits,
    Pause,
    RunError,
    StoredDataError,
    ToolContext,
    deny_pattern,
    input_guardrail,
    tool,
)
from agent_sync.testing import ScriptedModel, call, say
from agent_sync.testing.invariants import check_run
from tests.support import hooks, python, results, texts

SAMPLE = (Path(__file__).parents[1] / "samples" / "checkpoint-v1.json").read_text()
BOTH = say(calls=[("refund", {"amount": 5}), ("refund", {"amount": 500})])


def clerk(*replies, **options):
    ran = []

    @tool(needs_approval=lambda call: call.arguments["amount"] > 100)
    def refund(amount: int) -> str:
        ran.append(amount)
        return f"refunded {amount}"

    return Agent(ScriptedModel(*replies), tools=[refund], **options), ran


@pytest.mark.parametrize(
    ("decision", "text"), [(True, "refunded 500"), (Deny("Too much."), "Too much."), (False, "The user declined.")]
)
def test_earlier_calls_run_first_and_each_call_runs_at_most_once(decision, text):
    agent, ran = clerk(BOTH, "Done.")
    run = agent.stream("Go")
    check_run(list(run), paused := run.result())
    assert (paused.status, ran, [c.arguments for c in paused.pending]) == ("paused", [5], [{"amount": 500}])
    with pytest.raises(RunError, match="paused"):
        paused.raise_for_status()
    run = agent.resume_stream(paused.checkpoint, {paused.pending[0].id: decision})
    check_run(list(run), result := run.result())
    assert ran == [5] + [500] * (decision is True) and texts(result.new_messages) == [text, "Done."]
    sent = agent.model.requests[1].messages
    assert [m.tool_call_id for m in sent[2:]] == [c.id for c in sent[1].tool_calls]


def test_a_pause_resumes_in_another_process():
    paused = clerk(BOTH)[0].invoke("Go")
    source = """
import sys
from tests.loop.test_pausing import clerk
agent, ran = clerk("Done.")
print(agent.resume(sys.argv[1], decisions={sys.argv[2]: True}).content, ran)
"""
    assert python(source, paused.checkpoint, paused.pending[0].id) == "Done. [500]\n"


def test_the_first_checkpoint_format_still_resumes():
    agent, ran = clerk("Done.")
    assert agent.resume(SAMPLE, {json.loads(SAMPLE)["paused"][0]["id"]: True}).content == "Done." and ran == [500]


@pytest.mark.parametrize(
    "decide", [lambda id: {}, lambda id: {id: "no"}, lambda id: {id: 1}, lambda id: {id: True, "x": True}]
)
def test_anything_but_a_clear_decision_on_each_call_is_refused(decide):
    agent, ran = clerk()
    with pytest.raises(ValueError, match="call"):
        agent.resume(SAMPLE, decide(json.loads(SAMPLE)["paused"][0]["id"]))
    assert not ran


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 9}, "newer"),
        ({"format": "other"}, "foreign"),
        ({"paused": []}, "damaged"),
        ({"spent": None}, "damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_opened_says_why(change, complaint):
    with pytest.raises(StoredDataError, match=complaint):
        clerk()[0].resume(json.dumps(json.loads(SAMPLE) | change), {})


def test_a_resume_that_is_cancelled_runs_nothing_and_leaves_the_pause():
    agent, ran = clerk(BOTH)
    paused, token = agent.invoke("Go"), CancellationToken(timeout=0)
    run = agent.resume_stream(paused.checkpoint, {paused.pending[0].id: True}, cancellation_token=token)
    check_run(list(run), run.result())
    assert ran == [5] and run.result().messages == paused.messages


def test_limits_hold_across_a_pause():
    agent, _ = clerk(BOTH, "Done.", limits=Limits(max_turns=2))
    paused = agent.invoke("Go")
    assert agent.resume(paused.checkpoint, {paused.pending[0].id: True}).limit == "max_turns"


def test_nobody_is_asked_about_a_call_that_is_invalid_or_denied():
    policy = hooks(before_tool_call=lambda run, call: Deny("No."))
    agent, _ = clerk(say(calls=[("refund", {}), ("refund", {"amount": 500})]), "Done.", plugins=[policy])
    assert agent.invoke("Go").status == "completed"


@pytest.mark.parametrize("parallel", [False, True])
def test_a_tool_can_ask_the_user_questions(parallel):
    @tool(parallel=parallel, needs_approval=True)
    def book(ctx: ToolContext) -> str:
        return f"{ctx.ask('Where?')} {ctx.ask('When?')}"

    agent = Agent(ScriptedModel(call("book"), "Done.", "Pity."), tools=[book])
    result, questions = agent.invoke("Go"), []
    for answer in (True, "Oslo", "today"):
        paused, (pending,) = result, result.pending
        questions.append(pending.question)
        result = agent.resume(paused.checkpoint, {pending.id: answer})
    assert questions == [None, "Where?", "When?"] and texts(result.messages) == ["Go", "", "Oslo today", "Done."]
    assert results(agent.resume(paused.checkpoint, {pending.id: Deny("Never.")}))[0].text.startswith(
        "Never.\nThe tool had begun."
    )


def test_an_approval_rule_sees_a_number_that_the_model_wrote_as_text():
    agent, ran = clerk(call("refund", amount="500"))
    assert agent.invoke("Go").status == "paused" and not ran


def test_an_approval_rule_sees_defaults_and_no_nan():
    @tool(needs_approval=lambda call: call.arguments["force"] or call.arguments["share"] > 0.5)
    def wipe(share: float, force: bool = True) -> None:
        pytest.fail("it ran unapproved")

    model = ScriptedModel(call("wipe", share="NaN", force=False), call("wipe", share=0))
    paused = Agent(model, tools=[wipe]).invoke("Go")
    assert paused.status == "paused" and "finite" in results(paused)[0].text


def test_a_log_of_new_messages_keeps_the_real_result_of_a_paused_call():
    agent, _ = clerk(BOTH, "Done.", "Fine.")
    paused = agent.invoke("Go")
    log = paused.new_messages + agent.resume(paused.checkpoint, {paused.pending[0].id: True}).new_messages
    assert texts(results(agent.invoke("Well?", history=log))) == ["refunded 5", "refunded 500"]


def test_a_plugins_pause_can_be_approved():
    agent, ran = clerk(call("refund", amount=5), "Done.", plugins=[hooks(before_tool_call=lambda run, call: Pause())])
    paused = agent.invoke("Go")
    assert agent.resume(paused.checkpoint, {paused.pending[0].id: True}).content == "Done." and ran == [5]


def test_a_pause_that_cannot_be_saved_fails_the_run():
    agent, _ = clerk(BOTH, plugins=[hooks(before_tool_call=lambda run, call: Pause(saved=object()))])
    run = agent.start("Go")
    check_run(list(run), run.result())
    assert run.result().status == "error"


def test_a_tool_that_catches_everything_still_pauses_for_its_question():
    def book(ctx: ToolContext) -> str:
        try:
            return ctx.ask("Where?")
        except Exception:
            return "It went wrong."

    assert Agent(ScriptedModel(call("book")), tools=[book]).invoke("Go").pending[0].question == "Where?"


def test_a_cancelled_run_leaves_no_question_waiting():
    token = CancellationToken()

    @tool(parallel=True)
    def ask(ctx: ToolContext) -> str:
        return ctx.ask("Which?")

    @tool(parallel=True)
    def stop() -> None:
        token.cancel()

    agent = Agent(ScriptedModel(say(calls=[("ask", {}), ("stop", {})])), tools=[ask, stop])
    result = agent.invoke("Go", cancellation_token=token)
    assert result.cancelled and not any("waiting" in text for text in texts(result.messages))


def test_a_sub_agent_that_acted_before_its_pause_is_never_said_not_to_have_run():
    child, ran = clerk(BOTH)
    agent = Agent(ScriptedModel(call("agent", task="Refund")), tools=[child.as_tool()])
    paused = agent.invoke("Go")
    assert ran == [5] and "part of its work may be done" in results(paused)[0].text
    token = CancellationToken()

    def stop(event):
        if event.type == "tool_execution_start":
            token.cancel()

    cancelled = agent.resume(paused.checkpoint, {paused.pending[0].id: True}, cancellation_token=token, on_event=stop)
    assert results(cancelled)[0].text.startswith("Outcome unknown")


def test_an_answer_passes_the_input_guardrails():
    def ask(ctx: ToolContext) -> str:
        return ctx.ask("Which?")

    agent = Agent(ScriptedModel(call("ask")), tools=[ask], guardrails=[input_guardrail(deny_pattern("secret"))])
    paused = agent.invoke("Go")
    result = agent.resume(paused.checkpoint, {paused.pending[0].id: "The secret one"})
    assert result.blocked and "secret" not in "".join(texts(result.messages))
