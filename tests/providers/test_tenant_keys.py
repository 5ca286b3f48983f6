"""What the environment holds is the platform's, and does not reach a server that a tenant names."""

import pytest

from agent_sync import AuthenticationError
from tests.providers.support import HI

VENDORS = ["openai", "openai-chat", "azure", "anthropic", "gemini", "vertex", "bedrock", "groq"]
KEYS = """OPENAI_API_KEY AZURE_OPENAI_API_KEY AZURE_OPENAI_AD_TOKEN ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN
GOOGLE_API_KEY AWS_BEARER_TOKEN_BEDROCK GROQ_API_KEY VLLM_API_KEY OPENAI_ORG_ID OPENAI_PROJECT_ID"""


@pytest.fixture(autouse=True)
def platform(server, monkeypatch):
    for variable in KEYS.split():
        monkeypatch.setenv(variable, "PLATFORM")
    for variable in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(variable, "X-Gateway: PLATFORM")


def headers(server, name, **options):
    server.script("Fine.")
    server.provider(name, **options).complete(model="m", messages=HI)
    return server.requests[-1].headers


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("key", [None, "", " \n", lambda: None, lambda: ""])
def test_a_tenant_without_a_key_is_refused_before_any_request(server, name, key):
    with pytest.raises(AuthenticationError, match="There is no API key"):
        headers(server, name, api_key=key)
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "login"),
    [("azure", "credentials"), ("vertex", "credentials"), ("bedrock", "credentials"), ("bedrock", "profile")],
)
def test_a_tenant_without_cloud_credentials_is_refused_too(server, name, login):
    with pytest.raises(AuthenticationError, match="empty or None"):
        headers(server, name, api_key=..., **{login: None})


def test_a_server_that_needs_no_key_gets_none(server):
    assert "authorization" not in headers(server, "vllm", api_key=None)
    with pytest.raises(AuthenticationError, match="function returned nothing"):
        headers(server, "vllm", api_key=lambda: None)


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("key", ["tenants", lambda: "tenants"])
def test_a_tenants_key_travels_without_the_environments_headers(server, name, key):
    sent = str(headers(server, name, api_key=key))
    assert "tenants" in sent and "PLATFORM" not in sent


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("key", [..., "PLATFORM"])
def test_the_environments_key_travels_with_them(server, name, key):
    assert headers(server, name, api_key=key)["x-gateway"] == "PLATFORM"
