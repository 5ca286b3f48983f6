"""An MCP result as a tool's return value."""

from __future__ import annotations

from mcp import types

from agent_sync.errors import ToolError
from agent_sync.jsontext import encode_json
from agent_sync.messages import Media

_SHOWN_TO_MODELS = {"application/pdf", "image/gif", "image/jpeg", "image/png", "image/webp"}


def value_of(result: types.CallToolResult) -> list[str | Media] | str:
    """Text, or text and `Media`. An error result raises `ToolError`."""
    parts = [_part(block) for block in result.content]
    if (data := result.structured_content) is not None:
        # A server should repeat its data in the text. Far less text than data is only a remark about it.
        written, said = encode_json(data).decode(), sum(len(part) for part in parts if isinstance(part, str))
        if not said or len(written) > 2 * said + len('{"result":""}'):
            parts.append(written)
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolError(text)
    return parts if any(isinstance(part, Media) for part in parts) else text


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
