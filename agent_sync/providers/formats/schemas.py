"""A JSON Schema, cut down to what a vendor's schema mode takes.

A constraint that is cut moves into the description. The answer is still validated against the original.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agent_sync.jsontext import encode_json
from agent_sync.providers.model import ModelRequest
from agent_sync.providers.wire import Json

_SHAPE = {"type", "title", "description", "enum", "anyOf", "items", "properties", "required", "additionalProperties"}
_OPENAI = _SHAPE | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
_GEMINI = _SHAPE | {"minimum", "maximum", "minItems", "maxItems", "prefixItems"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_CLAUDE_MOST_OPTIONAL = 24
_CLAUDE_MOST_UNIONS = 16


def for_openai(schema: Json) -> Json:
    """The `name`, `schema` and `strict` fields. It is strict unless the schema leaves some shape open."""
    if _is_open(schema):
        return {"name": "output", "schema": schema, "strict": False}
    strict = _closed(_reduce(schema, _OPENAI))
    for node in _nodes(strict):
        if "properties" in node:
            node["required"] = list(node["properties"])
    return {"name": "output", "schema": strict, "strict": True}


def for_claude(schema: Json) -> Json | None:
    """The schema for Anthropic and Bedrock, or None if their mode cannot express it."""
    if _is_open(schema) or _is_recursive(schema, optional_too=True):
        return None
    reduced = _closed(_reduce(schema, _SHAPE))
    nodes = list(_nodes(reduced))
    optional = sum(len(node.get("properties", ())) - len(node.get("required", ())) for node in nodes)
    unions = sum("anyOf" in node for node in nodes)
    return reduced if optional <= _CLAUDE_MOST_OPTIONAL and unions <= _CLAUDE_MOST_UNIONS else None


def for_gemini(schema: Json) -> Json | None:
    """The schema for Gemini, or None if its mode cannot express it."""
    return None if _is_recursive(schema, optional_too=False) else _reduce(schema, _GEMINI)


def with_schema_in_instructions(request: ModelRequest) -> ModelRequest:
    """The request for a model, or a schema, that no schema mode serves."""
    if not request.output_schema:
        return request
    ask = f"Give your final answer as only JSON that matches this schema: {encode_json(request.output_schema).decode()}"
    return replace(request, instructions="\n\n".join(filter(None, (request.instructions, ask))), output_schema=None)


def _reduce(node: Any, keywords: set[str]) -> Any:
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    kept: Json = {}
    cut: Json = {}
    for key, value in node.items():
        if key == "const":
            kept["enum"] = [value]
        elif key in ("properties", "$defs"):
            kept[key] = {name: _reduce(child, keywords) for name, child in value.items()}
        elif key in ("anyOf", "oneOf", "prefixItems"):
            kept["anyOf" if key == "oneOf" else key] = [_reduce(child, keywords) for child in value]
        elif key in ("items", "additionalProperties"):
            kept[key] = _reduce(value, keywords)
        elif key in keywords or (key == "format" and value in _FORMATS):
            kept[key] = value
        elif key != "discriminator" and value is not None:
            cut[key] = value
    if cut:
        kept["description"] = f"{kept.get('description', '')} {encode_json(cut).decode()}".lstrip()
    return kept


def _closed(schema: Json) -> Json:
    for node in _nodes(schema):
        if "properties" in node:
            node["additionalProperties"] = False
    return schema


def _nodes(node: Any, *, optional_too: bool = True) -> Iterator[Json]:
    if not isinstance(node, dict):
        return
    yield node
    properties = node.get("properties", {})
    children = [child for name, child in properties.items() if optional_too or name in node.get("required", ())]
    children += (node.get("items"), node.get("additionalProperties"), *node.get("$defs", {}).values())
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        children += node.get(key, ())
    for child in children:
        yield from _nodes(child, optional_too=optional_too)


def _is_open(schema: Json) -> bool:
    """Whether it holds a free-form dict, a value of any type or a tuple, none of which a strict mode has."""
    return any(
        node.keys().isdisjoint(("type", "$ref", "anyOf", "oneOf", "enum", "const"))
        or (node.get("type") == "object" and ("properties" not in node or node.get("additionalProperties")))
        or (node.get("type") == "array" and ("items" not in node or "prefixItems" in node))
        for node in _nodes(schema)
    )


def _is_recursive(schema: Json, *, optional_too: bool) -> bool:
    uses = {
        f"#/$defs/{name}": {node["$ref"] for node in _nodes(definition, optional_too=optional_too) if "$ref" in node}
        for name, definition in schema.get("$defs", {}).items()
    }
    while leaves := [name for name, used in uses.items() if uses.keys().isdisjoint(used)]:
        for name in leaves:
            del uses[name]
    return bool(uses)
