"""An MCP result as a tool's return value."""

from __future__ import annotations

from typing import Any

from mcp import types

from agent_sync.errors import ToolError
from agent_sync.messages import Media

_SHOWN_TO_MODELS = {"application/pdf", "image/gif", "image/jpeg", "image/png", "image/webp"}


def value_of(result: types.CallToolResult) -> Any:
    """Text, text and `Media`, or structured data. An error result raises `ToolError`."""
    parts = [_part(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolError(text)
    if any(isinstance(part, Media) for part in parts):
        return parts
    return text or result.structured_content


def _part(block: types.ContentBlock) -> str | Media:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _media(blob.mime_type, blob.blob)
        case types.ImageContent() | types.AudioContent():
            return _media(block.mime_type, block.data)
    return block.model_dump_json(exclude_none=True, by_alias=True)


def _media(media_type: str | None, data: str) -> str | Media:
    if media_type in _SHOWN_TO_MODELS:
        return Media(media_type=str(media_type), data=data)
    return f"[Left out: content of type {media_type or 'unknown'}, which models do not accept.]"
