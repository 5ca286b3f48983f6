"""Addresses, keys and the clouds' credentials. Every token here comes from a file or a server that the test made."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from agent_sync import Agent, AuthenticationError, CancellationToken, ProviderError, create_provider
from agent_sync.providers.vendors.compatible import SERVERS
from agent_sync.testing import refuse
from tests.providers.support import HI, QUICK_RETRY, each_provider
from tests.support import PATIENCE, in_thread, python


def url_of(name, model="m", **options):
    provider = create_provider(name, **options)
    return provider.endpoint.base_url.join(provider.path_for(model))


def sent(server, name, model="m", **options):
    server.script("Fine.")
    server.provider(name, **{"api_key": ..., **options}).complete(model=model, messages=HI)
    return server.requests[-1]


AZURE = "https://r.openai.azure.com"
DATED = f"{AZURE}/openai/deployments/m/chat/completions?api-version=2024-10-21"
GEMINI = "models/m:streamGenerateContent?alt=sse"


@pytest.mark.parametrize(
    ("name", "options", "url"),
    [
        ("openai", {}, "https://api.openai.com/v1/responses"),
        ("openai-chat", {"base_url": "http://h/chat/chat/completions"}, "http://h/chat/chat/completions"),
        ("anthropic", {}, "https://api.anthropic.com/v1/messages"),
        ("anthropic", {"base_url": "http://h/anthropic/v1/"}, "http://h/anthropic/v1/messages"),
        ("anthropic", {"base_url": "http://h/v1/messages"}, "http://h/v1/messages"),
        ("ollama", {}, "http://localhost:11434/api/chat"),
        ("ollama", {"base_url": "http://h:11434/v1"}, "http://h:11434/api/chat"),
        ("deepseek", {}, "https://api.deepseek.com/chat/completions"),
        ("azure", {"base_url": AZURE}, f"{AZURE}/openai/v1/chat/completions"),
        (
            "azure",
            {"base_url": f"{AZURE}/openai/v1/", "api_version": "2024-10-21"},
            f"{AZURE}/openai/v1/chat/completions",
        ),
        ("azure", {"base_url": f"{AZURE}/openai", "api_version": "2024-10-21"}, DATED),
        ("azure", {"base_url": f"{AZURE}/openai/deployments/m", "api_version": "2024-10-21"}, DATED),
        ("azure", {"base_url": DATED}, DATED),
        ("bedrock", {"region": "eu-west-1"}, "https://bedrock-runtime.eu-west-1.amazonaws.com/model/m/converse-stream"),
        ("gemini", {}, f"https://generativelanguage.googleapis.com/v1beta/{GEMINI}"),
        ("gemini", {"base_url": "http://h/v1beta?k=1"}, f"http://h/v1beta/{GEMINI}&k=1"),
        ("vertex", {"api_key": "k"}, f"https://aiplatform.googleapis.com/v1beta1/publishers/google/{GEMINI}"),
        (
            "vertex",
            {"project": "p", "location": "eu"},
            f"https://aiplatform.eu.rep.googleapis.com/v1beta1/projects/p/locations/eu/publishers/google/{GEMINI}",
        ),
        (
            "vertex",
            {"project": "p", "location": "us-east5"},
            f"https://us-east5-aiplatform.googleapis.com/v1beta1/projects/p/locations/us-east5/publishers/google/{GEMINI}",
        ),
    ],
)
def test_addresses(name, options, url):
    assert url_of(name, **options) == url


ENVIRONMENTS = [
    ("openai", "OPENAI_BASE_URL", "OPENAI_API_KEY", "authorization"),
    ("azure", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "api-key"),
    ("azure", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_AD_TOKEN", "authorization"),
    ("anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "x-api-key"),
    ("anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "authorization"),
    ("bedrock", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_BEARER_TOKEN_BEDROCK", "authorization"),
    ("gemini", "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "x-goog-api-key"),
    ("vertex", "GOOGLE_VERTEX_BASE_URL", "GOOGLE_API_KEY", "x-goog-api-key"),
    *(
        (name, f"{s.prefix}_BASE_URL", f"{s.prefix}_API_KEY", "authorization")
        for name, s in SERVERS.items()
        if s.prefix
    ),
]


@pytest.mark.parametrize(("name", "address", "key", "header"), ENVIRONMENTS)
def test_a_string_and_the_vendors_variables_are_enough(server, monkeypatch, name, address, key, header):
    monkeypatch.setenv(address, server.url)
    monkeypatch.setenv(key, " from-the-environment\n")
    server.script("Fine.")
    assert Agent(f"{name}:vendor/model:7b").invoke("Hi").messages[-1].model == "vendor/model:7b"
    assert server.requests[0].headers[header].removeprefix("Bearer ") == "from-the-environment"


@pytest.mark.parametrize("name", ["openai", "azure", "anthropic", "gemini", "groq"])
def test_a_missing_key_is_named_at_the_first_call(server, name):
    agent = Agent(server.model(name, api_key=...))
    error = agent.stream("Hi").result().error
    assert isinstance(error, AuthenticationError) and f"{name.upper()}_" in str(error) and server.requests == []


@pytest.mark.parametrize("name", ["openai-compatible", "ollama"])
def test_one_vendors_key_never_goes_to_another(server, monkeypatch, name):
    for variable in ("OPENAI_API_KEY", "OPENAI_ORG_ID"):
        monkeypatch.setenv(variable, "for-openai")
    assert "for-openai" not in str(sent(server, name).headers)


@each_provider
def test_a_key_function_is_asked_for_each_attempt(server, name):
    keys = iter(["first-key", "second-key"])
    server.script(refuse(503))
    assert "second-key" in str(sent(server, name, api_key=lambda: next(keys), retry=QUICK_RETRY).headers)


@pytest.mark.parametrize(
    ("name", "options", "sentence"),
    [
        ("claude", {}, "no provider 'claude'; use one of anthropic, "),
        ("openai", {"region": "x"}, "openai has no option region; use base_url, api_key, headers"),
        ("openai", {"temperature": 0}, r"give model settings to \.model\(\)"),
        ("openai", {"base_url": "api.example.com"}, "not a web address"),
        ("openai-compatible", {}, "pass base_url="),
        ("azure", {}, "set AZURE_OPENAI_ENDPOINT"),
        ("azure", {"base_url": AZURE, "credentials": "token"}, "azure-identity credential"),
        ("azure", {"base_url": AZURE, "credentials": str, "api_key": "k"}, "only one of them"),
        ("bedrock", {"api_key": "k"}, "set AWS_REGION"),
        ("bedrock", {"region": "US East (Ohio)"}, "region must be a name such as us-east-1"),
        ("bedrock", {"region": "us-east-1", "credentials": {}}, "botocore's Credentials"),
        ("vertex", {"location": "example.com/"}, "location must be a name"),
        ("vertex", {"credentials": "key.json"}, "google-auth's Credentials"),
    ],
)
def test_a_mistake_gets_one_sentence(name, options, sentence):
    with pytest.raises((ValueError, TypeError), match=sentence):
        create_provider(name, **options)


@pytest.mark.parametrize(
    ("name", "module", "options"),
    [
        ("bedrock", "botocore.session", {"region": "us-east-1"}),
        ("vertex", "google.auth.exceptions", {"project": "p"}),
        ("azure", "azure.identity", {"credentials": SimpleNamespace(get_token=None)}),
    ],
)
def test_a_missing_extra_is_named(server, monkeypatch, name, module, options):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"needs the '{name}' extra"):
        sent(server, name, **options)


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("openai", ["responses"]),
        ("groq", ["chat_completions"]),
        ("bedrock", ["bedrock"]),
        ("vertex", ["anthropic", "gemini"]),
    ],
)
def test_only_what_is_used_is_imported(server, name, formats):
    server.script("Fine.")
    source = """
