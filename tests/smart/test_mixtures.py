"""Every feature at once, under a model that answers at random and a Stop at a random event."""

import itertools
import random

import pytest

from agent_sync import (
    Agent,
    CancellationToken,
    Conversation,
    Deny,
    MemoryStore,
    OutputValidationError,
    ProviderError,
    Tracing,
    create_smart_agent,
    deny_pattern,
    output_guardrail,
    tool,
)
from agent_sync.history.repair import repair
from agent_sync.integrations.wsgi import sse
from agent_sync.testing import ScriptedModel, call, check_transcript, refuse, say, sweep

OVERFLOW = refuse(400, "Too long.", code="context_length_exceeded")


def page() -> str:
    return "word " * 300


def random_model(chance):
    numbers = itertools.count()

    def reply(request):
        if not request.tools:
            return chance.choice(["Gist.", "Gist.", "", refuse(400)])
        if chance.random() < 0.4:
            return chance.choice([say('{"value":', "1}"), '{"value":1}', "invalid", say("SEC", "RET"), OVERFLOW])
        arguments = {"pay": {"n": next(numbers)}, "child": {"task": "Go"}, "update_plan": {"steps": [{"step": "a"}]}}
        tools = chance.sample(list(request.tools), chance.choice([1, 2]))
        return say(calls=[(each.name, arguments.get(each.name, {})) for each in tools])

    return ScriptedModel(reply)


def stop_at(number):
    token, count = CancellationToken(), itertools.count()
    return {"cancellation_token": token, "on_event": lambda event: next(count) == number and token.cancel()}


@pytest.mark.parametrize("seed", range(12))
def test_a_stored_conversation_stays_whole_and_each_payment_runs_once(seed):
    chance, store, paid, records = random.Random(seed), MemoryStore(), [], []

    @tool(needs_approval=True)
    def pay(n: int) -> None:
        paid.append(n)

    model = random_model(chance)
    child = create_smart_agent(model, name="child", tools=[pay, page], compact_at_tokens=800)
    agent = create_smart_agent(
        model,
        compact_at_tokens=1000,
        tools=[pay, page],
        subagents=[child.as_tool(parallel=seed % 2 == 0)],
        handoffs=[Agent(model, name="other", tools=[pay, page])],
        output_type=int,
        guardrails=[output_guardrail(deny_pattern("SECRET"))],
        plugins=[Tracing(records.append)],
    )
    for _ in range(15):
        records.clear()
        chat, options = Conversation(agent, store=store, id="chat"), stop_at(chance.randrange(60))
        decisions = {pending.id: chance.choice([True, Deny("No")]) for pending in chat.pending}
        stream = chat.resume_stream(decisions, **options) if decisions else chat.stream("Go", **options)
        assert b"SEC" not in b"".join(sse(stream))
        result = stream.result()
        assert isinstance(result.error, ProviderError | OutputValidationError | None)
        assert result.status != "completed" or result.output == 1
        # A run puts results in call order, which the store learns only when that run commits something.
        stored = Conversation(agent, store=store, id="chat").messages
        assert (stored if result.new_messages else repair(stored)) == result.messages
        check_transcript(result.messages)
        assert (records[-1].run_id, records[-1].status) == (result.run_id, result.status)
        assert sum(each.usage.total_tokens for each in records if each.type == "ai_call") == result.usage.total_tokens
    assert len(set(paid)) == len(paid)


def test_a_run_with_summaries_survives_a_fault_at_every_step():
    def make_agent():
        replies = iter([call("page"), call("page"), call("page"), OVERFLOW, "Done."])
        model = ScriptedModel(lambda request: next(replies) if request.tools else say("Gi", "st."))
        return create_smart_agent(model, tools=[page], compact_at_tokens=300, plugins=[Tracing(lambda record: None)])

    assert any(event.type == "compacted" for event in make_agent().stream("Go"))
    assert sweep(make_agent, "Go")
