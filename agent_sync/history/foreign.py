"""Messages as other SDKs store them, rewritten as Chat Completions dicts. One item may stand for several."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping
from typing import Any

from agent_sync.messages import Media

Item = Mapping[str, Any]

_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "system": "system"}
_PYDANTIC_AI_ROLES = {"system-prompt": "system", "user-prompt": "user", "retry-prompt": "user"}
_REASONING = ("thinking", "reasoning", "redacted_thinking")
_SOURCES = ("source", "base64", "mime_type")
_IMAGE_TYPES = {"iVBOR": "image/png", "R0lGO": "image/gif", "UklGR": "image/webp"}  # by how their base64 begins


def as_chat_messages(item: Item) -> Iterator[Item]:
    """Raises `ValueError` or `KeyError` for what is in no known form. A Chat Completions dict passes unchanged."""
    if "role" in item:
        if "parts" in item and "content" not in item:
            role = "assistant" if item["role"] == "model" else item["role"] or "user"
            return _from_blocks({"role": role, "content": [_gemini_block(part) for part in item["parts"]]})
        return _from_blocks(_with_images(item))
    if "parts" in item and "kind" in item:
        return _from_pydantic_ai(item)
    if item.get("type") in (*_LANGCHAIN_ROLES, "tool"):
        return _from_langchain(item["type"], item.get("data", item))
    return iter([_from_responses(item)])


def _call(call_id: object, name: str, arguments: object) -> Item:
    return {"id": call_id, "function": {"name": name, "arguments": {} if arguments is None else arguments}}


def _result(call_id: object, content: object, name: object = "", is_error: object = False) -> Item:
    return {"role": "tool", "tool_call_id": call_id, "name": name, "content": _output(content), "is_error": is_error}


def _output(content: object) -> object:
    """A result is a list of blocks, or any data that the tool returned."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and _is_block(part) for part in content):
        return [_typed_block(part) for part in content]
    return content


def _is_block(part: Item) -> bool:
    return part.keys() == {"text"} or part.get("type") == "text" or _is_attachment(part)


def _is_attachment(block: Item) -> bool:
    if block.keys() == {"image"}:
        return isinstance(block["image"], Mapping) and "source" in block["image"]
    return block.get("type") in ("image", "document", "file") and not block.keys().isdisjoint(_SOURCES)


def _from_blocks(item: Item) -> Iterator[Item]:
    """Anthropic, Bedrock and LangChain put calls, results and reasoning among a message's content."""
    blocks = item.get("content")
    if item["role"] == "tool" or not isinstance(blocks, (list, tuple)):
        yield {**item, "content": _output(blocks)} if isinstance(blocks, list) else item
        return
    parts, reasoning, calls, has_results = [], "", [], False
    for block in map(_typed_block, blocks):
        kind = block["type"] if isinstance(block, Mapping) else None
        if kind == "tool_result":
            has_results = True
            yield _result(block["tool_use_id"], block.get("content"), block.get("name"), block.get("is_error"))
        elif kind in ("tool_use", "tool_call"):
            calls.append(_call(block.get("id"), block["name"], block.get("input", block.get("args"))))
        elif kind in _REASONING:
            reasoning += _reasoning_in(block)
        elif kind != "function_call" or not item.get("tool_calls"):  # LangChain lists such a call twice
            parts.append(block)
    if parts or calls or not has_results:
        found = {"reasoning": reasoning or item.get("reasoning"), "tool_calls": item.get("tool_calls") or calls}
        yield {**item, "content": parts, **found}


def _reasoning_in(block: Item) -> str:
    text = block.get("thinking") or block.get("reasoning") or block.get("text") or block.get("summary") or ""
    return text if isinstance(text, str) else "\n\n".join(part["text"] for part in text)


def _typed_block(block: Any) -> Any:
    """A block in Anthropic's form, and its attachment as `Media`. Bedrock names a block by its one key."""
    block = block.model_dump() if hasattr(block, "model_dump") and not isinstance(block, Media) else block
    if not isinstance(block, Mapping):
        return block
    if _is_attachment(block) or block.keys() >= {"type", "url"}:
        return _attachment(block)
    if "type" in block:
        return block
    if use := block.get("toolUse"):
        return {"type": "tool_use", "id": use["toolUseId"], "name": use["name"], "input": use["input"]}
    if result := block.get("toolResult"):
        parts = result["content"]
        content = parts[0]["json"] if len(parts) == 1 and "json" in parts[0] else parts
        is_error = result.get("status") == "error"
        return {"type": "tool_result", "tool_use_id": result["toolUseId"], "content": content, "is_error": is_error}
    if thought := block.get("reasoningContent"):
        return {"type": "thinking", **thought.get("reasoningText", {})}
    return {"type": "text", **block} if block.keys() == {"text"} else block


