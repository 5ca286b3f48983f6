"""Server-sent events and AWS frames read the same under any split, within their limits, in linear time."""

import random
import re
import struct
from itertools import pairwise
from zlib import crc32

import pytest

from agent_sync import AbortError, BrokenStreamError, CancellationToken, ProviderError, parse_sse_stream
from agent_sync.testing.formats.bedrock import frame
from agent_sync.transport import aws_events, sse
from agent_sync.transport.aws_events import read_frames

SEEDS = range(20)
CASES_PER_SEED = 100
SSE_ATOMS = [
    "data",
    "data:",
    "data: ",
    "event: ",
    "event:",
    "id: 1",
    "retry: 5",
    ":",
    " ",
    "x",
    "é",
    "🙂",
    "\u2028",
    "\x85",
    "\0",
]
SSE_ATOMS += ["\n", "\r", "\r\n", "\n\n", "\r\n\r\n", "\ndata: "] * 2


def split(data, chance):
    """At random places, with some empty pieces, or else into single bytes."""
    cuts = range(len(data)) if chance.random() < 0.1 else chance.choices(range(len(data) + 1), k=chance.randrange(12))
    return [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]


def events_by_the_standard(text):
    name, data = "", []
    for line in re.split("\r\n|\r|\n", text)[:-1]:
        field, _, value = line.partition(":")
        if not line:
            if data:
                yield name or "message", "\n".join(data)
            name, data = "", []
        elif field == "data":
            data.append(value.removeprefix(" "))
        elif field == "event":
            name = value.removeprefix(" ")


@pytest.mark.parametrize("seed", SEEDS)
def test_events_match_the_standard_under_any_split(seed):
    chance, seen = random.Random(seed), 0
    for _ in range(CASES_PER_SEED):
        text = "".join(chance.choices(SSE_ATOMS, k=chance.randrange(60)))
        expected = list(events_by_the_standard(text))
        body = chance.choice([b"", b"\xef\xbb\xbf"]) + text.encode()
        assert list(parse_sse_stream(split(body, chance))) == expected, text
        seen += len(expected)
    assert seen > CASES_PER_SEED


@pytest.mark.parametrize("seed", SEEDS)
def test_the_event_limit_does_not_depend_on_the_split(seed, monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 50)
    chance, fits = random.Random(seed), b"data: " + b"x" * 44
    assert len(list(parse_sse_stream(split((fits + b"\r\n\r\n") * 5, chance)))) == 5
    with pytest.raises(ProviderError, match="larger than the limit"):
        list(parse_sse_stream(split(fits + b"x\n\n", chance)))


def test_an_endless_event_is_refused_at_32_mib():
    pieces = iter([b"x" * 4096] * 9000)
    with pytest.raises(ProviderError, match="32 MiB"):
        list(parse_sse_stream(pieces))
    assert len(list(pieces)) == 9000 - 8193


def test_a_cancelled_parse_raises():
    token = CancellationToken()
    events = parse_sse_stream([b"data: 1\n\ndata: 2\n\n"], token)
    assert next(events).data == "1"
    token.cancel()
    with pytest.raises(AbortError):
        next(events)


def framed(header_block, payload=b"", payload_length=None):
    lengths = struct.pack(">II", 16 + len(header_block) + (payload_length or len(payload)), len(header_block))
    message = lengths + struct.pack(">I", crc32(lengths)) + header_block + payload
    return message + struct.pack(">I", crc32(message))


def random_frame(chance):
    """A frame with headers of all ten types, and the text headers and payload that it holds."""
    block, texts = b"", {}
    for number in range(chance.randrange(5)):
        kind, text = chance.randrange(10), "é🙂x"[: chance.randrange(4)]
        size = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}.get(kind)
        value = struct.pack(">H", len(text.encode())) + text.encode() if size is None else chance.randbytes(size)
        block += b"\x02h%d" % number + bytes([kind]) + value
        texts |= {f"h{number}": text} if kind == 7 else {}
    payload = chance.randbytes(chance.randrange(80))
    return framed(block, payload), (texts, payload)


@pytest.mark.parametrize("seed", SEEDS)
def test_frames_under_any_split_cut_or_flipped_bit(seed):
    chance = random.Random(seed)
    for _ in range(CASES_PER_SEED):
        frames, expected = zip(*(random_frame(chance) for _ in range(chance.randrange(1, 5))), strict=True)
        body = b"".join(frames)
        assert tuple(read_frames(split(body, chance))) == expected
        flipped = bytearray(body)
        flipped[chance.randrange(len(body))] ^= 1 << chance.randrange(8)
        for damaged in (bytes(flipped), body[: -chance.randrange(1, len(frames[-1]))]):
            with pytest.raises(BrokenStreamError):
                list(read_frames(split(damaged, chance)))


def test_botocore_reads_the_same_frames():
    buffer = pytest.importorskip("botocore.eventstream").EventStreamBuffer()
    chance = random.Random(0)
    body = b"".join(random_frame(chance)[0] for _ in range(200))
    buffer.add_data(body)
    theirs = [({k: v for k, v in m.headers.items() if isinstance(v, str)}, m.payload) for m in buffer]
    assert list(read_frames([body])) == theirs and len(theirs) == 200


@pytest.mark.parametrize(
    "block", [b"\x05ab", b"\x01a\x0a", b"\x01a\x07\x00\x09short", b"\x01a\x07\x00\x01\xff", b"\x01a\x04\x00"]
)
def test_damaged_headers_under_a_good_checksum(block):
    with pytest.raises(BrokenStreamError):
        list(read_frames([framed(block)]))


def test_frame_limits_are_applied_before_anything_is_buffered():
    largest = frame({}, bytes(aws_events.MAX_PAYLOAD_BYTES))
    ((_, payload),) = read_frames(largest[start : start + 1024] for start in range(0, len(largest), 1024))
    assert len(payload) == 24 * 2**20
    for too_large in (framed(b"", payload_length=24 * 2**20 + 1), framed(bytes(128 * 2**10 + 1))):
        with pytest.raises(ProviderError, match="24 MiB, or 128 KiB"):
            list(read_frames([too_large[:12]]))