import sys, agent_sync
name, url, *wanted = sys.argv[1:]
assert not [module for module in sys.modules if module.startswith("agent_sync.")]
agent_sync.Agent(agent_sync.create_provider(name, base_url=url, api_key="k").model("m")).invoke("Hi")
formats = ["anthropic", "bedrock", "chat_completions", "gemini", "responses"]
assert [each for each in formats if f"agent_sync.providers.formats.{each}" in sys.modules] == wanted
assert not {"botocore", "google.auth", "azure.identity", "langchain_core", "tenacity"} & set(sys.modules)
"""
    python(source, name, server.url, *formats)


def test_the_signature_is_the_one_that_botocores_own_client_makes(server, monkeypatch):
    session = pytest.importorskip("botocore.session").get_session()
    import botocore.auth

    now = botocore.auth.get_current_datetime()
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: now)
    for name, value in [
        ("ACCESS_KEY_ID", "AKIDEXAMPLE"),
        ("SECRET_ACCESS_KEY", "secret"),
        ("SESSION_TOKEN", "temporary"),
    ]:
        monkeypatch.setenv(f"AWS_{name}", value)
    model = "arn:aws:bedrock:us-east-1:1:inference-profile/us.meta.llama4:0"
    ours = sent(server, "bedrock", model, region="us-east-1", stream=False)

    def with_our_bytes(request, **details):
        request.data = json.dumps(ours.body, separators=(",", ":")).encode()

    client = session.create_client("bedrock-runtime", region_name="us-east-1", endpoint_url=server.url)
    client.meta.events.register("before-sign", with_our_bytes)
    server.script("Fine.")
    client.converse(modelId=model, **ours.body)
    client.close()
    theirs = server.requests[-1]
    assert ours.path == theirs.path and ours.headers["authorization"].startswith(
        "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/"
    )
    assert all(
        ours.headers[name] == theirs.headers[name] for name in ("authorization", "x-amz-date", "x-amz-security-token")
    )


def test_an_aws_profile_gives_the_region_and_beats_an_ambient_key(server, monkeypatch, tmp_path):
    pytest.importorskip("botocore")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "ambient")
    profile = "[profile work]\nregion = eu-west-3\naws_access_key_id = AKIDWORK\naws_secret_access_key = s\n"
    (tmp_path / "AWS_CONFIG_FILE").write_text(profile + "aws_session_token = session-secret\n")
    authorization = sent(server, "bedrock", profile="work").headers["authorization"]
    assert "AKIDWORK" in authorization and "/eu-west-3/bedrock/" in authorization
    server.script(refuse(403, "The canonical string had x-amz-security-token:session-secret in it."))
    with pytest.raises(AuthenticationError, match=r"token:\*\*\* in it"):
        server.provider("bedrock", api_key=..., profile="work").complete(model="m", messages=HI)
    with pytest.raises(ValueError, match="play.*check profile="):
        create_provider("bedrock", profile="play")


def test_no_aws_credentials(server):
    pytest.importorskip("botocore")
    with pytest.raises(AuthenticationError, match="no AWS credentials; set AWS_PROFILE"):
        sent(server, "bedrock", region="us-east-1")


@pytest.fixture
def token_server():
    """An OAuth token endpoint, which gives `token-1`, `token-2` and so on, or whatever `answer` is set to."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.issued += 1
            self.send_response(400 if server.answer else 200)
            self.end_headers()
            self.wfile.write(
                json.dumps(
                    server.answer or {"access_token": f"token-{server.issued}", "expires_in": server.life}
                ).encode()
            )

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.issued, server.answer, server.life = 0, None, 3600
        in_thread(lambda: server.serve_forever(0.01))
        yield server
        server.shutdown()


