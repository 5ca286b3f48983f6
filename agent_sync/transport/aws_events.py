"""AWS's binary event stream: frames of headers and a payload, each with two checksums."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from zlib import crc32

from agent_sync.errors import BrokenStreamError, ProviderError

MAX_HEADER_BYTES = 128 * 2**10
MAX_PAYLOAD_BYTES = 24 * 2**20

Headers = Mapping[str, str]

_PRELUDE = struct.Struct(">III")  # the frame's length, the headers' length, and the checksum of those two
_PRELUDE_BYTES = 12
_OVERHEAD = 16  # the prelude, and the checksum at the end
_BYTES, _STRING = 6, 7
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def read_frames(byte_chunks: Iterable[bytes]) -> Iterator[tuple[Headers, bytes]]:
    """The text headers and the payload of each frame. A damaged or unfinished frame is a `BrokenStreamError`."""
    pending = bytearray()
    needed = _PRELUDE_BYTES
    for chunk in byte_chunks:
        if pending:
            pending += chunk
            if len(pending) < needed:
                continue
            chunk = bytes(pending)
            pending.clear()
        start, needed = 0, _PRELUDE_BYTES
        while len(chunk) - start >= _PRELUDE_BYTES:
            length, header_length, checksum = _PRELUDE.unpack_from(chunk, start)
            if crc32(chunk[start : start + 8]) != checksum or length < header_length + _OVERHEAD:
                raise _damaged()
            if header_length > MAX_HEADER_BYTES or length - header_length - _OVERHEAD > MAX_PAYLOAD_BYTES:
                raise ProviderError(
                    f"An event is larger than the limit of {MAX_PAYLOAD_BYTES >> 20} MiB,"
                    f" or {MAX_HEADER_BYTES >> 10} KiB of headers."
                )
            end = start + length
            if end > len(chunk):
                needed = length
                break
            if crc32(chunk[start : end - 4]) != int.from_bytes(chunk[end - 4 : end], "big"):
                raise _damaged()
            middle = start + _PRELUDE_BYTES + header_length
            yield _read_headers(chunk[start + _PRELUDE_BYTES : middle]), chunk[middle : end - 4]
            start = end
        pending += chunk[start:]
    if pending:
        raise BrokenStreamError("The stream ended in the middle of an event.", retryable=True)


@lru_cache(maxsize=16)  # a stream repeats a handful of header blocks
def _read_headers(block: bytes) -> Headers:
    headers = {}
    at = 0
    try:
        while at < len(block):
            name_end = at + 1 + block[at]
            name, kind, at = block[at + 1 : name_end], block[name_end], name_end + 1
            if kind in (_BYTES, _STRING):
                start, at = at + 2, at + 2 + int.from_bytes(block[at : at + 2], "big")
                if kind == _STRING:
                    headers[name.decode()] = block[start:at].decode()
            else:
                at += _FIXED_SIZES[kind]
    except (LookupError, UnicodeDecodeError):
        raise _damaged() from None
    if at > len(block):
        raise _damaged()
    return headers


def _damaged() -> BrokenStreamError:
    return BrokenStreamError("The answer is not an intact AWS event stream; check base_url and any proxy.")
