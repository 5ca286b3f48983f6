"""Server-sent events: always UTF-8, and only CR, LF and CRLF end a line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent_sync.cancellation.token import CancellationToken, TokenLike
from agent_sync.errors import ProviderError

MAX_EVENT_BYTES = 32 * 2**20

_BOM = b"\xef\xbb\xbf"


class ServerSentEvent(NamedTuple):
    """One event. `event` is "message" unless the server named it."""

    event: str
    data: str


def parse_sse_stream(
    byte_chunks: Iterable[bytes], cancellation_token: TokenLike | None = None
) -> Iterator[ServerSentEvent]:
    """The events in a body. A cancelled token raises `AbortError`, so a cut stream is not taken for a whole one."""
    return _parse(byte_chunks, CancellationToken(cancellation_token))


def _parse(byte_chunks: Iterable[bytes], token: CancellationToken) -> Iterator[ServerSentEvent]:
    def until_cancelled() -> Iterator[bytes]:
        for chunk in byte_chunks:
            token.raise_if_cancelled()
            yield chunk

    token.raise_if_cancelled()
    stop_polling = token.on_cancellation_requested(lambda: None)
    try:
        for block in split_blocks(until_cancelled()):
            name, data = read_block(block)
            if data is not None:
                token.raise_if_cancelled()
                yield ServerSentEvent(name.decode(errors="replace") or "message", data.decode(errors="replace"))
    except Exception:
        token.raise_if_cancelled()
        raise
    finally:
        stop_polling()
    token.raise_if_cancelled()


def split_blocks(byte_chunks: Iterable[bytes], *, keep_last: bool = False) -> Iterator[bytes]:
    """The runs of lines between blank lines, with LF endings. `keep_last` also yields one that no blank line ends."""
    pending = bytearray()
    after_cr = False
    for chunk in byte_chunks:
        if not chunk:
            continue
        if after_cr:
            chunk = chunk.removeprefix(b"\n")
        after_cr = chunk[-1:] == b"\r"
        if 13 in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if pending:
            # Only the new bytes are searched, so a large event in small reads costs linear time.
            pending += chunk
            if pending.find(b"\n\n", -len(chunk) - 1) < 0 and len(pending) <= MAX_EVENT_BYTES:
                continue
            chunk = bytes(pending)
            pending.clear()
        blocks = chunk.split(b"\n\n")
        if len(chunk) > MAX_EVENT_BYTES and any(len(block.removesuffix(b"\n")) > MAX_EVENT_BYTES for block in blocks):
            raise ProviderError(f"An event is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB.")
        pending += blocks.pop()
        yield from blocks
    if keep_last and pending:
        yield bytes(pending)


def read_block(block: bytes) -> tuple[bytes, bytes | None]:
    """The event name and the data of a block; the data is None if it has none."""
    if 10 not in block and block[:6] == b"data: ":
        return b"", block[6:]
    first, _, second = block.partition(b"\ndata: ")
    if second and first[:7] == b"event: " and 10 not in first and 10 not in second:
        return first[7:], second
    name, data = b"", []
    for line in block.removeprefix(_BOM).split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
    return name, b"\n".join(data) if data else None