@pytest.fixture
def service_account(token_server, tmp_path, monkeypatch):
    pytest.importorskip("google.auth")
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "billed")
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "from-the-file",
        "private_key": key.decode(),
        "client_email": "robot@example.com",
        "token_uri": f"http://127.0.0.1:{token_server.server_port}/token",
    }
    (tmp_path / "GOOGLE_APPLICATION_CREDENTIALS").write_text(json.dumps(account))
    return token_server


@pytest.mark.parametrize(("life", "tokens"), [(3600, [1, 1]), (1, [1, 2])])
def test_google_credentials_give_the_project_and_are_refreshed_when_stale(server, service_account, life, tokens):
    service_account.life = life
    server.script("One.", "Two.")
    provider = server.provider("vertex", api_key=...)
    for model in ("gemini-3-pro", "claude-opus-4-6"):
        provider.complete(model=model, messages=HI)
    assert [request.headers["authorization"] for request in server.requests] == [f"Bearer token-{n}" for n in tokens]
    assert all("/projects/from-the-file/locations/global/" in request.path for request in server.requests)
    assert server.requests[0].headers["x-goog-user-project"] == "billed"


def test_google_credentials_that_are_missing_or_refused(server, service_account, tmp_path):
    service_account.answer = {"error": "invalid_grant", "error_description": "Revoked."}
    with pytest.raises(AuthenticationError, match="invalid_grant: Revoked.*gcloud auth"):
        sent(server, "vertex")
    (tmp_path / "GOOGLE_APPLICATION_CREDENTIALS").unlink()
    with pytest.raises(AuthenticationError, match="was not found") as caught:
        sent(server, "vertex")
    assert caught.value.provider == "vertex" and server.requests == []


def test_vertex_without_a_project(server):
    credentials = pytest.importorskip("google.oauth2.credentials").Credentials("a-token")
    with pytest.raises(ProviderError, match="set GOOGLE_CLOUD_PROJECT"):
        sent(server, "vertex", credentials=credentials)


def entra_credential(get):
    pytest.importorskip("azure.identity")
    from azure.core.credentials import AccessToken

    return SimpleNamespace(get_token=lambda scope, **options: AccessToken(get(scope), int(time.time()) + 3600))


