"""The server's side of Gemini's generateContent."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from agent_sync.testing.formats.common import (
    Frames,
    Json,
    Step,
    check_steps,
    event,
    parsed,
    require,
    require_alternation,
    require_match,
    require_text,
    signature,
)
from agent_sync.testing.script import Reply


def frames(reply: Reply, number: int) -> Frames:
    """A streamed answer."""
    usage = {"promptTokenCount": reply.input_tokens, "totalTokenCount": reply.input_tokens}
    output = [event(_answer([part], usage)) for part in _parts(reply, number)]
    return output, [event(_last([{"text": ""}], reply))]


def whole(reply: Reply, number: int) -> Json:
    """An unstreamed answer."""
    return _last(_parts(reply, number), reply)


def check(body: Json) -> None:
    """Refuse what Gemini would."""
    roles = [content.get("role", "user") for content in body["contents"]]
    require(set(roles) <= {"user", "model"}, "a role must be user or model")
    require_alternation(roles)
    check_steps((step for content in body["contents"] for step in _steps(content)), unique_keys=False)


def check_signatures(body: Json) -> None:
    """Refuse what Gemini 3 and later would besides: a turn whose first call is unsigned."""
    for content in body["contents"]:
        calls = [part for part in content["parts"] if "functionCall" in part]
        require(not calls or calls[0].get("thoughtSignature"), "a function call is missing a thoughtSignature")


def _steps(content: Json) -> Iterator[Step]:
    require(content["parts"], "a content has no parts")
    for part in content["parts"]:
        if call := part.get("functionCall"):
            require(isinstance(call.get("args", {}), dict), "a functionCall's args must be an object")
            yield Step("call", require_match("[A-Za-z0-9_.:-]{1,64}", call["name"], "the function name"))
        elif result := part.get("functionResponse"):
            require(isinstance(result["response"], dict), "a functionResponse's response must be an object")
            yield Step("result", result["name"])
        else:
            if "text" in part and not part.get("thoughtSignature"):
                require_text(part["text"])
            yield Step("assistant" if content.get("role") == "model" else "user")


def _parts(reply: Reply, number: int) -> list[Json]:
    texts: list[Json] = [{"text": text} for text in reply.texts]
    calls: list[Json] = [{"functionCall": {"name": name, "args": parsed(arguments)}} for name, arguments in reply.calls]
    if reply.reasoning and (signed := calls[:1] or texts[-1:]):
        signed[0]["thoughtSignature"] = signature(number)
    return [*({"text": text, "thought": True} for text in reply.reasoning), *texts, *calls]


def _last(parts: list[Json], reply: Reply) -> Json:
    total = reply.input_tokens + reply.output_tokens
    usage = {
        "promptTokenCount": reply.input_tokens,
        "candidatesTokenCount": reply.output_tokens,
        "totalTokenCount": total,
    }
    return _answer(parts, usage, finishReason={"length": "MAX_TOKENS", "refusal": "SAFETY"}.get(reply.end, "STOP"))


def _answer(parts: list[Json], usage: Json, **ending: Any) -> Json:
    candidate = {"content": {"role": "model", "parts": parts}, **ending}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "scripted"}
