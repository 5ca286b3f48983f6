import pytest
from pydantic import BaseModel

from agent_sync import (
    Agent,
    AuthenticationError,
    CancellationToken,
    ContextOverflowError,
    Limits,
    RunError,
    from_langchain_model,
)
from agent_sync.testing import call, check_transcript, refuse, say, silence
from tests.providers.support import IMAGE, PDF, add, last_sent
from tests.support import PATIENCE, once_served, texts

langchain_openai = pytest.importorskip("langchain_openai")


def chat(server, **options):
    options = {"use_responses_api": False, "max_retries": 0, **options}
    return langchain_openai.ChatOpenAI(model="m", base_url=f"{server.url}/v1", api_key="scripted-key", **options)


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}, {"disable_streaming": True}], ids=str)
def test_tools_usage_and_streaming(server, options):
    server.script(say("Adding.", calls=[("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})]), say("3 and ", "7"))
    shown = []
    agent = Agent(from_langchain_model(chat(server, **options)), instructions="Be brief.", tools=[add])
    result = agent.invoke("Go", on_stream=lambda chunk: shown.append(chunk.text))
    assert texts(result.messages) == ["Go", "Adding.", "3", "7", "3 and 7"]
    assert shown[1:] == (["3 and 7"] if "disable_streaming" in options else ["3 and ", "7"])
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.estimated) == (20, 10, False)
    assert (result.messages[-1].provider, result.messages[-1].model) == ("langchain", "m")
    assert "Be brief." in last_sent(server) and ("include_usage" in last_sent(server)) == (not options)
    check_transcript(result.messages)


def test_reasoning_media_and_typed_output(server):
    class Total(BaseModel):
        grand_total: int

    server.script(say('{"grand_total": 3}', reasoning=["Hm."]))
    result = Agent(from_langchain_model(chat(server, use_responses_api=True)), output_type=Total).invoke(
        ["Sum", IMAGE, PDF]
    )
    assert (result.output.grand_total, result.messages[-1].reasoning) == (3, "Hm.")
    assert all(text in last_sent(server) for text in (IMAGE.data, PDF.data, "grand_total"))


@pytest.mark.parametrize("responses", [False, True])
def test_limits(server, responses):
    server.script(call("add", a=1, b=2), "3", say("Cu", calls=[("add", '{"a": 1, "b": 2')], end="length"))
    agent = Agent(
        from_langchain_model(chat(server, use_responses_api=responses)), tools=[add], limits=Limits(max_turns=2)
    )
    agent.invoke("Go")
    assert server.requests[1].body["tool_choice"] == "none"
    result = agent.invoke("Go")
    assert (result.limit, texts(result.messages)) == ("max_tokens", ["Go", "Cu"])


def test_cut_arguments_are_not_patched_up_as_langchain_would(server):
    server.script(say(calls=[("add", '{"a": 1, "b": 2')]), "Sorry.")
    assert Agent(from_langchain_model(chat(server)), tools=[add]).invoke("Go").messages[2].is_error


def test_a_cancel_returns_at_once_and_hangs_up_at_the_next_chunk(server):
    server.script(say(*["word "] * 2000, gap=0.02), silence())
    agent, token = Agent(from_langchain_model(chat(server))), CancellationToken()
    result = agent.invoke("Go", cancellation_token=token, on_stream=lambda chunk: token.cancel())
    assert result.content == "word " and server.requests[0].hung_up.wait(PATIENCE)
    token = CancellationToken()
    once_served(server, token.cancel, 2)
    assert agent.invoke("Go", cancellation_token=token).status == "cancelled"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (refuse(401, "Bad scripted-key"), AuthenticationError),
        (refuse(400, code="context_length_exceeded"), ContextOverflowError),
    ],
)
def test_http_errors_are_typed(server, reply, kind):
    server.script(reply)
    error = Agent(from_langchain_model(chat(server))).stream("Hi").result().error
    assert type(error) is kind and "scripted-key" not in f"{error} {error.body} {error.__context__}"


def test_mistakes(server):
    with pytest.raises(TypeError, match="takes a chat model"):
        from_langchain_model("gpt-5")
    with pytest.raises(TypeError, match="from_langchain_model"):
        Agent(chat(server))


@pytest.mark.parametrize("wrap", ["with_config", "with_fallbacks"])
def test_a_wrapped_model_keeps_its_settings_and_hides_its_key(server, wrap):
    server.script(lambda request: refuse(401, "Incorrect key: scripted-key"))
    bound = chat(server).bind(stop=["Enough"])
    wrapped = bound.with_config(tags=["a"]) if wrap == "with_config" else bound.with_fallbacks([bound])
    with pytest.raises(RunError) as caught:
        Agent(from_langchain_model(wrapped), tools=[add]).invoke("Go")
    assert "Incorrect key" in str(caught.value) and "scripted-key" not in str(caught.value)
    assert all(word in last_sent(server) for word in ("Enough", '"add"', "include_usage"))


def test_it_is_priced_by_its_name(server):
    pytest.importorskip("genai_prices")
    server.script("Hello")
    model = from_langchain_model(chat(server).model_copy(update={"model_name": "gpt-4o-mini"}))
    assert Agent(model, limits=Limits(max_cost=1)).invoke("Hi").content == "Hello"
