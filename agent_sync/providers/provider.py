"""A provider, and the models that it serves."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields
from itertools import chain
from math import inf
from typing import TYPE_CHECKING, Any

from agent_sync.cancellation.token import CancellationToken, TokenLike, ambient_token
from agent_sync.checks import check_seconds
from agent_sync.chunks import Chunk, Finish, RetryNotice
from agent_sync.errors import ProviderError
from agent_sync.history.reading import MessageLike, read_messages
from agent_sync.history.repair import outgoing, repair
from agent_sync.jsontext import encode_json
from agent_sync.messages import AssistantMessage
from agent_sync.pricing import Price
from agent_sync.providers.accumulator import Accumulator
from agent_sync.providers.address import BaseUrl, clean_headers
from agent_sync.providers.call import ModelCall
from agent_sync.providers.exchange import Endpoint, Exchange
from agent_sync.providers.faults import PLAIN_ADVICE, Advice
from agent_sync.providers.model import ModelRequest, ToolSpec, real_models
from agent_sync.providers.replay import Replays
from agent_sync.providers.wire import Auth, ModelSettings, WireFormat
from agent_sync.transport.client import Client
from agent_sync.transport.retry import Retry

if TYPE_CHECKING:
    from agent_sync.providers.embedding import HttpEmbedder

_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity", "User-Agent": "agent-sync-sdk"}


class Provider:
    """A model server. Make one with `create_provider`, and share it between threads."""

    def __init__(
        self,
        name: str,
        wire: WireFormat,
        base_url: str,
        auth: Auth,
        advice: Advice = PLAIN_ADVICE,
        own_headers: Mapping[str, str] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        retry: Retry = Retry(),
        stream: bool = True,
        connect_timeout: float | None = 10,
        first_output_timeout: float | None = 600,
        idle_timeout: float | None = 300,
    ) -> None:
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be a Retry, such as Retry(max_retries=2), not {retry!r}.")
        if not isinstance(stream, bool):
            raise TypeError(f"stream must be True or False, not {stream!r}.")
        check_seconds("connect_timeout", connect_timeout)
        check_seconds("first_output_timeout", first_output_timeout)
        check_seconds("idle_timeout", idle_timeout)
        url = BaseUrl(base_url)
        self.name, self.retry, self.streams, self._wire = name, retry, stream, wire
        self.endpoint = Endpoint(
            provider=name,
            base_url=url,
            auth=auth,
            headers=_HEADERS | clean_headers(own_headers) | clean_headers(headers),
            client=Client(str(url)),
            advice=advice,
            connect_timeout=min(inf if connect_timeout is None else connect_timeout, 86400),
            first_output_timeout=inf if first_output_timeout is None else first_output_timeout,
            idle_timeout=inf if idle_timeout is None else idle_timeout,
        )

    def model(self, name: str, *, price: Price | None = None, **settings: Any) -> HttpModel:
        """A model of this provider. `settings` are the fields of `ModelSettings`, such as `temperature`."""
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"A model needs a name, not {name!r}.")
        if price is not None and not isinstance(price, Price):
            raise TypeError(f"price must be a Price, such as Price(input=2.5, output=10), not {price!r}.")
        known = [setting.name for setting in fields(ModelSettings)]
        if unknown := [setting for setting in settings if setting not in known]:
            raise TypeError(f"{unknown[0]} is not a model setting; use {', '.join(known)}.")
        name, chosen = name.strip(), ModelSettings(**settings)
        wire = self.wire_for(name)
        wire.check(name, chosen)
        return HttpModel(name, self, wire, chosen, price)

    def wire_for(self, model: str) -> WireFormat:
        """The format in which this provider serves `model`."""
        return self._wire

    def path_for(self, model: str) -> str:
        """What follows the base URL in a call to `model`. It is asked on the worker."""
        return self._wire.path(model, self.streams)

    def complete(
        self,
        *,
        model: str,
        messages: Iterable[MessageLike],
        tools: Sequence[ToolSpec] = (),
        cancellation_token: TokenLike | None = None,
        **settings: Any,
    ) -> AssistantMessage:
        """One whole answer, with no agent. Raises `AbortError` if cancelled, and `ProviderError` if it fails."""
        chosen, request = self.model(model, **settings), _request(messages, tools)
        answer, token = Accumulator(chosen, request), CancellationToken(cancellation_token, ambient_token.get())
        with closing(_chunks(ModelCall(chosen, request, token, collect=answer.add))) as retries:
            for _ in retries:
                pass
        return answer.whole()

    def complete_stream(
        self,
        *,
        model: str,
        messages: Iterable[MessageLike],
        tools: Sequence[ToolSpec] = (),
        cancellation_token: TokenLike | None = None,
        **settings: Any,
    ) -> Generator[Chunk, None, None]:
        """As `complete`, chunk by chunk. Leaving early hangs up."""
        token = CancellationToken(cancellation_token, ambient_token.get())
        return _chunks(ModelCall(self.model(model, **settings), _request(messages, tools), token))

    def embedder(self, name: str, *, dimensions: int | None = None, batch_size: int | None = None) -> HttpEmbedder:
        """An embedding model of this provider, for an index or on its own.

            vectors = create_provider("openai").embedder("text-embedding-3-small").embed(["Returns take 30 days."])

        Args:
            name: The model's name, as the provider spells it.
            dimensions: The length of the vectors, for a model that offers several.
            batch_size: The most texts in one call. It defaults to the vendor's limit, or 32 for other servers.
        """
        from agent_sync.providers.embedding import HttpEmbedder

        return HttpEmbedder(self, name, dimensions, batch_size)

    def __repr__(self) -> str:
        return f"<Provider {self.name} at {self.endpoint.base_url}>"


@dataclass(frozen=True)
class HttpModel:
    """A `Model` behind a `Provider`."""

    name: str
    served_by: Provider
    wire: WireFormat = field(repr=False)
    settings: ModelSettings = field(repr=False)
    price: Price | None = field(default=None, repr=False)

    @property
    def provider(self) -> str:
        """The provider's name, as given to `create_provider`."""
        return self.served_by.name

    @property
    def api(self) -> str:
        """The wire format."""
        return self.wire.api

    def stream(self, request: ModelRequest, token: CancellationToken) -> Iterator[Chunk]:
        """Retry until there is output, and never after: two attempts must not be spliced."""
        request.status.sent = False
        endpoint, wire = self.served_by.endpoint, self.wire
        real_models.check(self, endpoint.base_url)
        origin = f"{self.provider}:{self.name}@{endpoint.base_url.host}"
        replays = Replays(request, origin, wire.binds_reasoning(self.name))
        try:
            url = endpoint.base_url.join(self.served_by.path_for(self.name))
            body = encode_json(self.encode(replays.request))
        except ProviderError as error:
            error.provider = self.provider
            raise

        def read_to_first_output() -> tuple[list[Chunk], Generator[Chunk, None, None]]:
            head, rest = [], Exchange(endpoint, wire, url, body, token, request.status).chunks()
            for chunk in rest:
                head.append(chunk)
                if chunk.is_output:
                    break
            return head, rest

        def announce(attempt: int, delay: float, error: ProviderError) -> None:
            request.status.on_retry(RetryNotice(attempt, delay, str(error)))

        head, rest = self.served_by.retry.call(read_to_first_output, token, announce)
        with closing(rest):
            for chunk in chain(head, rest):
                if type(chunk) is Finish and chunk.replay:
                    chunk.replay |= replays.stamp()
                yield chunk

    def encode(self, request: ModelRequest) -> dict[str, Any]:
        """The JSON body for `request`."""
        body = self.wire.encode(self.name, request, self.settings, self.served_by.streams)
        return _merge(body, self.settings.extra_body or {})


def _chunks(call: ModelCall) -> Generator[Chunk, None, None]:
    yield from call.chunks()  # type: ignore[misc]  # None comes only with an alarm
    if call.error is not None:
        raise call.error


def _request(messages: Iterable[MessageLike], tools: Sequence[ToolSpec]) -> ModelRequest:
    if not all(hasattr(tool, "parameters") for tool in tools):
        raise TypeError("tools must have a name, a description and parameters; decorate a function with @tool.")
    sendable = outgoing(repair(read_messages(messages, "messages")))
    if not sendable:
        raise ValueError("messages holds nothing to send; pass at least one message with content.")
    return ModelRequest(sendable, tools=tools)


def _merge(body: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge key by key, and None removes a key."""
    merged = dict(body)
    for key, value in extra.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(merged.get(key), dict):
            merged[key] = _merge(merged[key], value)
        else:
            merged[key] = value
    return merged
