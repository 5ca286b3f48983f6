"""Ollama, on this machine or another."""

from __future__ import annotations

import re
from typing import Any

from agent_sync.providers.address import ApiKey, KeyAuth, from_environment
from agent_sync.providers.faults import Advice
from agent_sync.providers.formats.ollama import OllamaChat
from agent_sync.providers.provider import Provider

_ADVICE = Advice(
    key="the API key (api_key= or OLLAMA_API_KEY)",
    address="the address (base_url= or OLLAMA_HOST)",
    model="that `ollama list` shows the model, and the address",
    overflow="use Compaction, or widen the window with extra_body={'options': {'num_ctx': 32768}}",
)


def create(name: str, base_url: str | None, api_key: ApiKey, **options: Any) -> Provider:
    """The address may end in /v1 or /api, as other clients take it."""
    url = base_url or from_environment("OLLAMA_BASE_URL") or _host()
    root = re.sub(r"/(v1(/chat/completions)?|api)/?(?=\?|$)", "", url.strip()) if isinstance(url, str) else url
    return Provider(name, OllamaChat(), root, KeyAuth(api_key, ("OLLAMA_API_KEY",)), _ADVICE, **options)


def _host() -> str:
    """Ollama's own variable may leave out the scheme, and then the host or the port too."""
    value = (from_environment("OLLAMA_HOST") or "").strip("\"'")
    if "://" in value:
        return value
    host, slash, path = value.partition("/")
    name, port = re.findall(r"^(.*?)(:\d+)?$", host)[0]
    return f"http://{'localhost' if name in ('', '0.0.0.0') else name}{port or ':11434'}{slash}{path}"
