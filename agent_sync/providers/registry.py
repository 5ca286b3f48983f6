"""Provider names, and the strings that stand for models."""

from __future__ import annotations

import os
from typing import Any

from agent_sync.providers.address import ApiKey, KeyAuth
from agent_sync.providers.chat_completions import ChatCompletions
from agent_sync.providers.model import Model
from agent_sync.providers.provider import Provider


def create_provider(name: str, *, base_url: str | None = None, api_key: ApiKey = None, **options: Any) -> Provider:
    """A provider by name. `api_key` may be a function, called for each attempt.

    `options` are `headers`, `retry`, `stream`, `connect_timeout`, `first_output_timeout` and `idle_timeout`.
    """
    if name == "openai-chat":
        url = base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        wire = ChatCompletions(max_tokens_field="max_completion_tokens", alternate_roles=False)
        return Provider(name, wire, url, KeyAuth(api_key, ("OPENAI_API_KEY",)), **options)
    if name == "openai-compatible":
        if not base_url:
            raise ValueError("openai-compatible has no default address; pass base_url= to create_provider().")
        return Provider(name, ChatCompletions(), base_url, KeyAuth(api_key, required=False), **options)
    raise ValueError(f"There is no provider {name!r}; use openai-chat or openai-compatible.")


def resolve_model(model: Model | str) -> Model:
    """The model itself, or the one that "provider:name" stands for."""
    if isinstance(model, str):
        provider, _, name = model.strip().partition(":")
        if not name:
            raise ValueError(
                f"{model!r} names no provider; write it as 'provider:model', like 'openai-chat:gpt-5-mini'."
            )
        return create_provider(provider).model(name)
    for attribute in ("name", "provider", "api", "stream"):
        if not hasattr(model, attribute):
            raise TypeError(
                f"{type(model).__name__} is not a model, as it has no {attribute!r};"
                " pass 'provider:model', provider.model(name) or a Model."
            )
    return model
