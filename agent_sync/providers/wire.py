"""What a wire format and an authentication scheme must offer. Neither touches the model's socket."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from agent_sync.checks import check_count
from agent_sync.chunks import Chunk
from agent_sync.providers.model import ModelRequest

# Given the URL and body of an attempt, returns its secret headers. It runs on the worker, and may block.
Auth = Callable[[str, bytes], Mapping[str, str]]


@dataclass(frozen=True)
class ModelSettings:
    """The options of `provider.model()`. One that is None is not sent; `extra_body` is merged in last."""

    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    stop: tuple[str, ...] | list[str] | str | None = None
    extra_body: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens)


class WireFormat(Protocol):
    """Turns a request into a body, and a body into chunks."""

    api: str

    def path(self, model: str, stream: bool) -> str:
        """What follows the base URL."""

    def encode(self, model: str, request: ModelRequest, settings: ModelSettings, stream: bool) -> dict[str, Any]:
        """The JSON body."""

    def decode_stream(self, body: Iterator[bytes]) -> Iterator[Chunk]:
        """Chunks from a streamed body. Returns at the format's end; raises `BrokenStreamError` if there is none."""

    def decode_whole(self, payload: Any) -> Iterator[Chunk]:
        """Chunks from the JSON of an unstreamed answer."""
