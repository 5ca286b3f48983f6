"""Our requests against the vendors' own types, and our scripted server against the vendors' own clients."""

import collections.abc
import json
import types
import typing

import pytest
import typing_extensions
from pydantic import BaseModel, Field

from agent_sync import Agent, Limits, Media, ToolResultMessage, UserMessage, tool
from agent_sync.testing import say
from agent_sync.tools.hosted import CodeExecution, ImageGeneration, WebFetch, WebSearch
from tests.providers.support import DOCX, HI, IMAGE, PDF, add
from tests.support import hooks


class Answer(BaseModel):
    total: int = Field(ge=0)
    note: str | None = Field(None, max_length=20)


def problems(value, hint, where="body"):
    """Where JSON departs from an SDK's TypedDicts. Unlike pydantic, this refuses unknown keys and coerces nothing."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated):
        return problems(value, arguments[0], where)
    if origin in (typing.Union, types.UnionType):
        return min((problems(value, option, where) for option in arguments), key=len)
    if typing_extensions.is_typeddict(hint) and isinstance(value, dict):
        fields = typing_extensions.get_type_hints(hint, include_extras=True)
        required = {name for name, field in fields.items() if typing.get_origin(field) is typing_extensions.Required}
        wrong = [f"{where}.{name}" for name in (value.keys() - fields.keys()) | (required - value.keys())]
        return wrong + [
            p for name in value.keys() & fields.keys() for p in problems(value[name], fields[name], f"{where}.{name}")
        ]
    if origin in (typing.Literal, typing_extensions.Literal):
        return [] if value in arguments else [where]
    if origin in (dict, collections.abc.Mapping):
        return [] if isinstance(value, dict) else [where]
    if origin and isinstance(value, list):
        return [p for index, item in enumerate(value) for p in problems(item, arguments[0], f"{where}[{index}]")]
    is_plain = hint in (str, int, float, bool, object, type(None))
    return [] if is_plain and isinstance(value, (int, float) if hint is float else hint) else [where]


def rich_requests(server, name, model, provider_options=None, **settings):
    """Two requests that use every feature; the second has replayed reasoning, results with media, and no tool use."""
    turn = say("Adding.", reasoning=["Hm."], calls=[("add", {"a": 1, "b": 2}), ("add", {"a": "x"})])
    server.script(turn, '{"total": 3, "note": null}')
    attach = hooks(after_tool_call=lambda run, call, result: result.replace(media=(IMAGE, PDF)))
    chosen = server.provider(name, **provider_options or {}).model(model, max_tokens=4000, **settings)
    agent = Agent(
        chosen, instructions="Be brief.", tools=[add], output_type=Answer, plugins=[attach], limits=Limits(max_turns=2)
    )
    linked = [] if name == "bedrock" else [Media.from_url("https://example.com/a.png")]
    history = [*HI, {"role": "assistant", "content": "Hello"}]
    result = agent.invoke(UserMessage(text="Go", media=(IMAGE, PDF, *linked)), history=history)
    assert len(server.requests) == 2 and any(isinstance(m, ToolResultMessage) and m.is_error for m in result.messages)
    return server.requests


def test_the_type_check_itself_finds_faults():
    params = pytest.importorskip("anthropic.types.message_create_params").MessageCreateParamsStreaming
    body = {"model": "m", "stream": True, "messages": [{"role": "robot", "content": "Hi"}], "seed": 1}
    assert sorted(problems(body, params)) == ["body.max_tokens", "body.messages[0].role", "body.seed"]


@pytest.mark.parametrize("name", ["openai-chat", "azure"])
def test_chat_completions_requests(server, name):
    params = pytest.importorskip("openai.types.chat.completion_create_params").CompletionCreateParamsStreaming
    for request in rich_requests(
        server, name, "gpt-5.2", reasoning="none", seed=1, logprobs=2, temperature=1, top_p=0.5, stop="END"
    ):
        for message in request.body["messages"]:
            message.pop("reasoning_content", None)  # only a server that sent it gets it
        assert problems(request.body, params) == []
    assert request.body["response_format"]["json_schema"]["strict"] and request.body["max_completion_tokens"] == 4000


def test_responses_requests(server):
    params = pytest.importorskip("openai.types.responses.response_create_params").ResponseCreateParamsStreaming
    for request in rich_requests(server, "openai", "gpt-5", reasoning="high", temperature=1):
        assert problems(request.body, params) == []
    assert request.body["store"] is False and "encrypted_content" in json.dumps(request.body["input"])


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "claude-opus-5-6"])
@pytest.mark.parametrize("reasoning", ["minimal", "max"])
def test_anthropic_requests(server, model, reasoning):
    params = pytest.importorskip("anthropic.types.message_create_params").MessageCreateParamsStreaming
    for request in rich_requests(server, "anthropic", model, reasoning=reasoning, stop=["END"], cache="1h"):
        assert problems(request.body, params) == []
    assert "signature" in json.dumps(request.body) and request.body["output_config"]["format"]


@pytest.mark.parametrize("model", ["us.anthropic.claude-sonnet-4-6", "us.amazon.nova-2-lite-v1:0", "zai.glm-4.7"])
def test_bedrock_requests(server, model):
    session = pytest.importorskip("botocore.session").get_session()
    from botocore.validate import validate_parameters

    sampling = {"temperature": 1, "top_p": 0.5, "stop": "END"} if "nova" in model else {}
    shape = session.get_service_model("bedrock-runtime").operation_model("ConverseStream").input_shape
    for request in rich_requests(server, "bedrock", model, reasoning="high", **sampling):
        validate_parameters({"modelId": model, **request.body}, shape)
    assert request.path == f"/model/{model.replace(':', '%3A')}/converse-stream"


@pytest.mark.parametrize("model", ["gemini-2.5-flash", "gemini-3-pro"])
@pytest.mark.filterwarnings("error::UserWarning")  # how that SDK reports an unknown enum value
def test_gemini_requests(server, model):
    kinds = pytest.importorskip("google.genai.types")

    class Body(BaseModel, extra="forbid"):
        contents: list[kinds.Content]
        system: kinds.Content = Field(alias="systemInstruction")
        tools: list[kinds.Tool] = []
        tool_config: kinds.ToolConfig | None = Field(None, alias="toolConfig")
        config: kinds.GenerationConfig = Field(alias="generationConfig")

    for request in rich_requests(
        server, "gemini", model, reasoning="max", temperature=1, top_p=0.5, stop="END", seed=1, logprobs=2
    ):
        assert Body.model_validate_json(json.dumps(request.body)).config.max_output_tokens == 4000


def hosted_request(server, name, model, tools, media=(), **settings):
    server.script("Fine.")
    prompt = UserMessage(text="Go", media=tuple(Media.from_bytes(b"content", kind) for kind in media))
    server.provider(name).complete(model=model, messages=[prompt], tools=[tool(add), *tools], **settings)
    return server.requests[-1].body


def test_hosted_tools_and_files_for_openai(server):
    responses = pytest.importorskip("openai.types.responses.response_create_params").ResponseCreateParamsStreaming
    chat = pytest.importorskip("openai.types.chat.completion_create_params").CompletionCreateParamsStreaming
    tools = [WebSearch({"search_context_size": "low"}), CodeExecution(), ImageGeneration()]
    assert problems(hosted_request(server, "openai", "gpt-4.1", tools, [DOCX], logprobs=2), responses) == []
    assert problems(hosted_request(server, "openai-chat", "gpt-audio", [], ["audio/mpeg"]), chat) == []
    assert problems(hosted_request(server, "openai-chat", "gpt-5-search-api", tools[:1]), chat) == []


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "claude-sonnet-4-6"])
def test_hosted_tools_for_anthropic(server, model):
    params = pytest.importorskip("anthropic.types.message_create_params").MessageCreateParamsStreaming
    tools = [WebSearch({"max_uses": 2}), WebFetch(), CodeExecution()]
    assert problems(hosted_request(server, "anthropic", model, tools), params) == []


def test_hosted_tools_and_files_for_bedrock(server):
    session = pytest.importorskip("botocore.session").get_session()
    from botocore.validate import validate_parameters

    body = hosted_request(server, "bedrock", "amazon.nova-2-lite", [CodeExecution()], [DOCX, "video/mp4", "audio/mpeg"])
    shape = session.get_service_model("bedrock-runtime").operation_model("ConverseStream").input_shape
    validate_parameters({"modelId": "m", **body}, shape)


def test_hosted_tools_for_gemini(server):
    kinds = pytest.importorskip("google.genai.types")
    body = hosted_request(server, "gemini", "gemini-3-flash", [WebSearch(), WebFetch(), CodeExecution()])
    assert len([kinds.Tool.model_validate(each) for each in body["tools"]]) == 4
    assert kinds.ToolConfig.model_validate(body["toolConfig"]).include_server_side_tool_invocations


def same_call(server, name, header, **options):
    """Our provider sends what the official client has just sent: the same path and the same credential."""
    server.script("Hello")
    model = options.pop("model", "m")
    server.provider(name, **options).complete(model=model, messages=HI)
    theirs, ours = server.requests
    assert (ours.path, ours.headers[header]) == (theirs.path, theirs.headers[header])
    return theirs.headers, ours.headers


TURN = say("Hel", "lo", reasoning=["Hm."], calls=[("add", {"a": 1, "b": 2})])


def test_openai_reads_chat_completions(server, monkeypatch):
    openai = pytest.importorskip("openai")
    monkeypatch.setenv("OPENAI_API_KEY", "scripted-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: red\nX-Cost-Centre: 7")
    server.script(TURN)
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="scripted-key") as client,
        client.chat.completions.stream(model="m", messages=HI) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.tool_calls[0].function.name) == ("Hello", "add")
    theirs, ours = same_call(server, "openai-chat", "authorization")
    assert all(
        ours[name] == theirs[name] for name in ("openai-organization", "openai-project", "x-team", "x-cost-centre")
    )


def test_openai_reads_responses(server):
    openai = pytest.importorskip("openai")
    server.script(TURN)
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="scripted-key") as client,
        client.responses.stream(model="m", input="Hi") as stream,
    ):
        response = stream.get_final_response()
    assert (response.output_text, response.output[-1].name) == ("Hello", "add")
    same_call(server, "openai", "authorization")


def test_azure_is_addressed_as_its_sdk_does(server):
    openai = pytest.importorskip("openai")
    server.script("Hello")
    with openai.AzureOpenAI(azure_endpoint=server.url, api_key="scripted-key", api_version="2024-10-21") as client:
        client.chat.completions.create(model="m", messages=HI)
    same_call(server, "azure", "api-key", api_version="2024-10-21")


def test_anthropic_reads_messages(server, monkeypatch):
    anthropic = pytest.importorskip("anthropic")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "a-token")
    server.script(TURN)
    with (
        anthropic.Anthropic(base_url=server.url) as client,
        client.messages.stream(model="m", max_tokens=9, messages=HI) as stream,
    ):
        thinking, text, use = stream.get_final_message().content
    assert (thinking.thinking, text.text, use.input) == ("Hm.", "Hello", {"a": 1, "b": 2})
    version = server.requests[0].headers["anthropic-version"]
    assert (
        same_call(server, "anthropic", "authorization", api_key=..., api_version=version)[1]["anthropic-version"]
        == version
    )


def test_botocore_reads_converse(server, monkeypatch):
    session = pytest.importorskip("botocore.session").get_session()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "example")
    server.script(TURN)
    model = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.amazon.nova-micro-v1:0"
    client = session.create_client("bedrock-runtime", region_name="us-east-1", endpoint_url=server.url)
    events = client.converse_stream(modelId=model, messages=[{"role": "user", "content": [{"text": "Hi"}]}])["stream"]
    assert (
        "".join(e["contentBlockDelta"]["delta"].get("text", "") for e in events if "contentBlockDelta" in e) == "Hello"
    )
    client.close()
    same_call(server, "bedrock", "content-type", model=model)


@pytest.mark.parametrize(
    "place", [None, {}, {"project": "p", "location": "europe-west4"}], ids=["gemini", "express", "vertex"]
)
def test_google_reads_generate_content(server, place):
    genai = pytest.importorskip("google.genai")
    server.script(TURN)
    http = {"base_url": server.url, "api_version": "v1beta" if place is None else "v1beta1"}
    with genai.Client(vertexai=place is not None, api_key="scripted-key", http_options=http, **place or {}) as client:
        chunks = list(client.models.generate_content_stream(model="gemini-3-pro", contents="Hi"))
    assert [call.args for chunk in chunks for call in chunk.function_calls or ()] == [{"a": 1, "b": 2}]
    same_call(server, "gemini" if place is None else "vertex", "x-goog-api-key", model="gemini-3-pro", **place or {})


def test_claude_on_vertex_is_addressed_as_its_sdk_does(server):
    anthropic = pytest.importorskip("anthropic")
    credentials = pytest.importorskip("google.oauth2.credentials").Credentials("a-token")
    server.script("Hello")
    model = "claude-haiku-4-5@20251001"
    with anthropic.AnthropicVertex(
        region="us-east5", project_id="p", access_token="a-token", base_url=f"{server.url}/v1"
    ) as client:
        list(client.messages.create(model=model, max_tokens=9, messages=HI, stream=True))
    same_call(
        server,
        "vertex",
        "authorization",
        model=model,
        api_key=...,
        credentials=credentials,
        project="p",
        location="us-east5",
    )
    theirs, ours = (request.body for request in server.requests)
    assert ours.keys() == theirs.keys()
