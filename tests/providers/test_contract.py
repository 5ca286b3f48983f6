"""What every provider does, whichever format it speaks."""

import itertools
import json
import zlib

import pytest
from pydantic import BaseModel

from agent_sync import (
    AbortError,
    Agent,
    AssistantMessage,
    BrokenStreamError,
    CancellationToken,
    Limits,
    ProviderTimeoutError,
    Retry,
    SystemMessage,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from agent_sync.testing import Reply, call, check_transcript, refuse, say, silence
from agent_sync.testing.strict import FORMATS as SERVER_SIDES
from tests.providers.support import (
    FORMATS,
    HI,
    IMAGE,
    PDF,
    QUICK_RETRY,
    add,
    answer_to,
    body_for,
    calls_in,
    each_format,
    each_provider,
    last_sent,
)
from tests.support import PATIENCE, once_served, texts

TWO_CALLS = [("add", {"a": 1, "b": 2}), ("add", {"a": 30, "b": 47})]
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def stream_of(server, name, reply):
    output, ending = SERVER_SIDES[server.model(name).api].frames(reply, 1)
    return output + ending


@each_provider
@both_ways
def test_text_reasoning_parallel_calls_and_usage(server, name, stream):
    server.script(say("Add", "ing.", reasoning=["Two ", "sums."], calls=TWO_CALLS), say("3 and ", "77"))
    result = Agent(server.model(name, stream=stream), instructions="Be brief.", tools=[add]).invoke("Go")
    assert texts(result.messages) == ["Go", "Adding.", "3", "77", "3 and 77"]
    first = result.messages[1]
    assert (first.reasoning, first.stop_reason, first.provider, first.model) == (
        "Two sums.",
        "tool_use",
        name,
        "scripted",
    )
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.estimated) == (20, 10, False)
    assert "Be brief." in last_sent(server) and "Add two numbers." in last_sent(server)
    assert server.requests[0].client_port == server.requests[1].client_port


@each_provider
def test_nothing_optional_is_sent_unasked_and_the_key_is_only_in_a_header(server, name):
    text = json.dumps(body_for(server, name))
    assert [
        word for word in ("temperature", "top_p", "topP", "stop", "reasoning", "tool", "null") if word in text
    ] == []
    request = server.requests[0]
    assert "scripted-key" in str(request.headers) and "scripted-key" not in request.path + text


@each_provider
@pytest.mark.parametrize("phase", ["headers", "whole", "reasoning", "text", "call"])
def test_a_cancel_hangs_up_and_the_history_goes_on(server, name, phase):
    replies = {
        "whole": say("Hello", end="stall"),
        "reasoning": say(reasoning=["Hm"], end="stall"),
        "text": say("Hello", end="stall"),
        "call": say("Hello", calls=TWO_CALLS, end="stall"),
    }
    server.script(replies.get(phase, silence()), "Fine.")
    token = CancellationToken()
    field = {"reasoning": "reasoning", "text": "text", "call": "arguments"}.get(phase)
    if not field:
        once_served(server, token.cancel)
    result = Agent(server.model(name, stream=phase != "whole"), tools=[add]).invoke(
        "Hi",
        cancellation_token=token,
        on_event=lambda event: field and event.type == "message_update" and getattr(event, field) and token.cancel(),
    )
    assert result.status == "cancelled" and server.requests[0].hung_up.wait(PATIENCE)
    assert texts(result.messages) == ["Hi"] + ["Hello"] * (phase in ("text", "call"))
    check_transcript(result.messages)
    assert Agent(server.model(name)).invoke("Again", history=result.messages).content == "Fine."
    assert "Hm" not in last_sent(server)


@each_format
def test_a_cancel_ends_a_backoff(server, name):
    server.script(refuse(429, headers={"Retry-After": "50"}))
    token = CancellationToken()
    agent = Agent(server.model(name))
    result = agent.invoke(
        "Hi", cancellation_token=token, on_event=lambda event: event.type == "retry" and token.cancel()
    )
    assert (result.status, len(server.requests)) == ("cancelled", 1)


@each_format
def test_called_directly_a_cancel_raises_and_leaving_hangs_up(server, name):
    server.script(silence(), say("Hel", end="stall"))
    token, provider = CancellationToken(), server.provider(name)
    once_served(server, token.cancel)
    with pytest.raises(AbortError):
        provider.complete(model="m", messages=HI, cancellation_token=token)
    chunks = provider.complete_stream(model="m", messages=HI)
    assert next(chunk.text for chunk in chunks if chunk.text) == "Hel"
    chunks.close()
    assert all(request.hung_up.wait(PATIENCE) for request in server.requests)


@each_format
def test_a_stall_is_a_timeout(server, name):
    with pytest.raises(ProviderTimeoutError, match="idle_timeout"):
        answer_to(server, name, say("Hel", end="stall"), idle_timeout=0.05)


