"""Events and results as the JSON that crosses Redis. The version of a run's `Order` covers this form too.

Nothing is imported or unpickled by a name from the wire: an event's class is one that this process has defined.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, get_origin, get_type_hints

from pydantic import TypeAdapter

from agent_sync import events
from agent_sync.config import LoopConfig
from agent_sync.events import AgentEnd, AnyEvent, Event, MessageUpdate, SubAgentEvent
from agent_sync.history.stored import messages_from_dicts
from agent_sync.integrations.celery.errors import error_from_dict, error_to_dict
from agent_sync.messages import Message
from agent_sync.plugins.handoffs import Handoffs
from agent_sync.plugins.output import TypedOutput
from agent_sync.result import RunResult


class RemoteEvent(Event):
    """An event that this process has no class for. Its fields are attributes, as plain JSON data."""

    def __init__(self, data: dict[str, Any]) -> None:
        vars(self).update(data)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def __repr__(self) -> str:
        return f"RemoteEvent({vars(self)!r})"


def dump_event(event: Event) -> str:
    """One event as JSON text."""
    return json.dumps(_event_to_dict(event), separators=(",", ":"))


def load_event(text: str | bytes) -> Event:
    """The reverse of `dump_event`."""
    return _event_from_dict(json.loads(text))


def restore_output(result: RunResult[Any], config: LoopConfig) -> RunResult[Any]:
    """Give `result.output` its type back, by validating the answer as the worker did."""
    if result.status != "completed" or not result.is_typed:
        return result
    targets = [target for plugin in config.plugins if isinstance(plugin, Handoffs) for target in plugin.targets]
    holders = [target for target in targets if target.name == result.agent]
    plugins = (plugin for holder in (*holders, config) for plugin in holder.hooks.plugins)
    if typed := next((plugin for plugin in plugins if isinstance(plugin, TypedOutput)), None):
        answer = next(message for message in reversed(result.new_messages) if message.role == "assistant")
        return replace(result, value=typed.parse(answer.text) if answer.model else typed.parse_result(answer.text))
    return result


def _read_result(data: dict[str, Any]) -> RunResult[Any]:
    if "is_typed" not in data:  # version 1 kept these in the extras
        extras = data["extras"]
        data = data | {"is_typed": "output" in extras, "plan": extras.get("plan"), "agent": extras.get("agent", "")}
    return RunResult(**_read_fields(RunResult, data))


def _event_to_dict(event: Event) -> dict[str, Any]:
    data = event.to_dict()
    if type(event) is SubAgentEvent:
        return data | {"event": _event_to_dict(event.event)}
    if type(event) is MessageUpdate:
        return {name: value for name, value in data.items() if value}
    if type(event) is AgentEnd and event.result.error is not None:
        data["result"]["error"] = error_to_dict(event.result.error)
    return data


def _event_from_dict(data: dict[str, Any]) -> Event:
    if kind := _CORE.get(data["type"]):
        return kind(**_read_fields(kind, data))
    # Newest first, since `slots=True` leaves an older twin of each class behind.
    for kind in reversed(list(_defined(Event))):
        if getattr(kind, "type", None) == data["type"]:
            try:
                return kind(**_read_fields(kind, data))
            except Exception:  # a plugin's own class, which JSON cannot fill
                continue
    return RemoteEvent(data)


def _defined(base: type[Event]) -> Iterator[type[Event]]:
    for kind in base.__subclasses__():
        if is_dataclass(kind):
            yield kind
        yield from _defined(kind)


def _read_fields(kind: type, data: dict[str, Any]) -> dict[str, Any]:
    """A field that this release does not know is left out, so that newer workers may add some."""
    return {name: read(data[name]) for name, read in _readers(kind).items() if name in data}


@cache
def _readers(kind: Any) -> dict[str, Callable[[Any], Any]]:
    hints = get_type_hints(kind)
    return {field.name: _reader(hints[field.name]) for field in fields(kind) if field.init}


def _reader(hint: Any) -> Callable[[Any], Any]:
    if hint is Event or hint == AnyEvent:
        return _event_from_dict
    if RunResult in (hint, get_origin(hint)):
        return _read_result
    if hint == BaseException | None:
        return lambda data: data and error_from_dict(data)
    if hint == list[Message]:
        return messages_from_dicts
    return TypeAdapter(hint).validate_python


_CORE: dict[str, type[Event]] = {kind.type: kind for kind in _defined(Event) if vars(events).get(kind.__name__) is kind}