def test_an_entra_token_is_cached_and_beats_an_ambient_key(server, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "ambient")
    scopes = []
    server.script("One.", "Two.")
    provider = server.provider(
        "azure", api_key=..., credentials=entra_credential(lambda scope: scopes.append(scope) or "entra")
    )
    for _ in range(2):
        provider.complete(model="m", messages=HI)
    headers = server.requests[-1].headers
    assert headers["authorization"] == "Bearer entra" and "api-key" not in headers
    assert scopes == ["https://cognitiveservices.azure.com/.default"]
    assert sent(server, "azure", credentials=lambda: "own").headers["authorization"] == "Bearer own"


def test_an_entra_failure_is_typed(server):
    identity = pytest.importorskip("azure.identity")
    with pytest.raises(AuthenticationError, match="Entra gave no token.*check credentials="):
        sent(server, "azure", credentials=identity.EnvironmentCredential())


def slow_credentials(name, wait):
    if name == "azure":
        return entra_credential(lambda scope: wait() or "entra")
    if name == "vertex":
        credentials = pytest.importorskip("google.oauth2.credentials").Credentials(None)
        credentials.refresh = lambda request: wait()
        return credentials
    keys = {"access_key": "a", "secret_key": "s", "token": "t", "expiry_time": "2999-01-01T00:00:00Z"}
    return pytest.importorskip("botocore.credentials").DeferredRefreshableCredentials(lambda: wait() or keys, "test")


@pytest.mark.parametrize(
    ("name", "options"), [("azure", {}), ("vertex", {"project": "p"}), ("bedrock", {"region": "us-east-1"})]
)
def test_a_cancel_does_not_wait_for_a_refresh(server, name, options):
    token, release, returned = CancellationToken(), threading.Event(), threading.Event()

    def refresh():
        token.cancel()
        release.wait(PATIENCE)
        returned.set()

    model = server.model(name, api_key=..., credentials=slow_credentials(name, refresh), **options)
    result = Agent(model).invoke("Hi", cancellation_token=token)
    assert (result.status, result.usage.total_tokens) == ("cancelled", 0) and not returned.is_set()
    release.set()
    assert returned.wait(PATIENCE) and server.requests == []


@pytest.mark.parametrize("key", ["two\nlines-secret", "clé-secret", lambda: b"bytes-secret"])
def test_a_malformed_key_is_refused_unseen(server, key):
    with pytest.raises(AuthenticationError, match=r"copy it again|must return text") as caught:
        sent(server, "anthropic", api_key=key)
    assert "secret" not in str(caught.value) and server.requests == []


def test_secrets_in_the_address_are_sent_and_never_shown(server):
    server.script(refuse(400, "Saw dXNlcjpwQHNz and query-secret."))
    provider = server.provider(
        api_key=..., base_url=server.url.replace("//", "//user:p%40ss@") + "/v1?key=query-secret"
    )
    with pytest.raises(ProviderError, match=r"Saw \*\*\* and \*\*\*"):
        provider.complete(model="m", messages=HI)
    request = server.requests[0]
    assert (request.path, request.headers["authorization"]) == (
        "/v1/chat/completions?key=query-secret",
        "Basic dXNlcjpwQHNz",
    )
    assert repr(provider) == f"<Provider openai-compatible at {server.url}/v1>"


@pytest.mark.parametrize("header", ["Authorization", "authorization"])
def test_a_header_of_the_users_beats_an_ambient_key(server, monkeypatch, header):
    monkeypatch.setenv("OPENAI_API_KEY", "ambient")
    assert sent(server, "openai", headers={header: "Bearer gateway"}).headers["authorization"] == "Bearer gateway"


def test_an_echoed_password_is_masked(server):
    server.script(refuse(401, "Wrong password open-sesame."))
    provider = create_provider("openai-compatible", base_url=server.url.replace("//", "//user:open-sesame@"))
    with pytest.raises(AuthenticationError) as caught:
        provider.complete(model="m", messages=HI)
    assert "open-sesame" not in f"{caught.value} {caught.value.body}"


def test_the_path_of_a_base_url_is_sent_as_written():
    assert url_of("openai", base_url="http://localhost/a+b,c;d=e") == "http://localhost/a+b,c;d=e/responses"


@pytest.mark.parametrize("model", ["google/gemini-3-pro", "anthropic/claude-haiku-4-5"])
def test_vertex_takes_a_name_with_its_publisher(model):
    options = {"api_key": "k", "project": "p"}
    assert url_of("vertex", model, **options) == url_of("vertex", model.partition("/")[2], **options)