def _attachment(block: Item) -> str | Media:
    if image := block.get("image"):
        return _media(image["source"]["bytes"], f"image/{image['format']}")
    source = block.get("source") or block
    if source.get("type") == "text":
        return str(source["data"])
    media_type = source.get("media_type") or source.get("mime_type") or source.get("mediaType")
    if url := source.get("url"):
        return Media.from_url(url, media_type)
    return _media(source.get("base64") or source["data"], media_type)


def _media(data: str | bytes, media_type: str | None = None) -> Media:
    text = base64.b64encode(data).decode() if isinstance(data, bytes) else data.replace("-", "+").replace("_", "/")
    return Media(media_type=media_type or _IMAGE_TYPES.get(text[:5], "image/jpeg"), data=text)


def _with_images(item: Item) -> Item:
    """Ollama keeps them beside the text."""
    if not (images := item.get("images")) or not all(isinstance(image, (str, bytes)) for image in images):
        return item
    return {**item, "content": [item.get("content") or "", *map(_media, images)]}


def _gemini_block(part: Any) -> Any:
    """Gemini's REST form is in camel case, and its SDK's in snake case. A call's id may be only its name."""
    if not isinstance(part, Mapping) or "type" in part:
        return part
    part = {key.replace("_", "").lower(): value for key, value in part.items() if value is not None}
    if call := part.get("functioncall"):
        return {
            "type": "tool_use",
            "id": call.get("id") or call["name"],
            "name": call["name"],
            "args": call.get("args"),
        }
    if answer := part.get("functionresponse"):
        call_id, name = answer.get("id") or answer["name"], answer["name"]
        return {"type": "tool_result", "tool_use_id": call_id, "name": name, "content": answer["response"]}
    if blob := part.get("inlinedata"):
        return _media(blob["data"], blob.get("mime_type") or blob["mimeType"])
    return {"type": "thinking" if part.get("thought") else "text", "text": part["text"]}


def _from_responses(item: Item) -> Item:
    """An item of OpenAI's Responses, which is also what openai-agents stores."""
    match item.get("type"):
        case "function_call":
            return {"role": "assistant", "tool_calls": [_call(item["call_id"], item["name"], item["arguments"])]}
        case "function_call_output":
            return _result(item["call_id"], item["output"])
        case "reasoning":
            return {"role": "assistant", "content": None, "reasoning": _reasoning_in(item)}
        case None:
            raise KeyError("role")
        case kind:
            raise ValueError(f"an item of type {kind!r} cannot be sent to every provider; leave it out")


def _from_langchain(kind: str, message: Item) -> Iterator[Item]:
    content = message["content"]
    if kind == "tool":
        return iter([_result(message["tool_call_id"], content, message.get("name"), message.get("status") == "error")])
    calls = [_call(call.get("id"), call["name"], call["args"]) for call in message.get("tool_calls") or ()]
    return _from_blocks({"role": _LANGCHAIN_ROLES[kind], "content": content, "tool_calls": calls})


def _from_pydantic_ai(message: Item) -> Iterator[Item]:
    blocks: list[Item] = []
    for part in message["parts"]:
        kind, content = part["part_kind"], part.get("content")
        if kind == "tool-call":
            blocks.append({**part, "type": "tool_use", "id": part["tool_call_id"], "name": part["tool_name"]})
        elif message["kind"] == "response":
            blocks.append({"type": kind, "text": content})
        elif part.get("tool_name"):
            yield _result(part["tool_call_id"], content, part["tool_name"], is_error=kind == "retry-prompt")
        else:
            items = content if kind == "user-prompt" and isinstance(content, list) else [str(content)]
            parts = [each if isinstance(each, str) else _attachment(each) for each in items]
            yield {"role": _PYDANTIC_AI_ROLES[kind], "content": parts}
    if blocks:
        yield from _from_blocks({"role": "assistant", "content": blocks})