@each_format
@pytest.mark.parametrize("end", ["eof", "drop"])
def test_a_stream_without_its_end_is_broken_and_runs_no_tool(server, name, end):
    server.script(say("Hel", calls=TWO_CALLS, end=end))
    result = Agent(server.model(name), tools=[add]).stream("Hi").result()
    assert isinstance(result.error, BrokenStreamError) and len(server.requests) == 1
    assert texts(result.messages) == ["Hi", "Hel"] and not result.messages[-1].tool_calls


@each_format
@pytest.mark.parametrize("end", ["eof", "drop"])
def test_half_an_unstreamed_body_is_broken(server, name, end):
    with pytest.raises(BrokenStreamError):
        answer_to(server, name, say("Hello", end=end), stream=False)


@each_format
def test_a_connection_that_drops_after_the_end_costs_nothing(server, name):
    assert answer_to(server, name, Reply(raw=stream_of(server, name, say("Hello")), end="drop")).text == "Hello"


@each_format
def test_a_stream_that_breaks_before_any_output_is_retried(server, name):
    server.script(say(end="eof"))
    assert answer_to(server, name, say("Hello"), retry=QUICK_RETRY).text == "Hello"


@each_format
@both_ways
@pytest.mark.parametrize("end", ["length", "refusal"])
def test_a_limit_or_a_filter_is_reported_and_drops_the_calls(server, name, stream, end):
    message = answer_to(server, name, say("I", calls=[("add", '{"a": 1, "b": 2')], end=end), stream=stream)
    assert (message.text, message.stop_reason, message.tool_calls) == ("I", end, ())


@each_format
def test_cut_arguments_never_run_and_never_go_back(server, name):
    server.script(say(calls=[("add", '{"a": 1, "b": "hal')]), "Sorry.")
    result = Agent(server.model(name), tools=[add]).invoke("Go")
    assert result.messages[2].is_error and result.content == "Sorry."
    assert result.messages[1].tool_calls[0].arguments == {}


@each_format
@pytest.mark.parametrize("arguments", ["", "null", "{}"])
def test_a_call_without_arguments_runs_and_an_empty_result_is_not_sent_blank(server, name, arguments):
    def ping() -> str:
        return ""

    server.script(say(" ", calls=[("ping", arguments)]), "Done.")
    result = Agent(server.model(name), tools=[ping]).invoke("Go")
    assert calls_in(result.messages[1]) == [("ping", {})] and not result.messages[2].is_error
    assert result.content == "Done."


@each_format
def test_text_is_exact_when_bytes_come_one_at_a_time(server, name):
    text = "a\u2028b\u0085c 漢字 🙂 data: x\n\nevent: y\r"
    body = b"".join(stream_of(server, name, say(*text)))
    if name != "bedrock":  # unescaped, as vendors send it
        for character in "\u2028\u0085漢字🙂":
            body = body.replace(json.dumps(character)[1:-1].encode(), character.encode())
    assert answer_to(server, name, [bytes([byte]) for byte in body]).text == text


@each_format
def test_a_compressed_stream_is_delivered_as_it_arrives(server, name):
    packer = zlib.compressobj(wbits=31)
    frames = SERVER_SIDES[server.model(name).api].frames(say("Hel"), 1)[0]
    pieces = [packer.compress(frame) + packer.flush(zlib.Z_SYNC_FLUSH) for frame in frames]
    server.script(Reply(raw=pieces, headers={"Content-Encoding": "gzip"}, end="stall"))
    chunks = server.provider(name).complete_stream(model="m", messages=HI)
    assert next(chunk.text for chunk in chunks if chunk.text) == "Hel"
    assert server.requests[0].headers["accept-encoding"] == "identity"
    chunks.close()


@each_format
def test_a_server_that_reuses_call_ids_gets_each_result_back(server, name):
    same = Reply(raw=stream_of(server, name, call("add", a=1, b=2)))
    server.script(same, same, "Done.")
    result = Agent(server.model(name), tools=[add]).invoke("Go")
    assert texts(result.messages) == ["Go", "", "3", "", "3", "Done."]
    assert result.messages[2].tool_call_id != result.messages[4].tool_call_id


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations([*FORMATS, "mistral"], 2)))
def test_a_history_cut_among_its_tools_goes_on_elsewhere(server, first, second):
    token = CancellationToken()

    def stop() -> str:
        token.cancel()
        return ""

    server.script(say("On it.", reasoning=["Private."], calls=[("stop", {}), *TWO_CALLS]), "Fine.")
    cut = Agent(server.model(first), tools=[stop, add]).invoke("Hi", cancellation_token=token)
    assert Agent(server.model(second)).invoke("Again", history=cut.messages).content == "Fine."
    assert "Private." not in last_sent(server) and "scripted0" not in last_sent(server)


def called(call_id, name="add"):
    return AssistantMessage(tool_calls=(ToolCall(id=call_id, name=name, arguments={}),))


