"""OpenAI itself: `openai` is its Responses API, and `openai-chat` its Chat Completions."""

from __future__ import annotations

from typing import Any

from agent_sync.providers.address import ApiKey, KeyAuth, custom_headers, from_environment, is_environments_key
from agent_sync.providers.faults import Advice
from agent_sync.providers.provider import Provider
from agent_sync.providers.wire import WireFormat, present

CHAT_QUIRKS: dict[str, Any] = {
    "max_tokens_field": "max_completion_tokens",
    "alternate_roles": False,
    "call_id_pattern": "[A-Za-z0-9_.:-]{1,40}",
}


def create(name: str, base_url: str | None, api_key: ApiKey, **options: Any) -> Provider:
    """Reads the variables that OpenAI's SDK reads."""
    url = base_url or from_environment("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    auth = KeyAuth(api_key, ("OPENAI_API_KEY",), cure="set OPENAI_API_KEY, or give create_provider an api_key=")
    headers = _account_headers() if is_environments_key(api_key, "OPENAI_API_KEY") else {}
    return Provider(
        name, _wire(name), url, auth, Advice(key="the API key (api_key= or OPENAI_API_KEY)"), headers, **options
    )


def _account_headers() -> dict[str, str]:
    account = {
        "OpenAI-Organization": from_environment("OPENAI_ORG_ID"),
        "OpenAI-Project": from_environment("OPENAI_PROJECT_ID"),
    }
    return present(**account) | custom_headers("OPENAI_CUSTOM_HEADERS")


def _wire(name: str) -> WireFormat:
    if name == "openai":
        from agent_sync.providers.formats.responses import Responses

        return Responses()
    from agent_sync.providers.formats.chat_completions import ChatCompletions

    return ChatCompletions(**CHAT_QUIRKS)
