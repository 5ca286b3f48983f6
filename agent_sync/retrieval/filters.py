"""`where=`. Each value of a document's `meta` is indexed as a term of its own, so a filter is a look-up of postings."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from agent_sync.retrieval.words import hashed

Where = Mapping[str, Any]


def meta_terms(meta: Mapping[str, Any]) -> set[int]:
    """The terms under which a document with this `meta` is found."""
    return {term for key, value in meta.items() for term in _terms(key, value)}


def conditions(where: Where | None) -> list[set[int]]:
    """For each key of `where`, the terms of which a document must have one."""
    if where is None:
        return []
    check_keys("where", where)
    for key, value in where.items():
        if any(str(name).startswith("$") for name in (key, *(value if isinstance(value, Mapping) else ()))):
            raise ValueError(f"where has no operators; give {key!r} a value to equal, or a list of such values.")
    return [_terms(key, value) for key, value in where.items()]


def check_keys(name: str, value: object) -> None:
    """Accept a dict whose keys are text."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict whose keys are text, such as {{'lang': 'de'}}.")


def _terms(key: str, value: Any) -> set[int]:
    values = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
    try:
        # No word has a bracket, so these never meet a word's term. 2.0 is read back as 2, which it equals.
        plain = json.loads(json.dumps(list(values), allow_nan=False), parse_float=_number)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The value of {key!r} must be JSON: {error}.") from None
    return {hashed(json.dumps([key, each], sort_keys=True)) for each in plain}


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
