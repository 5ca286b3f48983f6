"""Messages as other SDKs store them, rewritten as Chat Completions dicts.

One item may stand for several messages. One that `continues` is a further piece of the assistant's turn before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from agent_sync.history import blocks
from agent_sync.jsontext import encode_json
from agent_sync.messages import Media

Item = Mapping[str, Any]

_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "system": "system"}
_PYDANTIC_AI_ROLES = {"system-prompt": "system", "user-prompt": "user", "retry-prompt": "user"}
_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")


def as_chat_messages(item: Item) -> Iterator[Item]:
    """Raises `ValueError` or `KeyError` for what is in no known form. A Chat Completions dict passes unchanged."""
    if "role" not in item:
        if "parts" in item and "kind" in item:
            return _from_pydantic_ai(item)
        if item.get("type") in (*_LANGCHAIN_ROLES, "tool"):
            return _from_langchain(item["type"], item.get("data", item))
        return iter([_from_responses(item)])
    if "parts" in item and "content" not in item:
        return _from_gemini(item)
    if item["role"] == "tool":
        return iter([{**item, "content": _output(item["content"])}])
    if item["role"] == "user" and (images := item.get("images")):  # Ollama and agno keep them beside the text
        attached = [blocks.attachment(each) if isinstance(each, Mapping) else blocks.media(each) for each in images]
        content = item.get("content") or ""
        item = {**item, "content": [*(content if isinstance(content, list) else [content]), *attached]}
    return _from_blocks(item)


def _call(call_id: object, name: str, arguments: object) -> Item:
    return {"id": call_id, "function": {"name": name, "arguments": {} if arguments is None else arguments}}


def _result(call_id: object, content: object, name: object = "", is_error: object = False) -> Item:
    return {"role": "tool", "tool_call_id": call_id, "name": name, "content": content, "is_error": is_error}


def _output(content: object) -> object:
    """A result that may be blocks, or any data that the tool returned."""
    if not isinstance(content, list):
        return content
    return [blocks.attachment(p) if isinstance(p, Mapping) and blocks.is_attachment(p) else p for p in content]


def _from_blocks(item: Item) -> Iterator[Item]:
    """Most formats put calls, results and reasoning among a message's content."""
    if not isinstance(item.get("content"), (list, tuple)):
        yield item
        return
    parts, reasoning, calls, has_results = [], "", [], False
    for block in map(blocks.as_block, item["content"]):
        kind = block["type"] if isinstance(block, Mapping) else None
        if kind == "tool_result":
            content, has_results = block.get("content"), True
            content = list(map(blocks.as_block, content)) if isinstance(content, list) else content
            yield _result(block["tool_use_id"], content, is_error=block.get("is_error"))
        elif kind in ("tool_use", "tool_call"):
            calls.append(_call(block.get("id"), block["name"], block.get("input", block.get("args"))))
        elif kind in _REASONING:
            reasoning += _reasoning_in(block)
        elif block and not (kind in ("function_call", "invalid_tool_call") and item.get("tool_calls")):  # listed twice
            parts.append(block)
    if parts or calls or not has_results:
        found = {"reasoning": reasoning or item.get("reasoning"), "tool_calls": item.get("tool_calls") or calls}
        yield {**item, "content": parts, **found}


def _reasoning_in(block: Item) -> str:
    found = blocks.first_of(block, *_REASONING, "text", "summary", "content") or ""
    if isinstance(found, str):
        return found
    return "\n\n".join(part.get("text", "") for part in (found if isinstance(found, list) else [found]))


def _from_gemini(content: Item) -> Iterator[Item]:
    """A streamed answer is stored as one content for each delta. Vercel's messages also have a role and parts."""
    role = {"model": "assistant", "tool": "user", "function": "user", None: "user"}.get(
        content["role"], content["role"]
    )
    parts = [blocks.from_gemini(part) for part in content["parts"] or ()]
    return _from_blocks({"role": role, "content": parts, "continues": content["role"] == "model"})


def _from_responses(item: Item) -> Item:
    """An item of OpenAI's Responses, which is also what openai-agents stores."""
    match item.get("type"):
        case "function_call":
            calls = [_call(item["call_id"], item["name"], item["arguments"])]
            return {"role": "assistant", "tool_calls": calls, "continues": True}
        case "function_call_output":
            return _result(item["call_id"], item["output"])
        case "reasoning":
            return {"role": "assistant", "content": None, "reasoning": _reasoning_in(item), "continues": True}
        case None:
            raise KeyError("role")
        case kind:
            raise ValueError(f"an item of type {kind!r} cannot be sent to every provider; leave it out")


def _from_langchain(kind: str, message: Item) -> Iterator[Item]:
    content = message["content"]
    if kind == "tool":
        is_error = message.get("status") == "error"
        return iter([_result(message["tool_call_id"], _output(content), message.get("name"), is_error)])
    made = [*(message.get("tool_calls") or ()), *(message.get("invalid_tool_calls") or ())]
    calls = [_call(call.get("id"), call["name"], call["args"]) for call in made]
    extras = {key: (message.get("additional_kwargs") or {}).get(key) for key in ("refusal", "reasoning_content")}
    return _from_blocks({"role": _LANGCHAIN_ROLES[kind], "content": content, "tool_calls": calls, **extras})


def _from_pydantic_ai(message: Item) -> Iterator[Item]:
    said: list[Item] = []
    for part in message["parts"]:
        kind, content = part["part_kind"], part.get("content")
        if kind == "tool-call":
            said.append({**part, "type": "tool_use", "id": part["tool_call_id"], "name": part["tool_name"]})
        elif message["kind"] == "response":
            said.append({"type": kind, "text": content})
        else:
            parts = [blocks.from_pydantic_ai(each) for each in (content if isinstance(content, list) else [content])]
            if kind != "user-prompt" and isinstance(content, list) and Media not in map(type, parts):
                parts = [encode_json(content).decode()]
            if part.get("tool_name"):
                is_error = kind == "retry-prompt" or part.get("outcome", "success") != "success"
                yield _result(part["tool_call_id"], parts, part["tool_name"], is_error)
            else:
                yield {"role": _PYDANTIC_AI_ROLES[kind], "content": parts}
    if said:
        yield from _from_blocks({"role": "assistant", "content": said})
