"""A call's arguments as rules see them. A model that writes "false" or "500" must not slip past a rule."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, RootModel


def as_the_tool_gets_them(value: Any, drained: list[object]) -> Any:
    """Validated arguments as new dicts and lists. At any depth they hold the tool's own values, defaults included.

    Each iterator that this uses up is added to `drained`.
    """
    if isinstance(value, RootModel):
        return as_the_tool_gets_them(value.root, drained)
    if (members := _members(value)) is not None:
        return {key: as_the_tool_gets_them(member, drained) for key, member in members.items()}
    if isinstance(value, Iterator):
        drained.append(value)
    elif not isinstance(value, (list, tuple, deque, set, frozenset)):
        return value
    return [as_the_tool_gets_them(item, drained) for item in value]


def with_numbers_read(written: Any, validated: Any) -> Any:
    """A copy of what the model wrote, still plain JSON, with each number and boolean as the tool will get it."""
    if isinstance(validated, RootModel):
        validated = validated.root
    if isinstance(written, dict):
        members = _members(validated) or {}
        by_text = members if all(type(key) is str for key in members) else {str(k): v for k, v in members.items()}
        return {key: with_numbers_read(item, by_text.get(key)) for key, item in written.items()}
    if isinstance(written, list):
        is_parallel = isinstance(validated, (list, tuple, deque)) and len(validated) == len(written)
        return [
            with_numbers_read(item, validated[place] if is_parallel else None) for place, item in enumerate(written)
        ]
    if type(validated) is Decimal and isinstance(written, str):  # as text it keeps its digits, but cannot be compared
        return float(validated)
    return validated if type(validated) in (bool, int, float) else written


def _members(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a model or a dataclass, under the names in the tool's schema."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        aliases = {name: field.validation_alias for name, field in type(value).model_fields.items()}
        return {alias if isinstance(alias := aliases.get(name), str) else name: member for name, member in value}
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return None
