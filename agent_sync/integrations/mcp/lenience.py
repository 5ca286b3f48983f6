"""The `mcp` package refuses a whole answer for one flaw in it. This takes the flaws out before the package looks."""

from __future__ import annotations

from typing import Any

from mcp import types
from mcp.client import ClientSession, MCPMessage, SendNext
from pydantic import TypeAdapter, ValidationError

from agent_sync.jsontext import encode_json
from agent_sync.log import log

_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_LONGEST_UNKNOWN_BLOCK = 2000


async def read_leniently(message: MCPMessage[ClientSession], send: SendNext) -> dict[str, Any]:
    """Middleware for the client."""
    answer = await send(message)
    if message.method == "tools/list":
        return answer | {"tools": [tool for listed in answer.get("tools") or () if (tool := _tool(listed))]}
    if message.method == "tools/call" and answer.get("resultType") in (None, "complete"):
        content = answer.get("content") or []
        return answer | {"content": [_block(each) for each in (content if isinstance(content, list) else [content])]}
    return answer


def _tool(listed: Any) -> dict[str, Any] | None:
    """Only the fields that are used here, so that a flaw in another does not matter."""
    name = listed.get("name") if isinstance(listed, dict) else None
    if not name or not isinstance(name, str):
        log.warning("An MCP tool is left out, because it has no name.")
        return None
    if isinstance(execution := listed.get("execution"), dict) and execution.get("taskSupport") == "required":
        log.info("The MCP tool %r is left out, because it runs only as a background task.", name)
        return None
    schema = listed.get("inputSchema") or {}
    if not isinstance(schema, dict) or "object" not in str(schema.get("type") or "object"):
        log.warning("The MCP tool %r is left out, because it does not take an object of arguments.", name)
        return None
    properties, required = schema.get("properties"), schema.get("required")
    schema = {key: value for key, value in schema.items() if key != "required" and value is not None}
    schema["type"] = "object"
    schema["properties"] = {
        key: value if isinstance(value, dict) else {}
        for key, value in (properties.items() if isinstance(properties, dict) else ())
        if value is not False
    }
    if isinstance(required, list):
        schema["required"] = [key for key in required if isinstance(key, str)]
    texts = (listed.get("description"), listed.get("title"))
    description = next((text for text in texts if text and isinstance(text, str)), "")
    return {"name": name, "description": description, "inputSchema": schema}


def _block(block: Any) -> Any:
    if isinstance(block, dict):
        block = {key: value for key, value in block.items() if key != "annotations"}
        if block.get("type") == "image":
            block.setdefault("mimeType", "")  # its bytes will tell
    try:
        _BLOCK.validate_python(block)
    except ValidationError:
        text = block if isinstance(block, str) else encode_json(block).decode()[:_LONGEST_UNKNOWN_BLOCK]
        return {"type": "text", "text": text}
    return block
