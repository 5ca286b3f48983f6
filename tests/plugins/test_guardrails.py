import pytest

from agent_sync import (
    Agent,
    CancellationToken,
    deny_longer_than,
    deny_pattern,
    input_guardrail,
    judged_by,
    output_guardrail,
)
from agent_sync.testing import ScriptedModel, call, say, silence
from agent_sync.testing.invariants import check_run
from tests.support import PATIENCE, hooks, once_served, raises, roles, texts

NO_SECRETS = deny_pattern("secret", "No secrets.")


@pytest.mark.parametrize("check", [NO_SECRETS, deny_longer_than(5)])
def test_a_blocked_prompt_is_neither_sent_nor_kept(check):
    agent = Agent(model := ScriptedModel("Hello"), guardrails=[input_guardrail(check)])
    result = agent.invoke("my secret")
    assert (result.status, result.messages, model.requests) == ("blocked", [], []) and result.blocked.reason
    assert agent.invoke("Hi").content == "Hello"


@pytest.mark.parametrize(
    ("reply", "check", "status"),
    [
        (say("a sec", "ret", reasoning=["secret"]), NO_SECRETS, "blocked"),
        (say("a secret", end="stall"), NO_SECRETS, "cancelled"),
        (say("a secret", end="eof"), NO_SECRETS, "error"),
        (say("a secret"), raises(OSError()), "error"),
        (say("a secret"), lambda text, run: False, "error"),
        (say("a secret"), lambda text, run: run.token.cancel(), "cancelled"),
    ],
)
def test_text_that_has_not_passed_reaches_no_consumer(reply, check, status):
    agent = Agent(ScriptedModel(reply), guardrails=[output_guardrail(check)])
    run = agent.stream("Hi", timeout=0.2 if reply.end == "stall" else None)
    check_run(events := list(run), run.result())
    assert (
        run.result().status == status and roles(run.result().messages) == ["user"] and run.result().usage.output_tokens
    )
    assert "a sec" not in str([event.to_dict() for event in events]) and "message_update" not in [
        e.type for e in events
    ]


def test_a_guardrail_checks_what_plugins_made_and_the_consumer_gets_that():
    shout = hooks(after_model=lambda run, message: message.replace(text=message.text.upper()))
    agent = Agent(ScriptedModel(say("se", "cret")), plugins=[shout], guardrails=[output_guardrail(NO_SECRETS)])
    assert list(agent.stream("Hi").iter_text()) == ["SECRET"]


@pytest.mark.parametrize(
    ("verdict", "reason"), [("**Allow.**", None), ("DENY: Rude.", "Rude."), ("ALLOW? No", "ALLOW? No")]
)
def test_a_judge_passes_only_what_it_plainly_allows(verdict, reason):
    judge = Agent(bench := ScriptedModel(verdict), instructions="No rudeness.")
    result = Agent(ScriptedModel("Hello"), guardrails=[output_guardrail(judged_by(judge))]).invoke("Hi")
    assert (result.blocked and result.blocked.reason) == reason and result.usage.input_tokens == 20
    assert "Hello" in texts(bench.requests[0].messages)[0]


def test_a_cancel_hangs_up_the_judge(server):
    server.script(silence())
    once_served(server, (token := CancellationToken()).cancel)
    agent = Agent(ScriptedModel(), guardrails=[input_guardrail(judged_by(Agent(server.model())))])
    result = agent.invoke("Hi", cancellation_token=token)
    assert (result.cancelled.stage, result.messages) == ("before_guardrails", []) and server.requests[0].hung_up.wait(
        PATIENCE
    )


def test_what_the_run_lets_through_its_judge_does_too():
    def look() -> str:
        raise TimeoutError

    guardrail = input_guardrail(judged_by(Agent(ScriptedModel(call("look"), "ALLOW"), tools=[look])))
    with pytest.raises(TimeoutError) as caught:
        Agent(ScriptedModel("Hello"), guardrails=[guardrail], propagate=[TimeoutError]).invoke("Hi")
    assert caught.value.agent_result.cancelled
