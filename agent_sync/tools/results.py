"""What a tool returned, as a message."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    return ToolResultMessage(tool_call_id=call.id, tool_name=call.name, text=text, media=media)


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
        if isinstance(value, dict):
            # Django's and Flask's query dicts show only one value of each key in their `items`.
            items = value.lists() if hasattr(type(value), "lists") else value.items()  # type: ignore[attr-defined]
            return {key: item if type(item) in _ATOMS else self._plain(item) for key, item in items}
        if isinstance(value, Media):
            self._media.append(value)
            return f"(attachment {len(self._media)})"
        if isinstance(value, Mapping):
            return self._plain(dict(value))
        if isinstance(value, Sequence) and (names := _column_names(value)):
            return self._plain(dict(zip(names, value, strict=True)))
        if isinstance(value, (list, tuple, Iterator)):
            return [self._plain(item) for item in value]
        return value

    def _simplify(self, value: Any) -> Any:
        if hasattr(value, "keys") and not isinstance(value, Sequence):
            return self._plain(dict(value))
        return self._plain(list(value)) if isinstance(value, Iterable) and not _is_text(value) else str(value)

    def _simplify_bytes(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return to_jsonable_python(value, bytes_mode="base64", fallback=self._simplify)


def _column_names(row: Any) -> Sequence[str]:
    """Those of a named tuple or a database row, unless a join has repeated one."""
    names = row.keys() if hasattr(type(row), "keys") else getattr(row, "_fields", ())
    return names if len(set(names)) == len(row) else ()


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or hasattr(type(value), "casefold")  # or stands in for it, as a lazy translation does


def _text(value: Any) -> str:
    return str.__str__(value) if issubclass(type(value), str) else str(value)  # of a str enum, its value
