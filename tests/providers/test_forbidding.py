import select
import socket

import pytest

from agent_sync import Agent, ProviderError, create_provider, from_langchain_model
from agent_sync.testing import forbid_real_models
from tests.providers.support import HI


@pytest.fixture
def real_url():
    """The address of a server that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        assert select.select([listener], [], [], 0)[0] == []


def test_a_real_model_fails_on_any_thread_before_its_key_is_fetched(real_url):
    fetched = []
    provider = create_provider("openai", base_url=real_url, api_key=lambda: fetched.append(1))
    with forbid_real_models():
        with forbid_real_models(), pytest.raises(ProviderError, match="openai:m was called under") as caught:
            provider.complete(model="m", messages=HI)
        assert Agent(provider.model("m")).start("Hi").result().status == "error"
    assert not fetched and not caught.value.retryable


def test_a_scripted_server_still_answers(server):
    server.script("Hello")
    with forbid_real_models():
        assert Agent(server.model()).invoke("Hi").content == "Hello"


def test_only_scripted_and_fake_langchain_models_answer(server, real_url):
    chat_openai = pytest.importorskip("langchain_openai").ChatOpenAI
    from langchain_core.language_models import FakeListChatModel

    server.script("Hello")
    scripted, real = (chat_openai(model="m", base_url=url, api_key="key") for url in (f"{server.url}/v1", real_url))
    with forbid_real_models():
        for chat in (scripted, FakeListChatModel(responses=["Hello"])):
            assert Agent(from_langchain_model(chat)).invoke("Hi").content == "Hello"
        for chat in (real, scripted.with_fallbacks([real])):
            assert "forbid_real_models" in str(Agent(from_langchain_model(chat)).stream("Hi").result().error)
