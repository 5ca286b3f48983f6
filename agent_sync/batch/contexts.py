"""How a journal tells one context from another: by the data that it holds, which is the same in every process."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from inspect import isclass, ismodule, isroutine
from typing import Any

from pydantic import BaseModel

from agent_sync.providers.identity import digest

_DEEPEST = 20
_LIBRARIES = {*sys.stdlib_module_names, "pydantic", "pandas", "numpy"}  # whose classes hold nobody's data


def describe_context(value: Any, path: str = "context", depth: int = 0) -> Any:
    """What a context holds, as JSON data. Raises `TypeError` for a part that could hide a difference between two."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth >= _DEEPEST:
        raise _opaque(value, path)

    def inner(part: Any, step: str = "") -> Any:
        return describe_context(part, path + step, depth + 1)

    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if type(value) is bytes:
        return [kind, value.hex()]
    if type(value) is dict:
        return {digest(inner(key)): inner(each, f"[{key!r:.40}]") for key, each in value.items()}
    if type(value) in (list, tuple):
        return [inner(each, f"[{place}]") for place, each in enumerate(value)]
    if isinstance(value, set | frozenset):  # whose order differs between processes
        return [sorted(digest(inner(each)) for each in value), inner(getattr(value, "__dict__", None))]
    if isclass(value) or ismodule(value):
        return [getattr(value, "__module__", None), value.__name__, inner(_shared_data(value))]
    if isroutine(value) and ismodule(getattr(value, "__self__", sys) or sys):
        if getattr(value, "__closure__", None) or "<lambda>" in value.__qualname__:
            raise _opaque(value, path)
        return [value.__module__, value.__qualname__]
    if hasattr(value, "_meta") and getattr(value, "pk", None) is not None:  # a row of a Django model
        return [value._meta.label, value._state.db, inner(value.pk)]
    if isinstance(value, BaseModel):
        return [kind, inner(dict(value)), inner(value.__pydantic_private__), inner(_shared_data(type(value)))]
    return [kind, inner(_state_of(value, path)), inner(_shared_data(type(value)))]


def _state_of(value: Any, path: str) -> list[Any]:
    """What pickle would keep of it. A lock, a connection or a bare `object()` has nothing to compare."""
    try:
        _, arguments, *rest = value.__reduce_ex__(4)
    except Exception:
        if isinstance(value, Mapping):
            return [dict(value)]
        raise _opaque(value, path) from None
    if type(value) is object:
        raise _opaque(value, path)
    parts = [each for each in arguments if each is not type(value)]
    return parts + [list(each) if hasattr(each, "__next__") else each for each in rest[:3] if each is not None]


def _shared_data(owner: Any) -> dict[str, Any]:
    """The public attributes of a class or a module that are data, as in `class Config: tenant = "acme"`."""
    data = {}
    for each in reversed(owner.__mro__) if isclass(owner) else [owner]:
        if getattr(each, "__module__", each.__name__).partition(".")[0] not in _LIBRARIES:
            for name, value in vars(each).items():
                is_code = callable(value) or ismodule(value) or hasattr(type(value), "__get__")
                if not (name.startswith("_") or is_code or type(value) is each):  # the last is an Enum's member
                    data[name] = value
    return data


def _opaque(value: object, path: str) -> TypeError:
    return TypeError(
        f"The journal cannot tell this context from another, because of {path} ({type(value).__name__});"
        ' name the context with context_key=, such as context_key="tenant-7".'
    )
