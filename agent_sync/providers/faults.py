"""Servers' refusals, as typed errors that say what to do and hold no key."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from agent_sync.errors import AuthenticationError, ContextOverflowError, ProviderError, RateLimitError
from agent_sync.jsontext import decode_json, encode_json
from agent_sync.transport.retry import read_retry_after

MAX_ERROR_BYTES = 65536

_LONGEST_MESSAGE = 500
_SHORTEST_SECRET = 6  # below this a key is a placeholder, and masking it would garble ordinary words
_SPENT = r"insufficient_quota|credit_balance_exhausted|billing_not_active|spend_limit_(exceeded|reached)"
_THROTTLED = r"rate.?limit|throttl|too many requests"
_TRANSIENT = r"overloaded|server_?error|api_error|timeout|unavailable"
_OVERFLOW = (
    r"context_length_exceeded|maximum context length|exceeds the context window|prompt is too long|prompt_too_long"
    r"|reduce the length of the messages|maximum prompt length|exceeds the max_model_len"
    r"|exceeds the available context size|greater than the context length"
)


def http_error(status: int, headers: Mapping[str, str], body: str) -> ProviderError:
    """The error for a response whose status is not a success."""
    try:
        message = _message_in(decode_json(body))
    except ValueError:
        message = "an HTML page" if body.lstrip().startswith("<") else body.strip() or "no details"
    error = _classify(status, f"HTTP {status}: {_shorten(message)}", body)
    error.status_code = status
    error.retry_after = read_retry_after(headers)
    if (hint := headers.get("x-should-retry")) in ("true", "false"):
        error.retryable = hint == "true"
    if advice := _advice(error, status):
        error.args = (f"{str(error).rstrip('.')}; {advice}.",)
    return error


def stream_error(payload: Any) -> ProviderError:
    """The error for a failure that is reported after a status of 200."""
    inner = payload.get("error", payload)
    code = inner.get("code") or inner.get("status_code") if isinstance(inner, dict) else None
    status = int(code) if str(code).isdecimal() and 400 <= int(str(code)) < 600 else None  # type: ignore[arg-type]
    return _classify(
        status, _shorten(_message_in(payload)), encode_json(payload)[:MAX_ERROR_BYTES].decode(errors="ignore")
    )


def redact(error: ProviderError, secrets: Iterable[str]) -> None:
    """Mask keys that a server or a library has echoed."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            error.args = (str(error).replace(secret, "***"),)
            error.body = error.body and error.body.replace(secret, "***")


def _classify(status: int | None, message: str, body: str) -> ProviderError:
    def mentions(pattern: str) -> bool:
        return re.search(pattern, body, re.IGNORECASE) is not None

    if mentions(_SPENT):
        return RateLimitError(message, body=body)
    if status == 429 or (status is None and mentions(_THROTTLED)):
        return RateLimitError(message, body=body, retryable=True)
    if status in (401, 403):
        return AuthenticationError(message, body=body)
    if mentions(_OVERFLOW):
        return ContextOverflowError(message, body=body)
    retryable = mentions(_TRANSIENT) if status is None else status in (408, 409) or status >= 500
    return ProviderError(message, body=body, retryable=retryable)


def _advice(error: ProviderError, status: int) -> str | None:
    if isinstance(error, AuthenticationError):
        return "check the API key"
    if error.retry_after:
        return f"the server asks for a wait of {error.retry_after:g} seconds"
    if status < 400:
        return "redirects are not followed, so set base_url to the final address"
    if status in (404, 405):
        return "check the model's name and base_url, which often ends in /v1"
    return None


def _message_in(payload: Any) -> str:
    if isinstance(payload, list) and payload:
        return _message_in(payload[0])
    if isinstance(payload, dict):
        for key in ("error", "message", "Message", "detail"):
            if payload.get(key):
                return _message_in(payload[key])
    return payload if isinstance(payload, str) else encode_json(payload).decode()


def _shorten(message: str) -> str:
    # Cut between words, since half a key would escape `redact`.
    if len(message) > _LONGEST_MESSAGE:
        message = message[:_LONGEST_MESSAGE].rpartition(" ")[0] + " ..."
    return " ".join(message.split())
