"""What vendors refuse beyond a transcript's shape: schemas, files and settings.

These rules are written apart from the table in `providers.profiles`, so that each checks the other. A few refuse
what a real server accepts and then gets wrong in silence.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from typing import Any

from agent_sync.testing.formats.common import Json, require, require_match

_IMAGE_OPENINGS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}
_BEDROCK_DOCUMENTS = ("pdf", "csv", "doc", "docx", "xls", "xlsx", "html", "txt", "md")


def check_vendor_rules(api: str, body: Json, model: str, provider: str) -> None:
    """`model` holds the model's name, and `provider` is "" unless the format is one that many servers speak."""
    is_claude = api == "anthropic" or "claude" in model
    for schema in _tool_schemas(body):
        _check_tool_schema(schema, is_claude, hides_refs=api == "ollama" or "gpt-oss" in model)
    for part in _objects([body.get(key) for key in ("messages", "input", "contents")]):
        _check_file(part, api, provider)
    if is_claude and api in ("anthropic", "bedrock"):
        _check_claude(body, model)
    if api == "gemini":
        _check_gemini(body, model)
    if api == "openai-chat" and body.get("tools") and re.match(r"gpt-(5\.6|6)", model):
        require(body.get("reasoning_effort") == "none", "function tools with reasoning need /v1/responses")
    if provider in ("groq", "vllm") or api == "ollama":
        has_format = body.get("response_format") or body.get("format")
        is_call_format = api == "ollama" and any("arguments" in node for node in _objects(has_format))
        require(
            is_call_format or not (has_format and body.get("tools")), "no tool can be called under a response format"
        )
    if api == "ollama":
        require(body.get("truncate") is False, "without truncate: false, old turns would be dropped in silence")
    if provider == "mistral":
        require("seed" not in body and "stream_options" not in body, "extra inputs are not permitted")
    if "gpt-oss" in model:
        require(body.get("reasoning_effort", "low") in ("low", "medium", "high"), "there is no such effort")


def _objects(data: Any) -> Iterator[Json]:
    """Every object within `data`, except in the arguments of calls, which may hold anything."""
    if isinstance(data, dict):
        yield data
        data = [value for key, value in data.items() if key not in ("input", "args", "arguments", "default", "enum")]
    for child in data if isinstance(data, list) else ():
        yield from _objects(child)


def _tool_schemas(body: Json) -> Iterator[Json]:
    for tool in body.get("tools") or body.get("toolConfig", {}).get("tools", ()):
        for spec in tool.get("functionDeclarations") or [tool.get("function") or tool.get("toolSpec") or tool]:
            names = ("parameters", "input_schema", "parametersJsonSchema")
            yield from (spec[name] for name in names if name in spec)
            yield from spec.get("inputSchema", {}).values()


def _check_tool_schema(schema: Json, is_claude: bool, hides_refs: bool) -> None:
    require(schema.get("type") == "object", "a tool's schema must have the type object")
    require(schema.keys().isdisjoint(("anyOf", "oneOf", "allOf")), "a tool's schema cannot be a choice at its root")
    for name in schema.get("properties", ()) if is_claude else ():
        require_match("[A-Za-z0-9_.-]{1,64}", name, "the property")
    for node in _objects(schema):
        require(node.get("type") != "array" or isinstance(node.get("items"), dict), "an array's schema has no items")
        require(not (hides_refs and isinstance(node.get("$ref"), str)), "the model would not be shown a $ref")


def _check_file(part: Json, api: str, provider: str) -> None:
    if part.get("type") == "base64":
        require_match("image/(png|jpeg|gif|webp)|application/pdf", part["media_type"], "the media type")
        opening = base64.b64decode(part["data"][:8])
        real = next((kind for start, kind in _IMAGE_OPENINGS.items() if opening.startswith(start)), None)
        require(not real or part["media_type"] == f"image/{real}", "an image does not match its media type")
    elif part.get("type") == "file" and api == "openai-chat":
        require(provider not in ("mistral", "vllm", "groq"), "there is no part of the type file")
        require(not re.match("data:(?!application/pdf)", part["file"].get("file_data", "")), "a file must be a PDF")
    elif api == "bedrock" and "document" in part:
        require(part["document"]["format"] in _BEDROCK_DOCUMENTS, "there is no such format of document")


def _check_claude(body: Json, model: str) -> None:
    fields = body | body.get("inferenceConfig", {}) | body.get("additionalModelRequestFields", {})
    thinking = fields.get("thinking", {}).get("type")
    samplers = fields.keys() & {"temperature", "top_p", "topP"}
    choice = body.get("tool_choice", {}).get("type") or next(iter(body.get("toolConfig", {}).get("toolChoice", ())), "")
    is_forced = choice in ("any", "tool")
    require(not (is_forced and thinking == "enabled"), "thinking cannot be enabled while a tool is forced")
    require(not (is_forced and re.search("(opus|sonnet)-5-[56]", model)), "this model cannot be forced to call a tool")
    if thinking in ("enabled", "adaptive") and "claude" in model:
        require(fields.get("temperature", 1) == 1, "temperature must be 1 while thinking")
    require(len(samplers) < 2 or not re.search(r"-4-[156]\b", model), "temperature and top_p cannot both be given")
    require(thinking != "disabled" or not re.search("fable|mythos|opus-5-[56]", model), "thinking cannot be disabled")
    require(fields.get("output_config", {}).get("effort") != "xhigh" or "-4-6" not in model, "there is no effort xhigh")
    if re.search("claude-[a-z]+-[45]", model):
        require(fields.keys() & {"max_tokens", "maxTokens"}, "with no token limit, the answer would be cut at 4,096")


def _check_gemini(body: Json, model: str) -> None:
    config, calling = body.get("generationConfig", {}), body.get("toolConfig", {}).get("functionCallingConfig", {})
    thinking = config.get("thinkingConfig", {})
    require(thinking.get("thinkingBudget") != 0 or "-pro" not in model, "this model cannot stop thinking")
    require(thinking.get("thinkingLevel") != "XHIGH" or "gemini-3" not in model, "there is no level XHIGH")
    require(calling.get("mode") != "ANY" or "responseMimeType" not in config, "a forced call cannot be JSON")
    if re.search(r"gemini-[12]\b", model):
        kinds = {kind for tool in body.get("tools", ()) for kind in tool}
        require("functionDeclarations" not in kinds or len(kinds) == 1, "hosted and function tools cannot be mixed")
        require(not (kinds and "responseMimeType" in config), "tools cannot be used with a JSON response")
