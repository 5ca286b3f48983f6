"""Google's Gemini API."""

from __future__ import annotations

from typing import Any

from agent_sync.providers.address import ApiKey, KeyAuth, from_environment
from agent_sync.providers.faults import Advice
from agent_sync.providers.formats.gemini import Gemini
from agent_sync.providers.provider import Provider

_KEYS = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
_ADVICE = Advice(key=f"the API key (api_key=, {' or '.join(_KEYS)})", model="the model's name and base_url")
_CURE = f"set {' or '.join(_KEYS)}, or give create_provider an api_key="


def create(
    name: str, base_url: str | None, api_key: ApiKey, *, api_version: str | None = None, **options: Any
) -> Provider:
    """Reads the variables that Google's SDK reads."""
    url = base_url or from_environment("GOOGLE_GEMINI_BASE_URL") or "https://generativelanguage.googleapis.com"
    version = api_version or from_environment("GOOGLE_GENAI_API_VERSION") or "v1beta"
    auth = KeyAuth(api_key, _KEYS, "x-goog-api-key", cure=_CURE)
    return Provider(name, Gemini(root=f"/{version}"), url, auth, _ADVICE, **options)
