"""Base URLs, keys and headers, as people really type and save them."""

from __future__ import annotations

import os
import re
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from agent_sync.errors import AuthenticationError

ApiKey = str | Callable[[], str] | None

_PASTED_ENDPOINT = r"/(chat/completions|responses)$"


class BaseUrl:
    """A checked base URL. `str()` of it leaves out the password and the query, which may hold a key."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise TypeError(f"base_url must be text, not {type(url).__name__}.")
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in parts.netloc
        except ValueError:
            valid = False
        if not valid:
            raise ValueError("base_url is not a web address; write it like http://localhost:8080/v1.")
        path = re.sub(_PASTED_ENDPOINT, "", parts.path.rstrip("/"))
        self._root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{quote(path, safe='/%:@')}"
        self._query = parts.query
        self.headers: dict[str, str] = {}
        self.secrets = [parts.query, *(value for name, value in parse_qsl(parts.query) if "version" not in name)]
        if parts.username:
            login = b64encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()).decode()
            self.headers["Authorization"] = f"Basic {login}"
            self.secrets.append(login)

    def join(self, path: str) -> str:
        """The URL of an endpoint; `path` may have a query of its own."""
        if not self._query:
            return self._root + path
        return f"{self._root}{path}{'&' if '?' in path else '?'}{self._query}"

    def __str__(self) -> str:
        return self._root


@dataclass(frozen=True)
class KeyAuth:
    """Sends a key in one header. With no `key`, `variables` are read at each attempt."""

    key: ApiKey = field(repr=False)
    variables: tuple[str, ...] = ()
    required: bool = True
    header: str = "Authorization"
    prefix: str = "Bearer "

    def __post_init__(self) -> None:
        if not (self.key is None or isinstance(self.key, str) or callable(self.key)):
            raise TypeError(f"api_key must be text or a function that returns it, not {type(self.key).__name__}.")

    def __call__(self, url: str, body: bytes) -> Mapping[str, str]:
        key = self.key() if callable(self.key) else self.key
        if key is None:
            key = next(filter(None, map(os.environ.get, self.variables)), "")
        if not isinstance(key, str):
            raise AuthenticationError(f"The api_key function returned {type(key).__name__}; it must return text.")
        if not (key := key.strip().removeprefix("\ufeff")):
            if self.required:
                raise AuthenticationError(f"There is no API key; set {' or '.join(self.variables)}, or pass api_key=.")
            return {}
        if not (key.isascii() and key.isprintable()):
            raise AuthenticationError("The API key holds a line break or a non-ASCII character; copy it again.")
        return {self.header: self.prefix + key}


def clean_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Headers that are safe to send. An error never shows a value."""
    cleaned = {str(name).strip(): str(value).strip() for name, value in (headers or {}).items()}
    for name, value in cleaned.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not (value.isascii() and value.isprintable()):
            raise ValueError(f"The header {name!r} holds a line break or a non-ASCII character; remove it.")
    return cleaned
