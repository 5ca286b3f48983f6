"""What the formats share: event framing, and the rules that every vendor has for a transcript."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from agent_sync.testing.script import Reply

Json = dict[str, Any]
Frames = tuple[list[bytes], list[bytes]]

NAME = r"[A-Za-z0-9_-]{1,64}"


class InvalidRequestError(AssertionError):
    """A vendor would refuse this request."""


class Step(NamedTuple):
    """A piece of a transcript. `key` pairs a call with its result."""

    kind: Literal["user", "assistant", "call", "result"]
    key: str = ""


def require(condition: object, problem: str) -> None:
    """Refuse the request unless `condition` holds."""
    if not condition:
        raise InvalidRequestError(problem)


def require_match(pattern: str, value: str, what: str) -> str:
    """`value`, if it is of the form that the vendor demands."""
    require(re.fullmatch(pattern, value), f"{what} {value!r} does not match {pattern}")
    return value


def require_text(text: str) -> None:
    """Refuse a blank block of text."""
    require(text.strip(), "a block of text is blank")


def require_alternation(roles: list[str]) -> None:
    """Refuse turns that do not begin with the user's and then alternate."""
    require(all((role == "user") == (i % 2 == 0) for i, role in enumerate(roles)), "roles must alternate, user first")


def check_steps(steps: Iterable[Step], *, unique_keys: bool = True) -> None:
    """Each call has one result, straight after its turn, and the model has something to answer."""
    waiting: dict[str, int] = {}
    seen: set[str] = set()
    last = "assistant"
    for kind, key in steps:
        if kind == "result":
            require(key in waiting, f"the result for {key!r} has no call in the turn before it")
            waiting[key] -= 1
            if not waiting[key]:
                del waiting[key]
        elif waiting and (kind == "user" or last == "result"):
            break
        if kind == "call":
            require(not (unique_keys and key in seen), f"the call id {key!r} is used twice")
            seen.add(key)
            waiting[key] = waiting.get(key, 0) + 1
        last = kind
    require(not waiting, f"the calls {list(waiting)} have no result straight after them")
    require(last in ("user", "result"), "the transcript must end with the user's turn or a tool result")


def event(payload: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    return ((f"event: {name}\n" if name else "") + f"data: {json.dumps(payload)}\n\n").encode()


def named_event(type: str, **fields: Any) -> bytes:
    """An event that has its name in its JSON too."""
    return event({"type": type, **fields}, type)


def calls_of(reply: Reply, number: int) -> list[tuple[str, str, str]]:
    """The id, name and arguments of each call."""
    return [(f"call_{number}_{index}", name, arguments) for index, (name, arguments) in enumerate(reply.calls)]


def parsed(arguments: str) -> Any:
    """Arguments for a place that takes only JSON. Broken ones stay text."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


def signature(number: int) -> str:
    """What signs the reasoning of a reply. It is valid base64."""
    return f"scripted{number:08}"
