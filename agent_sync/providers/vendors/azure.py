"""Azure OpenAI: Chat Completions, or Responses for the models that need it, with a key or an Entra token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from agent_sync.errors import AuthenticationError, missing_extra
from agent_sync.providers.address import ApiKey, BaseUrl, KeyAuth, check_one_login, either, from_environment
from agent_sync.providers.faults import Advice, first_line
from agent_sync.providers.formats.chat_completions import ChatCompletions
from agent_sync.providers.formats.responses import Responses
from agent_sync.providers.profiles import profile_of
from agent_sync.providers.provider import Provider
from agent_sync.providers.vendors.openai import CHAT_QUIRKS
from agent_sync.providers.wire import Auth, WireFormat

_SCOPE = "https://cognitiveservices.azure.com/.default"
_CURE = "set AZURE_OPENAI_API_KEY, or give create_provider an api_key= or an Entra credential as credentials="
_ADVICE = Advice(
    key="the API key (api_key= or AZURE_OPENAI_API_KEY) or the role of the Entra identity",
    address="the endpoint (base_url= or AZURE_OPENAI_ENDPOINT)",
    model="that the model's name is that of a deployment at this endpoint",
)


class _AzureChat(ChatCompletions):
    """`route` may have a place for the deployment, which is the model's name."""

    def __init__(self, route: str) -> None:
        super().__init__(**CHAT_QUIRKS)
        self._route = route

    def path(self, model: str, stream: bool) -> str:
        return self._route.format(deployment=quote(model, safe=""))


class _AzureResponses(Responses):
    def __init__(self, route: str) -> None:
        self._route = route

    def path(self, model: str, stream: bool) -> str:
        return self._route


class _Azure(Provider):
    responses: WireFormat | None = None

    def wire_for(self, model: str, api: str | None = None) -> WireFormat:
        needs_responses = (api or profile_of(self.name, _AzureChat.api, model).api) == Responses.api
        return self.responses if needs_responses and self.responses else super().wire_for(model)


def create(
    name: str,
    base_url: str | None,
    api_key: ApiKey,
    *,
    api_version: str | None = None,
    credentials: Any = None,
    **options: Any,
) -> Provider:
    """`credentials` is one of azure-identity's, or a function that returns an Entra token."""
    if not (url := base_url or from_environment("AZURE_OPENAI_ENDPOINT")):
        raise ValueError("azure needs your resource's address; set AZURE_OPENAI_ENDPOINT, or pass base_url=.")
    check_one_login(api_key, credentials)
    address, version = BaseUrl(url), api_version or from_environment("OPENAI_API_VERSION")
    provider = _Azure(name, _AzureChat(_route(address, version)), url, _auth(api_key, credentials), _ADVICE, **options)
    if "/deployments/" not in address.path:  # a deployment's own address serves only Chat Completions
        # Most dated versions have no Responses, so v1 is used unless the address itself names a version.
        provider.responses = _AzureResponses("/openai/responses" if "api-version=2" in url else "/openai/v1/responses")
    return provider


def _route(base_url: BaseUrl, version: str | None) -> str:
    """The v1 API, unless a version is given. The portal shows a deployment's whole address, version included."""
    query = f"?api-version={quote(version)}" if version and not base_url.has_query else ""
    if "/deployments/" in base_url.path:
        return f"/chat/completions{query}"
    if version in (None, "v1") or base_url.path.endswith("/v1"):
        return "/openai/v1/chat/completions"
    return "/openai/deployments/{deployment}/chat/completions" + query


def _auth(api_key: ApiKey, credentials: Any) -> Auth:
    if credentials is not None:
        return KeyAuth(credentials if callable(credentials) else _entra_tokens(credentials), cure=_CURE)
    key = KeyAuth(api_key, ("AZURE_OPENAI_API_KEY",), "api-key", _CURE)
    return either(KeyAuth(None, ("AZURE_OPENAI_AD_TOKEN",)), key) if api_key is None else key


def _entra_tokens(credentials: Any) -> Callable[[], str]:
    if not hasattr(credentials, "get_token") and not hasattr(credentials, "get_token_info"):
        raise TypeError("credentials must be an azure-identity credential, or a function that returns a token.")
    try:
        from azure.core.exceptions import AzureError
        from azure.identity import get_bearer_token_provider
    except ImportError as error:
        raise missing_extra("azure", "An Entra credential") from error
    cached_token = get_bearer_token_provider(credentials, _SCOPE)

    def token() -> str:
        try:
            return cached_token()
        except AzureError as error:
            raise AuthenticationError(f"Entra gave no token ({first_line(error)}); check credentials=.") from None

    return token
