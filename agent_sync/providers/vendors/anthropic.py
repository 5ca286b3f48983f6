"""Anthropic's own API."""

from __future__ import annotations

from typing import Any

from agent_sync.providers.address import ApiKey, KeyAuth, custom_headers, either, from_environment, is_environments_key
from agent_sync.providers.faults import Advice
from agent_sync.providers.formats.anthropic import DEFAULT_VERSION, AnthropicMessages
from agent_sync.providers.provider import Provider
from agent_sync.providers.wire import Auth

_ADVICE = Advice(key="the API key (api_key= or ANTHROPIC_API_KEY)", model="the model's name and base_url")
_CURE = "set ANTHROPIC_API_KEY, or give create_provider an api_key="


def create(
    name: str, base_url: str | None, api_key: ApiKey, *, api_version: str = DEFAULT_VERSION, **options: Any
) -> Provider:
    """Reads the variables that Anthropic's SDK reads."""
    url = base_url or from_environment("ANTHROPIC_BASE_URL") or "https://api.anthropic.com"
    auth: Auth = KeyAuth(api_key, ("ANTHROPIC_API_KEY",), "x-api-key", None if api_key is None else _CURE)
    if api_key is None:
        auth = either(auth, KeyAuth(None, ("ANTHROPIC_AUTH_TOKEN",), cure=_CURE))
    headers = {"anthropic-version": api_version}
    if is_environments_key(api_key, "ANTHROPIC_API_KEY"):
        headers |= custom_headers("ANTHROPIC_CUSTOM_HEADERS")
    return Provider(name, AnthropicMessages(api_version), url, auth, _ADVICE, headers, **options)
