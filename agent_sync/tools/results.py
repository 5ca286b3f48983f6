"""What a tool returned, as a message."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from agent_sync.jsontext import encode_json_leniently, well_formed
from agent_sync.messages import Media, ToolCall, ToolResultMessage, join_parts

_ATOMS = frozenset([str, int, float, bool, type(None)])


def result_of(call: ToolCall, value: Any) -> ToolResultMessage:
    """Text stays as it is, and data becomes JSON. `Media` is attached, in its place if it is an item of a list."""
    is_mixed = type(value) in (list, tuple) and any(type(part) is Media for part in value)
    parts = [each for part in (value if is_mixed else [value]) for each in _Writer().parts(part)]
    text, media = join_parts(parts)
    return ToolResultMessage.trusted(tool_call_id=call.id, tool_name=call.name, text=text, media=media)


class _Writer:
    def __init__(self) -> None:
        self._media: list[Media] = []

    def parts(self, value: Any) -> list[str | Media]:
        if value is None or isinstance(value, Media):
            return [value or ""]
        if _is_text(value):
            return [well_formed(_text(value))]
        data = self._plain(value)
        try:
            text = to_json(data, fallback=self._simplify).decode()
        except ValueError:  # it holds bytes or a file name that are not UTF-8
            text = encode_json_leniently(data, self._simplify_bytes)
        return [text, *self._media]

    def _plain(self, value: Any) -> Any:
        """pydantic would drop a named tuple's names, and read beneath a list's subclass, such as a form's errors."""
        if type(value) in _ATOMS:
            return value
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, dict):
            return {key: item if type(item) in _ATOMS else self._plain(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._plain(item) for item in value]
        if isinstance(value, Media):
            self._media.append(value)
            return f"(attachment {len(self._media)})"
        return value

    def _simplify(self, value: Any) -> Any:
        if hasattr(value, "_asdict"):
            return self._plain(value._asdict())
        if hasattr(value, "keys"):
            return self._plain({key: value[key] for key in value.keys()})  # noqa: SIM118 - a row iterates its values
        return self._plain(list(value)) if isinstance(value, Iterable) and not _is_text(value) else str(value)

    def _simplify_bytes(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return to_jsonable_python(value, bytes_mode="base64", fallback=self._simplify)


def _is_text(value: Any) -> bool:
    return hasattr(type(value), "casefold")  # also what stands in for text, such as a lazy translation


def _text(value: Any) -> str:
    return str.__str__(value) if isinstance(value, str) else str(value)  # of a str enum, its value