AWKWARD = {
    "two user turns": [UserMessage(text="a"), UserMessage(text="b")],
    "two assistant turns": [*HI, AssistantMessage(text="a"), AssistantMessage(text="b"), *HI],
    "the assistant first": [AssistantMessage(text="Welcome."), *HI],
    "the assistant last": [*HI, AssistantMessage(text="Well, ")],
    "only a system message": [SystemMessage(text="Greet.")],
    "a late system message": [*HI, AssistantMessage(text="a"), SystemMessage(text="In French."), *HI],
    "blank turns": [*HI, AssistantMessage(text=" \n"), AssistantMessage(reasoning="Hm"), *HI],
    "a user turn after results": [*HI, called("c"), ToolResultMessage(tool_call_id="c", text=""), *HI],
    "foreign ids": [*HI, called("functions.add:0"), called("x" * 200), called("é|\n"), *HI],
    "made-up names": [*HI, called("a", "multi_tool_use.parallel"), called("b", ""), called("c", "n" * 99), *HI],
    "only media": [UserMessage(text="", media=(PDF, PDF, IMAGE))],
    "a document after results": [*HI, called("c"), UserMessage(text="See", media=(PDF,))],
}


@each_provider
@pytest.mark.parametrize("case", AWKWARD)
def test_an_awkward_history_is_accepted_whole(server, name, case):
    reads_pdfs = "pdf" in server.model(name).profile.media
    sent = json.dumps(body_for(server, name, AWKWARD[case] + ([] if reads_pdfs else HI)))
    assert all(m.text.strip() in sent for m in AWKWARD[case] if not isinstance(m, dict))


@pytest.mark.parametrize("case", AWKWARD)
def test_a_compatible_server_gets_one_system_message_and_then_alternating_roles(server, case):
    roles = [message["role"] for message in body_for(server, "openai-compatible", AWKWARD[case])["messages"]]
    roles = roles[roles[0] == "system" :]
    assert roles[0] == "user" and "system" not in roles
    assert all((a == "assistant") != (b == "assistant") or a == b == "tool" for a, b in itertools.pairwise(roles))


@each_provider
def test_images_and_pdfs_reach_the_model_from_users_and_tools(server, name):
    scan = IMAGE.replace(data="c2Nhbg=="), PDF.replace(data="ZG9j")
    history = [
        UserMessage(text="Look", media=(IMAGE, PDF)),
        called("c"),
        ToolResultMessage(tool_call_id="c", text="Here", media=scan),
    ]
    reads_pdfs = name not in ("ollama", "vllm", "groq", "cerebras", "deepseek")
    for model in ("m", "claude-opus-4-6", "gemini-2.5-pro"):
        sent = json.dumps(body_for(server, name, history, model))
        assert [sent.count(media.data) for media in (IMAGE, PDF, *scan)] == [1, reads_pdfs, 1, reads_pdfs]
        assert ("cannot be shown: Q3" in sent) != reads_pdfs


@each_provider
def test_typed_output(server, name):
    class City(BaseModel):
        population_in_millions: float

    server.script('{"population_in_millions": 2.1}')
    assert Agent(server.model(name), output_type=City).invoke("Paris").output == City(population_in_millions=2.1)
    assert "population_in_millions" in last_sent(server) and "tool" not in last_sent(server)


@pytest.mark.parametrize(
    ("name", "forbidden"),
    [
        ("openai-chat", '"tool_choice": "none"'),
        ("openai", '"tool_choice": "none"'),
        ("anthropic", '"tool_choice": {"type": "none"}'),
        ("gemini", '"mode": "NONE"'),
    ],
)
def test_the_last_turn_keeps_the_tools_and_forbids_them(server, name, forbidden):
    server.script(call("add", a=1, b=2), "3")
    Agent(server.model(name), tools=[add], limits=Limits(max_turns=2)).invoke("Go")
    assert forbidden in last_sent(server) and "Add two numbers." in last_sent(server)
    assert forbidden not in json.dumps(server.requests[0].body)


@each_format
def test_extra_body_adds_and_removes(server, name):
    plain = body_for(server, name, temperature=0)
    key = next(key for key in ("temperature", "inferenceConfig", "generationConfig") if key in plain)
    del plain[key]
    assert body_for(server, name, temperature=0, extra_body={key: None, "seed": 7}) == plain | {"seed": 7}


def test_extra_body_merges_objects(server):
    body = body_for(server, "gemini", temperature=0, extra_body={"generationConfig": {"topK": 3}})
    assert body["generationConfig"] == {"temperature": 0, "topK": 3}


@each_format
def test_a_provider_can_be_mocked(name, server):
    responses = pytest.importorskip("responses")
    model = server.model(name, retry=Retry(max_retries=0))
    url = model.served_by.endpoint.base_url.join(model.served_by.path_for(model.name))
    with responses.RequestsMock() as mock:
        mock.post(url, body=b"".join(stream_of(server, name, say("Mocked."))), content_type="text/event-stream")
        assert Agent(model).invoke("Hi").content == "Mocked."
    assert server.requests == []
