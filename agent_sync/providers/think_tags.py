"""Reasoning that a server has left in the answer's text, between tags at its start."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from agent_sync.chunks import Chunk, Finish, ReasoningDelta, TextDelta, ToolCallDelta


def without_think_tags(chunks: Iterator[Chunk], tag: str) -> Iterator[Chunk]:
    """The same chunks, with a leading `<tag>` block as reasoning. Once the answer has begun, this costs nothing."""
    return chain(_read_opening(chunks, f"<{tag}>", f"</{tag}>"), chunks)


def _read_opening(chunks: Iterator[Chunk], opening: str, closing: str) -> Iterator[Chunk]:
    held, place = "", "before"
    for chunk in chunks:
        if type(chunk) is not TextDelta:
            if held and isinstance(chunk, (Finish, ToolCallDelta)):
                yield ReasoningDelta(held) if place == "inside" else TextDelta(held)
                held = ""
            yield chunk
            if place == "before" and type(chunk) is ToolCallDelta:  # the answer has begun
                return
            continue
        held += chunk.text
        if place == "before":
            if held.lstrip().startswith(opening):
                held, place = held.lstrip().removeprefix(opening), "inside"
            elif not (held.lstrip() and opening.startswith(held.lstrip())) and (held.strip() or len(held) > 8):
                yield TextDelta(held)
                return
        if place == "inside":
            reasoning, found, held = held.partition(closing)
            if found:
                place = "after"
            elif (start := reasoning.rfind("<")) >= 0 and closing.startswith(reasoning[start:]):
                reasoning, held = reasoning[:start], reasoning[start:]
            if reasoning:
                yield ReasoningDelta(reasoning)
        if place == "after" and (held := held.lstrip()):
            yield TextDelta(held)
            return
