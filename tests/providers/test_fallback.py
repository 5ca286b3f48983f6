import pytest

from agent_sync import Agent, AuthenticationError, CancellationToken, FallbackModel
from agent_sync.testing import ScriptedModel, call, refuse, say, silence
from tests.providers.support import NO_RETRY, QUICK_RETRY, add
from tests.support import PATIENCE, once_served, raises, texts


def pair(server, **options):
    return FallbackModel(
        server.model("anthropic", **{"retry": NO_RETRY, **options}), server.model("gemini", retry=NO_RETRY)
    )


def test_the_next_model_answers_once_the_retries_are_spent_and_each_call_starts_again(server, caplog):
    server.script(refuse(503), refuse(503), call("add", a=1, b=2), "3")
    result = Agent(pair(server, retry=QUICK_RETRY), tools=[add]).invoke("Go")
    assert [request.api for request in server.requests] == ["anthropic", "anthropic", "gemini", "anthropic"]
    assert [m.provider for m in result.messages if m.role == "assistant"] == ["gemini", "anthropic"]
    assert "anthropic:scripted failed" in caplog.text


def test_the_usage_of_a_failed_model_is_not_taken_for_the_answers(server):
    server.script(say(end="eof", input_tokens=999), "Second")
    assert Agent(pair(server)).invoke("Hi").usage.input_tokens == 10


@pytest.mark.parametrize(
    "reply", [say("Hel", end="drop"), say(reasoning=["Hm"], end="eof"), say(calls=[("add", {})], end="eof")]
)
def test_two_answers_are_never_spliced(server, reply):
    server.script(reply, "Second")
    result = Agent(pair(server), tools=[add]).stream("Hi").result()
    assert (result.status, result.failure.provider, len(server.requests)) == ("error", "anthropic", 1)


@pytest.mark.parametrize("failures", [0, 1])
def test_a_cancel_hangs_up_and_asks_nobody_else(server, failures):
    server.script(*[refuse(500)] * failures, silence())
    token, spare = CancellationToken(), ScriptedModel("Spare")
    once_served(server, token.cancel, failures + 1)
    result = Agent(FallbackModel(pair(server), spare)).invoke("Hi", cancellation_token=token)
    assert server.requests[-1].hung_up.wait(PATIENCE) and result.status == "cancelled"
    assert (len(server.requests), spare.requests) == (failures + 1, [])


def test_a_silent_model_is_replaced(server, caplog):
    model = FallbackModel(server.model(first_output_timeout=0.05), ScriptedModel("Second"))
    server.script(silence())
    assert Agent(model).invoke("Hi").content == "Second" and "first_output_timeout" in caplog.text


def test_when_all_fail_the_last_error_is_reported(server):
    server.script(refuse(500), refuse(401))
    result = Agent(pair(server)).stream("Hi").result()
    assert isinstance(result.error, AuthenticationError) and result.failure.provider == "gemini"
    assert texts(result.messages) == ["Hi"]


def test_strings_and_foreign_failures():
    broken = ScriptedModel()
    broken.stream = raises(ConnectionError("down"))
    model = FallbackModel("openai:gpt-5-mini", broken, ScriptedModel("Third"))  # the first has no key, so sends nothing
    assert Agent(model).invoke("Hi").content == "Third"
    assert repr(model) == "FallbackModel(openai:gpt-5-mini, scripted:scripted, scripted:scripted)"
    with pytest.raises(TypeError, match="list is not a model"):
        FallbackModel([broken])
